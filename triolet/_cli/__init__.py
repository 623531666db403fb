"""The ``triolet`` command. Each subcommand imports what it needs when it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import click

from triolet import _settings
from triolet._errors import TrioletError
from triolet._settings import AccessSettings, RuntimeSettings, ServerSettings, from_environment
from triolet._system._process import prepare_process

Command = TypeVar("Command", bound=Callable[..., None])


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TrioletError as error:
            raise click.ClickException(str(error)) from None


def _flags(*kinds: type[attrs.AttrsInstance]) -> Callable[[Command], Command]:
    """Add the model argument, and a flag for each of these classes' settings."""

    def decorate(command: Command) -> Command:
        for field in reversed([field for kind in kinds for field in attrs.fields(kind)]):
            default, meaning = field.metadata["default"], field.metadata["help"]
            command = click.option(
                _settings.flag(field.name),
                default=None,
                is_flag=default is False or None,
                multiple=default == (),
                metavar=field.metadata["metavar"],
                help=f"{meaning} Default: {default}." if default else meaning,
            )(command)
        model = click.argument("model", default=_settings.DEFAULT_MODEL, envvar="TRIOLET_MODEL")
        return model(command)

    return decorate


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="triolet")
def main() -> None:
    """A language-model server where leaving frees everything."""


@main.command()
@_flags(ServerSettings, AccessSettings, RuntimeSettings)
def serve(model: str, **flags: Any) -> None:
    """Serve MODEL, a hub name or a folder, to OpenAI clients and browsers.

    Each flag is also a variable: --memory-budget is TRIOLET_MEMORY_BUDGET.
    """
    prepare_process()
    from triolet._cli._serve import serve

    serve(
        model,
        from_environment(RuntimeSettings, flags),
        from_environment(ServerSettings, flags),
        from_environment(AccessSettings, flags),
    )


@main.command()
@click.option("--system", metavar="TEXT", help="The system prompt. Default: the model's own.")
@click.option("--temperature", default=0.7, help="0 picks the likeliest token. Default: 0.7.")
@click.option("--top-p", default=0.9, help="Sample from this much probability. Default: 0.9.")
@click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens.")
@click.option("--min-p", type=float, help="Drop tokens below this share of the likeliest's odds.")
@click.option("--repetition-penalty", type=float, help="Above 1, discourages repeating.")
@click.option("--max-tokens", type=int, help="The length of a reply, at most.")
@click.option("--seed", type=int, help="Makes replies repeatable.")
@_flags(RuntimeSettings)
def chat(model: str, system: str | None, **flags: Any) -> None:
    """Chat with MODEL, a hub name or a folder, in the terminal.

    Ctrl-C stops a reply and Ctrl-D leaves. From a pipe, each line is a message.
    """
    prepare_process()
    from triolet._cli._chat import chat

    settings = attrs.fields_dict(RuntimeSettings)
    options: Any = {name: value for name, value in flags.items() if name not in settings}
    chat(model, from_environment(RuntimeSettings, flags), system, options)


@main.command()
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
    import json

    from triolet._cli._bench._run import bench, format_table

    results = bench(url, workloads, ignore_eos=not no_ignore_eos, **flags)
    click.echo(json.dumps(results, indent=2) if as_json else format_table(results))
