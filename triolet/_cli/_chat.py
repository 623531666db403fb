"""``triolet chat``: a conversation in the terminal. Only replies go to standard output."""

from __future__ import annotations

import importlib
import io
import logging
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import attrs
import click
import trio

from triolet._cli._flags import flags_of, running_command
from triolet._errors import RequestTooLargeError, TrioletError
from triolet._open import open_with_settings
from triolet._settings import DEFAULT_MODEL, RuntimeSettings, from_environment
from triolet.runtime._input._options import Options
from triolet.runtime._request._stream import Stream
from triolet.runtime._runtime import Runtime

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and newline.


@click.command()
@click.option("--system", metavar="TEXT", help="The system prompt. Default: the model's own.")
@click.option("--temperature", default=0.7, help="0 picks the likeliest token. Default: 0.7.")
@click.option("--top-p", default=0.9, help="Sample from this much probability. Default: 0.9.")
@click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens.")
@click.option("--min-p", type=float, help="Drop tokens below this share of the likeliest's odds.")
@click.option("--repetition-penalty", type=float, help="Above 1, discourages repeating.")
@click.option("--max-tokens", type=int, help="The length of a reply, at most.")
@click.option("--seed", type=int, help="Makes replies repeatable.")
@click.argument("model", default=DEFAULT_MODEL, envvar="TRIOLET_MODEL")
@flags_of(RuntimeSettings)
def chat(model: str, system: str | None, **flags: Any) -> None:
    """Chat with MODEL, a hub name, a folder or a GGUF file, in the terminal.

    Ctrl-C stops a reply and Ctrl-D leaves. From a pipe, each line is a message.
    """
    click.get_current_context().with_resource(running_command(flags, "%(message)s"))
    names = attrs.fields_dict(RuntimeSettings)
    options: Any = {name: value for name, value in flags.items() if name not in names}
    settings = from_environment(RuntimeSettings, flags)
    # Until a person has a prompt, Ctrl-C ends the process: compiling can't be cancelled.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for file in sys.stdin, sys.stdout:
        if isinstance(file, io.TextIOWrapper):
            file.reconfigure(errors="replace")
    if sys.stdin.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # Gives input() line editing and history.
    logging.getLogger("triolet.requests").setLevel(logging.WARNING)
    _note(f"Loading {model} ...")
    trio.run(_chat, model, settings, system, options)


async def _chat(
    model: str, settings: RuntimeSettings, system: str | None, options: Options
) -> None:
    async with open_with_settings(model, settings, owns_process=True) as runtime:
        opening = runtime.conversation(system).transcript
        # A bad flag should fail now, and not after the first message has been typed.
        await runtime.prepare([*opening, {"role": "user", "content": "Hi"}], **options)
        session = _Session(runtime, options, opening)
        if sys.stdin.isatty():
            await _talk(session)
        else:
            for line in filter(str.strip, sys.stdin):
                await session.reply(line.rstrip("\r\n"))


async def _talk(session: _Session) -> None:
    _on_interrupt(lambda: None)
    _note("Ctrl-C stops a reply, /new starts over, and Ctrl-D leaves.")
    token = trio.lowlevel.current_trio_token()
    while (line := _read_line()) is not None:
        if line.strip() == "/new":
            session.turns = []
            _note("Started over.")
        elif line.strip():
            with trio.CancelScope() as scope:
                _on_interrupt(lambda: token.run_sync_soon(scope.cancel))
                try:
                    await session.reply(line)
                except TrioletError as error:
                    _note(f"Error: {error}")
            if scope.cancelled_caught:
                _note("Stopped. The model won't remember this turn.")


@attrs.define
class _Session:
    """Keeps the turns so far, and forgets the oldest when the context is full."""

    _runtime: Runtime
    _options: Options
    _opening: list[dict[str, str]]  # The system message, if there is one.
    turns: list[dict[str, str]] = attrs.field(factory=list)

    async def reply(self, text: str) -> None:
        """Print the reply to *text*, leaving out as many old turns as it takes to fit."""
        turns = self.turns
        while True:
            conversation = self._runtime.conversation(None, self._opening + turns, **self._options)
            try:
                async with conversation.send(text) as stream:
                    if num_dropped := len(self.turns) - len(turns):
                        _note(f"The context is full: dropped the oldest {num_dropped} messages.")
                    await _print(stream)
                break
            except RequestTooLargeError:
                if not turns:
                    raise
                turns = turns[len(turns) - len(turns) // 4 * 2 :]  # The newer half, in whole turns.
        self.turns = conversation.transcript[len(self._opening) :]
        if stream.finish_reason == "length":
            is_full = stream.usage.total_tokens >= self._runtime.limits.max_context
            _note("Cut off at the end of the context." if is_full else "Cut off at --max-tokens.")


async def _print(stream: Stream) -> None:
    try:
        was_reasoning = False
        async for chunk in stream:
            ending = "\n\n" if chunk.text and (was_reasoning or chunk.reasoning) else ""
            if note := chunk.reasoning + ending:
                click.secho(_printable(note), dim=True, err=True, nl=False)
            was_reasoning = bool(note) and not ending
            print(_printable(chunk.text), end="", flush=True)
    finally:
        print(flush=True)


def _read_line() -> str | None:
    """The next line, which Ctrl-C empties, or None at Ctrl-D.

    This blocks Trio's thread, which has no request to serve meanwhile, because only on the main
    thread can a signal interrupt readline.
    """

    def interrupt() -> NoReturn:
        _on_interrupt(lambda: None)  # So that a second Ctrl-C can't land outside the try.
        raise KeyboardInterrupt

    try:
        try:
            _on_interrupt(interrupt)
            return input("\n>>> ")
        finally:
            _on_interrupt(lambda: None)
    except KeyboardInterrupt:
        return ""
    except EOFError:
        print()
        return None


def _on_interrupt(action: Callable[[], object]) -> None:
    signal.signal(signal.SIGINT, lambda *_: action())


def _note(text: str) -> None:
    click.secho(_printable(text), dim=True, err=True)


def _printable(text: str) -> str:
    """Spell out control characters, with which a reply could drive the terminal."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)
