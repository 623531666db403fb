"""``triolet pull``: download a model, so that it later starts with no network."""

from __future__ import annotations

import os
from typing import Any

import click

from triolet._cli._flags import flags_of, running_command
from triolet._cli._list import find_obstacle
from triolet._settings import LogSettings


@click.command()
@click.argument("model")
@click.option("--revision", metavar="NAME", help="A branch, a tag or a commit. Default: main.")
@flags_of(LogSettings)
def pull(model: str, revision: str | None, **flags: Any) -> None:
    """Download MODEL, as owner/repo or owner/repo:Q4_K_M, into the hub's cache."""
    if os.path.exists(model):
        raise click.ClickException(f"{model} is on this machine already; name a model on the hub")
    with running_command(flags):
        from triolet.model._sources._checkpoint import open_checkpoint

        checkpoint = open_checkpoint(model, revision=revision)
        path = checkpoint.source.files[0] if checkpoint.gguf_metadata else checkpoint.folder
        click.echo(f"{model} is in {path}")
        if obstacle := find_obstacle(path):
            click.echo(f"It can't run here: {obstacle}.", err=True)
