"""A chat with a person: commands, and errors and Ctrl-C that don't end it."""

from __future__ import annotations

import difflib
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from triolet._cli._chat._editor import open_editor
from triolet._cli._chat._images import find_paths
from triolet._cli._chat._printing import note
from triolet._cli._chat._session import Session, describe_error
from triolet._errors import InvalidRequestError, RuntimeClosedError, TrioletError

_COMMANDS = "/help", "/clear", "/image", "/bye"
_OTHER_NAMES = {"/?": "/help", "/new": "/clear", "/exit": "/bye", "/quit": "/bye"}
_HELP = """\
/image PATH   Attach a picture to the next message
/clear        Forget the conversation and start over (also /new)
/bye          Leave (also Ctrl-D)
/help         Show this

Enter sends, and Alt-Enter begins a new line. A paste is one message.
Up and Down recall what you have typed, and Ctrl-R searches it.
Ctrl-C stops a reply, or empties the line."""


def talk(session: Session, *, keeps_history: bool) -> None:
    """Answer what is typed, until the person leaves."""
    _ignore_interrupts()
    editor = open_editor(_COMMANDS, keeps_history=keeps_history)
    note("Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the rest.")
    with suppress(EOFError):
        while True:
            note("")
            with suppress(KeyboardInterrupt):
                _handle(session, editor.prompt(handle_sigint=False))


def _handle(session: Session, typed: str) -> None:
    """Raises `EOFError` to leave."""
    try:
        with _interruptible():
            if not _run_command(session, typed) and typed.strip():
                _send(session, typed.strip("\n"))
    except KeyboardInterrupt:
        note("Stopped. The model won't remember this turn.")
    except RuntimeClosedError:
        raise  # The engine in this process has died, and will answer nothing more.
    except TrioletError as error:
        note(f"Error: {describe_error(error)}")


def _send(session: Session, text: str) -> None:
    try:
        session.reply(text)
    except InvalidRequestError as error:
        if not session.images:
            raise
        session.images = []  # If one of them is the cause, no later message would get through.
        raise TrioletError(f"{error}. The images are no longer attached.") from None


def _run_command(session: Session, typed: str) -> bool:
    """Return False if it is a message. One may well start with a slash, as a path does."""
    words = typed.strip().split(maxsplit=1)
    if not words or "\n" in typed.strip():
        return False
    match _OTHER_NAMES.get(words[0], words[0]), words[1:]:
        case "/help", []:
            note(_HELP)
        case "/clear", []:
            session.clear()
            note("Started over.")
        case "/bye", []:
            raise EOFError
        case "/image", []:
            note("Name a file, as in /image photo.jpg, or drag one here after typing /image.")
        case "/image", [rest]:
            session.attach(paths := find_paths(rest))
            note(f"Attached {', '.join(path.name for path in paths)} to the next message.")
        case name, rest if _is_mistyped(name, has_more=bool(rest)) and typed.startswith("/"):
            note(f"There is no {name}; see /help. To send it as a message, put a space before it.")
        case _:
            return False
    return True


def _is_mistyped(name: str, *, has_more: bool) -> bool:
    if has_more:
        return bool(difflib.get_close_matches(name, ["/image"], cutoff=0.8))
    return bool(re.fullmatch(r"/[a-zA-Z]+", name))


@contextmanager
def _interruptible() -> Iterator[None]:
    """Let one Ctrl-C through. A second one would cut short the freeing of the request."""

    def interrupt(*_: object) -> NoReturn:
        _ignore_interrupts()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        _ignore_interrupts()


def _ignore_interrupts() -> None:
    """At the prompt, Ctrl-C is a key and not a signal."""
    signal.signal(signal.SIGINT, lambda *_: None)
