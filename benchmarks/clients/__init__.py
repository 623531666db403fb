"""Runs real agents and SDKs against the server, by the recipes in docs/guides/clients.md."""
