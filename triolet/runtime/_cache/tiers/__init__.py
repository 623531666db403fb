"""The prefix cache's lower tiers: a folder, and Valkey or Redis. See ``docs/guides/scaling.md``."""
