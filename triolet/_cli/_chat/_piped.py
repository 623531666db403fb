"""A chat whose messages come from a pipe or a flag. Any error ends it."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator

from triolet._cli._chat._printing import note
from triolet._cli._chat._session import Session
from triolet._errors import TrioletError


def answer_lines(session: Session) -> None:
    """Each line is a message, and is answered before the next is read."""
    for number, line in enumerate(filter(str.strip, _read_lines())):
        if number == 1:
            note("Each line is a message. To send them all as one, use --prompt -")
        session.reply(line.removesuffix("\n"))


def answer_prompt(session: Session, prompt: str) -> None:
    """Answer one message, which is *prompt* followed by all that is piped."""
    is_piped = prompt == "-" or not sys.stdin.isatty()
    piped = "".join(_read_lines()).strip("\n") if is_piped else ""
    parts = [each for each in ("" if prompt == "-" else prompt, piped) if each.strip()]
    if not parts:
        raise TrioletError("the message is empty; give --prompt some text, or pipe some in")
    session.reply("\n\n".join(parts))


def _read_lines() -> Iterator[str]:
    """Windows tools end lines in CRLF, and may begin with a byte-order mark or write UTF-16."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        encoding = "utf-8-sig" if sys.stdin.encoding.lower() == "utf-8" else sys.stdin.encoding
        sys.stdin.reconfigure(encoding=encoding, errors="replace", newline=None)
    has_warned = False
    for line in sys.stdin:
        if "\0" in line:
            raise TrioletError(
                "what is piped has zero bytes, as UTF-16 and binary files do; convert it to UTF-8, "
                "or attach a picture with --image"
            )
        if "\N{REPLACEMENT CHARACTER}" in line and not has_warned:
            note("Some of what is piped is not valid UTF-8, so the model gets a placeholder there.")
            has_warned = True
        yield line
