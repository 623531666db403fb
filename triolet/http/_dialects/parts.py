"""A reply as a row of parts: the Responses API's output items, and the Messages API's content."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, TypeAlias

import attrs

from triolet import Choice, Chunk, ToolCall
from triolet.http import _json

# A part is closed when the next one opens. The last one is ended, along with the reply.
Change: TypeAlias = tuple[Literal["open", "add", "close", "end"], "Part", str]


@attrs.define
class Part:
    """One thought, one run of text or one call."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall | None = None  # For its id and name.
    text: str = ""  # For a call, its arguments.

    @property
    def arguments(self) -> dict[str, object]:
        """A call's arguments as an object, which is empty until they are whole."""
        with suppress(ValueError, RecursionError):
            _json.dump(parsed := json.loads(self.text))  # It can't hold NaN either.
            return parsed if isinstance(parsed, dict) else {}
        return {}


@attrs.define
class Parts:
    """Collects the parts of a reply as its chunks arrive."""

    all: list[Part] = attrs.field(factory=list)

    def add(self, source: Chunk | Choice) -> Iterator[Change]:
        """Take a chunk, or a whole reply, and say what it opens, adds to and closes."""
        pieces = [Part(0, "reasoning", text=source.reasoning), Part(0, "text", text=source.text)]
        pieces += [Part(0, "call", call, call.arguments) for call in source.tool_calls]
        # One token can end a call's arguments and begin some text, and then the call comes first.
        pieces.sort(key=lambda piece: not (piece.call and self._continues(piece)))
        if source.finish_reason and not (
            self.all or source.reasoning or source.text or source.tool_calls
        ):
            yield from self._open(Part(0, "text"))
        for piece in pieces:
            if (piece.text or piece.call) and not self._continues(piece):
                yield from self._open(piece)
            if piece.text:
                self.all[-1].text += piece.text
                yield "add", self.all[-1], piece.text
        if source.finish_reason:
            yield "end", self.all[-1], ""

    def _continues(self, piece: Part) -> bool:
        if not self.all or self.all[-1].kind != piece.kind:
            return False
        last = self.all[-1].call
        return piece.call is None or (last is not None and last.index == piece.call.index)

    def _open(self, piece: Part) -> Iterator[Change]:
        if self.all:
            yield "close", self.all[-1], ""
        self.all.append(Part(len(self.all), piece.kind, piece.call))
        yield "open", self.all[-1], ""


def parts_of(choice: Choice) -> list[Part]:
    parts = Parts()
    for _ in parts.add(choice):
        pass
    return parts.all
