"""``triolet pull``: download a model, so that it later starts with no network."""

from __future__ import annotations

import os
from pathlib import Path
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
        path = _download(model, revision)
        click.echo(f"{model} is in {path}")
        if obstacle := find_obstacle(path):
            click.echo(f"It can't run here: {obstacle}.", err=True)


def _download(model: str, revision: str | None) -> Path:
    """Opening a model fetches all that it needs. Return its folder, or its GGUF file."""
    from triolet.model._sources._checkpoint import open_checkpoint
    from triolet.model._sources._purpose import NotADecoderError

    try:
        checkpoint = open_checkpoint(model, revision=revision)
    except NotADecoderError as found:
        from triolet.model._encoders._loading import open_encoder  # It imports PyTorch.

        return open_encoder(model, found.purpose, revision=revision).folder
    return checkpoint.source.files[0] if checkpoint.gguf_metadata else checkpoint.folder
