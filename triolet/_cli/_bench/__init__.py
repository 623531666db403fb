"""``triolet bench``: measures any server that speaks OpenAI's API."""

from __future__ import annotations

import json
from typing import Any

import click

from triolet._cli._bench import _run


@click.command()
@click.argument("url")
@click.argument("workloads", nargs=-1)
@click.option("--api-key", metavar="KEY", help="Sent as a bearer token.")
@click.option("--model", metavar="NAME", help="Default: the first that the server lists.")
@click.option("--pid", type=click.IntRange(1), help="The server's, to report its CPU and memory.")
@click.option("--no-ignore-eos", is_flag=True, help="For a server that refuses that field.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def bench(
    url: str, workloads: tuple[str, ...], no_ignore_eos: bool, as_json: bool, **flags: Any
) -> None:
    """Measure the OpenAI-compatible server at URL.

    WORKLOADS are single, batch, prefix, churn, abort, long, gap, sampling, constrained and edit.
    Default: all.
    """
    results = _run.bench(url, workloads, ignore_eos=not no_ignore_eos, **flags)
    click.echo(json.dumps(results, indent=2) if as_json else _run.format_table(results))
