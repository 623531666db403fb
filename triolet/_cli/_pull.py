"""``triolet pull``: download a model, so that it later starts with no network."""

from __future__ import annotations

import os
from typing import Any

import click

from triolet._cli._flags import flags_of, running_command
from triolet._cli._list import find_obstacle
from triolet._settings import LogSettings, RuntimeSettings


@click.command()
@click.argument("model")
@click.option("--revision", metavar="NAME", help="A branch, a tag or a commit. Default: main.")
@flags_of(LogSettings)
def pull(model: str, revision: str | None, **flags: Any) -> None:
    """Download MODEL, as owner/repo or owner/repo:Q4_K_M, into the hub's cache."""
    if os.path.exists(model):
        raise click.ClickException(f"{model} is on this machine already; name a model on the hub")
    with running_command(flags):
        # Imported here, once the log is open.
        from triolet._open._plans import open_model
        from triolet.model._sources._checkpoint import Checkpoint

        opened = open_model(model, RuntimeSettings(revision=revision))
        path = opened.folder
        if isinstance(opened, Checkpoint) and opened.gguf_metadata is not None:
            path = opened.source.files[0]
        click.echo(f"{model} is in {path}")
        if obstacle := find_obstacle(path, opened):
            click.echo(f"It can't run here: {obstacle}.", err=True)
