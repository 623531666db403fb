"""Reads a message at the terminal, with editing, history and completion."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from triolet._cli._chat._printing import note


def open_editor(commands: Iterable[str], *, keeps_history: bool) -> PromptSession[str]:
    """Make an editor whose ``prompt()`` returns one message, which may have several lines."""
    keys = KeyBindings()
    keys.add("enter")(_send_or_break_line)
    keys.add("c-j")(_send_or_break_line)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("tab", filter=~_has_command)(lambda event: event.current_buffer.insert_text("\t"))
    return PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=keys,
        history=_open_history() if keeps_history else InMemoryHistory(),
        completer=_CommandCompleter(commands),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_suspend=True,
        input_processors=[TabsProcessor(char1=" ", char2=" ")],  # Or a tab would show as ^I.
        # If replies go to a file, the line is drawn on standard error.
        output=None if sys.stdout.isatty() else create_output(sys.__stderr__),
    )


@Condition
def _has_command() -> bool:
    """A message may begin with a slash too, as a path or a comment in C does."""
    return bool(re.fullmatch(r"/[a-z?]*( .*)?", get_app().current_buffer.text))


def _send_or_break_line(event: KeyPressEvent) -> None:
    """Enter sends, unless more keys have already arrived behind it.

    Most terminals mark a paste, and then its line breaks never come here. But some don't, and none
    does while a reply is being printed.
    """
    event.key_processor.feed_multiple(event.app.input.read_keys())  # A long paste comes in parts.
    waiting = event.key_processor.input_queue
    if event.data == "\r" and waiting and waiting[0].key == Keys.ControlJ:
        waiting.popleft()
    has_more = any(_is_text(each.key) for each in waiting)
    if has_more and not _has_command():
        event.current_buffer.insert_text("\n")
    else:
        event.current_buffer.validate_and_handle()


def _is_text(key: Keys | str) -> bool:
    return not isinstance(key, Keys) or key in (Keys.ControlM, Keys.ControlJ, Keys.Tab)


def _open_history() -> History:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = Path(state, "triolet", "history")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        note(f"Can't write {path} ({error.strerror}), so history lasts for this session only.")
        return InMemoryHistory()
    return _ForgivingHistory(path)


class _ForgivingHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # A full disk must not cost the message.
            super().store_string(string)


class _CommandCompleter(Completer):
    """Completes the name of a command, and the path after ``/image``."""

    def __init__(self, commands: Iterable[str]) -> None:
        self._commands = list(commands)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor
        if typed.startswith("/image "):
            path = Document(typed.removeprefix("/image ").lstrip())
            return PathCompleter(expanduser=True).get_completions(path, event)
        return (Completion(each, -len(typed)) for each in self._commands if each.startswith(typed))
