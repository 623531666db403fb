"""Reads text that is still arriving.

A parser is written as if it had the whole text, in generators. Whenever it needs a character that
has not come yet, it yields, and it is resumed when there are more. So what it finds can't depend on
where the text was cut.
"""

from __future__ import annotations

import re
from collections.abc import Generator
from typing import TypeAlias, TypeVar

import attrs

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]

_VISIBLE = re.compile(r"\S")


class MismatchError(Exception):
    """The text is not what the parser took it for."""


@attrs.define
class Cursor:
    """A position in the text. A parser may set it back to any earlier one since `take`."""

    text: str = ""
    position: int = 0
    is_complete: bool = False

    def take(self) -> str:
        """Remove and return all that is before the position."""
        taken, self.text = self.text[: self.position], self.text[self.position :]
        self.position = 0
        return taken

    def peek(self) -> Reading[str]:
        """Return the next character, or the empty string at the end."""
        while self.position == len(self.text) and not self.is_complete:
            yield
        return self.text[self.position : self.position + 1]

    def read_until(self, character: re.Pattern[str]) -> Reading[str]:
        """Move up to the next such character or to the end, and return the text passed."""
        start = self.position
        while not (found := character.search(self.text, self.position)):
            self.position = len(self.text)
            if self.is_complete:
                return self.text[start:]
            yield
        self.position = found.start()
        return self.text[start : self.position]

    def read_through(self, marker: str) -> Reading[str]:
        """Move past the next *marker*, which must come, and return the text before it."""
        start = searched = self.position
        while (index := self.text.find(marker, searched)) < 0:
            if self.is_complete:
                self.position = len(self.text)
                raise MismatchError
            searched = max(start, len(self.text) - len(marker))
            yield
        self.position = index + len(marker)
        return self.text[start:index]

    def skip_space(self) -> Reading[str]:
        """Move past white space, and return the next character."""
        yield from self.read_until(_VISIBLE)
        return (yield from self.peek())

    def accept(self, markup: str, *, may_be_cut: bool = False) -> Reading[bool]:
        """Move past *markup* if it comes next, whatever white space either has.

        With *may_be_cut*, it is enough that the text ends within it.
        """
        start = self.position
        for expected in "".join(markup.split()):
            if (found := (yield from self.skip_space())) != expected:
                if may_be_cut and not found:
                    break
                self.position = start
                return False
            self.position += 1
        return True

    def expect(self, markup: str) -> Reading[None]:
        if not (yield from self.accept(markup)):
            raise MismatchError

    def is_before(self, markup: str) -> Reading[bool]:
        """Say whether *markup* comes next, without moving."""
        start = self.position
        is_next = yield from self.accept(markup, may_be_cut=True)
        self.position = start
        return is_next
