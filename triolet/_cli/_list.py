"""``triolet list``: the models in the hub's cache, and whether each can run here."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import click

from triolet._errors import StartupError
from triolet._settings import RuntimeSettings
from triolet._system._cgroups import free_bytes
from triolet._units import format_size

if TYPE_CHECKING:
    from triolet.model._encoders._loading import EncoderCheckpoint
    from triolet.model._sources._checkpoint import Checkpoint


@click.command()
def list() -> None:
    """List the models on this machine, and whether each can run here."""
    from triolet.model._sources._cached import list_cached  # The hub's library is slow to import.

    models = list_cached()
    if not models:
        click.echo("There are no models here yet; `triolet pull MODEL` downloads one.", err=True)
        return
    logging.getLogger("triolet").setLevel(logging.ERROR)  # Warnings are for a model's start.
    rows = [("MODEL", "REVISION", "SIZE")]
    rows += [(model.name, model.revision, format_size(model.size)) for model in models]
    names, revisions, sizes = (max(map(len, column)) for column in zip(*rows, strict=True))
    header, *lines = (f"{a:{names}}  {b:{revisions}}  {c:>{sizes}}" for a, b, c in rows)
    click.echo(f"{header}  RUNS HERE")
    for line, model in zip(lines, models, strict=True):
        obstacle = find_obstacle(model.path)
        click.echo(f"{line}  {f'no: {obstacle}' if obstacle else 'yes'}")


def find_obstacle(path: Path, opened: Checkpoint | EncoderCheckpoint | None = None) -> str | None:
    """Say why ``triolet serve`` would refuse this folder or file, without loading its weights.

    Args:
        opened: The model that is there, if the caller has opened it already.
    """
    from triolet._open._plans import make_plan, open_model

    name, settings = str(path), RuntimeSettings()
    try:
        needed = make_plan(name, opened or open_model(name, settings), settings).least_budget()
    except StartupError as error:
        cause = str(error).rsplit("; ", 1)[0]  # The remedy follows, and would fill the screen.
        folder = path if path.is_dir() else path.parent
        return cause.replace(f"{folder}/", "").replace(str(folder), "it")
    if needed > (free := free_bytes()):
        return f"it needs {format_size(needed)} of memory, and {format_size(free)} is free"
    return None
