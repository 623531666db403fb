"""Reads a value that a model wrote in JSON, in Python's notation or in something like them.

The result is always valid JSON. The usual slips are repaired: a raw newline or a stray backslash or
quote in a string, a comma too many, and a key or a word with no quotes.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable

from triolet.runtime._output._cursor import Cursor, MismatchError, Reading

MAX_DEPTH = 48

_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORD_END = re.compile(r"""[,:{}\[\]()<"'\n]""")
_STRING_STOPS = {quote: re.compile(rf"[\\{quote}]") for quote in "\"'"}
_AFTER_STRING = frozenset(",:}])")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_LETTERS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_SELF_ESCAPING = frozenset("\"'\\/")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:\\(?!\\)")


def as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def scalar(word: str) -> str | None:
    """Return the JSON for a number or a constant, or None for any other word."""
    is_number = _NUMBER.fullmatch(word) and math.isfinite(float(word))
    return word if is_number else _CONSTANTS.get(word)


def parse_literal(text: str) -> str | None:
    """Return the JSON for a text that is one whole value, or else None."""
    cursor = Cursor(text + "]", is_complete=True)  # A value is whole once something follows it.
    try:
        next(LiteralReader(cursor).value())
    except StopIteration as done:
        return str(done.value) if cursor.text[cursor.position :].strip() == "]" else None
    except MismatchError:
        pass
    return None


class LiteralReader:
    """Reads values at a cursor. Some models enclose strings in a *quote* of their own."""

    def __init__(self, cursor: Cursor, quote: str = "") -> None:
        self._cursor = cursor
        self._own_quote = "" if quote in _STRING_STOPS else quote

    def value(self, depth: int = 0) -> Reading[str]:
        if depth > MAX_DEPTH:
            raise MismatchError
        if (text := (yield from self._string())) is not None:
            return as_json(text)
        first = yield from self._cursor.peek()
        parts: list[str] = []

        def read_item() -> Reading[None]:
            parts.append((yield from self.value(depth + 1)))

        def read_member(key: str) -> Reading[None]:
            parts.append(f"{as_json(key)}: {(yield from self.value(depth + 1))}")

        if first == "{":
            yield from self.members(read_member)
            return f"{{{', '.join(parts)}}}"
        if first in ("[", "("):
            yield from self._sequence("[]" if first == "[" else "()", read_item)
            return f"[{', '.join(parts)}]"
        word = yield from self._word()
        return scalar(word) or as_json(word)

    def members(self, read_value: Callable[[str], Reading[None]]) -> Reading[None]:
        """Read an object. *read_value* is given each key, and must read what belongs to it."""

        def read_member() -> Reading[None]:
            key = yield from self._string()
            key = (yield from self._word()) if key is None else key
            yield from self._cursor.expect(":")
            yield from read_value(key)

        yield from self._sequence("{}", read_member)

    def _sequence(self, brackets: str, read_part: Callable[[], Reading[None]]) -> Reading[None]:
        yield from self._cursor.expect(brackets[0])
        while not (yield from self._cursor.accept(brackets[1])):
            yield from read_part()
            if not (yield from self._cursor.accept(",")):
                yield from self._cursor.expect(brackets[1])
                return

    def _word(self) -> Reading[str]:
        word = (yield from self._cursor.read_until(_WORD_END)).strip()
        if not (word and (yield from self._cursor.peek())):  # At the end, 12 may be part of 123.
            raise MismatchError
        return word

    def _string(self) -> Reading[str | None]:
        """Read a string, if one comes next."""
        cursor = self._cursor
        quote = yield from cursor.skip_space()
        if self._own_quote and (yield from cursor.accept(self._own_quote)):
            return (yield from cursor.read_through(self._own_quote))
        if quote not in _STRING_STOPS:
            return None
        start = cursor.position = cursor.position + 1
        num_inner = 0  # Quotes that the model forgot to escape.
        while True:
            yield from cursor.read_until(_STRING_STOPS[quote])
            if not (found := (yield from cursor.peek())):
                raise MismatchError
            end, cursor.position = cursor.position, cursor.position + 1
            if found != quote:
                escaped = yield from cursor.peek()
                cursor.position += len(escaped)
                continue
            following = yield from cursor.skip_space()
            is_paired = num_inner % 2 == 0 or quote == "'"  # An apostrophe has no partner.
            if is_paired and following in _AFTER_STRING:
                if num_inner and following == ":":  # A comma is missing before this key.
                    raise MismatchError
                return _unescape(cursor.text[start:end])
            num_inner += 1


def _unescape(text: str) -> str:
    r"""A backslash that escapes nothing stands for itself, as do all of those in ``C:\new\dir``."""
    # In valid JSON, "A:\nB" has a newline. So a path must also have a stray backslash.
    is_path = bool(_WINDOWS_PATH.match(text)) and any(
        len(each) == 1 and each not in _LETTERS and each not in _SELF_ESCAPING
        for each in _ESCAPE.findall(text)
    )

    def replace(escape: re.Match[str]) -> str:
        if escape[1] in _SELF_ESCAPING:
            return escape[1]
        if len(escape[1]) > 1:
            return chr(int(escape[1][1:], 16))
        return escape[0] if is_path else _LETTERS.get(escape[1], escape[0])

    # This joins pairs of surrogates, and replaces lone ones.
    return _ESCAPE.sub(replace, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
