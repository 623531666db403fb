"""``triolet chat``: a conversation in the terminal. Only replies go to standard output."""

from __future__ import annotations

import io
import logging
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import attrs
import click

from triolet._cli._chat._partners import Partner, open_local
from triolet._cli._chat._piped import answer_lines, answer_prompt
from triolet._cli._chat._session import Session, describe_error
from triolet._cli._flags import flags_of, running_command
from triolet._errors import InvalidRequestError, StartupError
from triolet._settings import (
    FIELDS,
    AccessSettings,
    LogSettings,
    RuntimeSettings,
    choose_model,
    flag,
    from_environment,
    is_given,
    read_variable,
)
from triolet.runtime._input._options import Options, read_reply_options


@click.command(context_settings={"allow_extra_args": True})  # To refuse them with a remedy.
@click.argument("model", required=False)
@click.option("-p", "--prompt", metavar="TEXT", help="Answer this, with what is piped, and leave.")
@click.option(
    "--image",
    "images",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="Attach it to the first message.",
)
@click.option("--url", metavar="URL", help="Talk to the server there, and load no model.")
@click.option("--api-key", metavar="KEY", help="That server's key. Default: TRIOLET_API_KEY.")
@click.option("--no-history", is_flag=True, help="Don't keep what is typed in a file.")
@click.option("--system", metavar="TEXT", help="The system prompt. Default: the model's own.")
@click.option("--temperature", default=0.7, help="0 picks the likeliest token. Default: 0.7.")
@click.option("--top-p", default=0.9, help="Sample from this much probability. Default: 0.9.")
@click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens.")
@click.option("--min-p", type=float, help="Drop tokens below this share of the likeliest's odds.")
@click.option("--repetition-penalty", type=float, help="Above 1, discourages repeating.")
@click.option("--max-tokens", type=int, help="The length of a reply, at most.")
@click.option("--seed", type=int, help="Makes replies repeatable.")
@flags_of(RuntimeSettings, LogSettings)
def chat(prompt: str | None, images: tuple[Path, ...], no_history: bool, **flags: Any) -> None:
    """Chat with MODEL, a hub name, a folder or a GGUF file, or with a running server.

    Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the rest.

    From a pipe, each line is a message. With --prompt all that is piped is part of one message,
    and with `--prompt -` it is the whole message.
    """
    _check_combination(flags)
    # Until a person has a prompt, Ctrl-C ends the process: compiling can't be cancelled.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.stdin = sys.stdin or io.StringIO()  # A service may be started with it closed.
    for file in sys.stdin, sys.stdout:
        if isinstance(file, io.TextIOWrapper):
            file.reconfigure(errors="replace")
    with running_command(flags, layout="%(message)s"), _blaming_options():
        if not logging.getLogger("triolet").isEnabledFor(logging.DEBUG):
            logging.getLogger("triolet.requests").setLevel(logging.WARNING)
        options = _read_options(flags)
        with _open_partner(flags) as partner:
            session = Session(partner, options, flags["system"])
            session.attach(images)
            if prompt is not None:
                answer_prompt(session, prompt)
            elif sys.stdin.isatty():
                from triolet._cli._chat._terminal import talk  # Its library is slow to import.

                talk(session, keeps_history=not no_history)
            else:
                answer_lines(session)


def _check_combination(flags: Mapping[str, Any]) -> None:
    if extra := click.get_current_context().args:
        raise click.UsageError(
            f'unexpected argument {extra[0]!r}; give a message as --prompt "TEXT", with its quotes'
        )
    if flags["url"] is None:
        if flags["api_key"] is not None:
            raise click.UsageError("--api-key is for a server; name one with --url")
        return
    for name in attrs.fields_dict(RuntimeSettings):
        if is_given(flags[name]):
            raise click.UsageError(f"{flag(name)} is for loading a model, which --url doesn't do")


def _read_options(flags: Mapping[str, Any]) -> Options:
    """A bad flag should fail now, and not once the model has loaded and a message is typed."""
    # A setting such as --stall-timeout goes to the runtime, although it is an option's name too.
    names = (flags.keys() - FIELDS.keys()) & Options.__optional_keys__
    options: Any = {name: flags[name] for name in names if flags[name] is not None}
    read_reply_options(options, vocab_size=1)
    return options  # type: ignore[no-any-return]


def _open_partner(flags: Mapping[str, Any]) -> AbstractContextManager[Partner]:
    if flags["url"] is None:
        settings = from_environment(RuntimeSettings, flags)
        return open_local(choose_model(flags["model"]), settings, flags["system"])
    from triolet._cli._chat._remote import open_remote

    key = flags["api_key"] if is_given(flags["api_key"]) else read_variable("api_key")
    return open_remote(flags["url"], AccessSettings(api_key=key).api_key, flags["model"])


@contextmanager
def _blaming_options() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise StartupError(describe_error(error)) from None
