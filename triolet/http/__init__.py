"""Triolet over HTTP: routes, wire formats, server-sent events, the server and the page."""

from triolet.http._app import create_app

__all__ = ["create_app"]
