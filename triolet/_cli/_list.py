"""``triolet list``: the models in the hub's cache, and whether each can run here."""

from __future__ import annotations

import logging
from pathlib import Path

import click

from triolet._errors import StartupError
from triolet._system._cgroups import free_bytes
from triolet._units import format_size
from triolet.runtime._budget._division import least_budget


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


def find_obstacle(path: Path) -> str | None:
    """Say why ``triolet serve`` would refuse this folder or file, without loading its weights."""
    try:
        needed = _estimate_budget(str(path))
    except StartupError as error:
        cause = str(error).rsplit("; ", 1)[0]  # The remedy follows, and would fill the screen.
        folder = path if path.is_dir() else path.parent
        return cause.replace(f"{folder}/", "").replace(str(folder), "it")
    if needed > (free := free_bytes()):
        return f"it needs {format_size(needed)} of memory, and {format_size(free)} is free"
    return None


def _estimate_budget(name: str) -> int:
    from triolet.model._load import Compute, estimate_bytes
    from triolet.model._sources._checkpoint import open_checkpoint
    from triolet.model._sources._purpose import NotADecoderError
    from triolet.model._text._loading import load_text

    try:
        checkpoint = open_checkpoint(name)
    except NotADecoderError as found:
        from triolet.model._encoders._loading import open_encoder  # It imports PyTorch.

        encoder = open_encoder(name, found.purpose)
        return least_budget(encoder.estimate_bytes(), encoder.network.max_tokens)
    load_text(checkpoint, None)
    return least_budget(estimate_bytes(checkpoint, Compute()), checkpoint.outline.max_context)
