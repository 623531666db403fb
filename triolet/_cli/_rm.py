"""``triolet rm``: delete a model from the hub's cache."""

from __future__ import annotations

import click

from triolet._units import format_size


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--revision", metavar="NAME", help="A branch, a tag or a commit. Default: all.")
def rm(models: tuple[str, ...], revision: str | None) -> None:
    """Delete each MODEL from the hub's cache, which other programs share.

    owner/repo deletes all of that repository, and owner/repo:Q4_K_M only one quantization.
    """
    from triolet.model._sources._cached import delete_cached  # The hub's library is slow to import.

    for model in models:
        click.echo(f"Deleted {model}, which freed {format_size(delete_cached(model, revision))}.")
