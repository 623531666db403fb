"""The ``triolet`` command. Each subcommand has a module here, which is imported when it is used."""

from __future__ import annotations

import importlib
from typing import Any

import click

from triolet._errors import TrioletError
from triolet._system import _log

_NAMES = "bench", "chat", "list", "pull", "rm", "serve"


class _Commands(click.Group):
    """Finds subcommands by name, and shows Triolet's own errors as one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_NAMES)

    def get_command(self, ctx: click.Context, name: str) -> Any:
        if name not in _NAMES:
            return None
        return getattr(importlib.import_module(f"{__name__}._{name}"), name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TrioletError as error:
            if _log.is_json():
                _log.logger.critical("%s", error)
                ctx.exit(1)
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="triolet")
def main() -> None:
    """A language-model server where leaving frees everything."""
