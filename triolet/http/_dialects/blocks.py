"""A reply as a row of blocks, which is how the Responses and Messages APIs both see it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, TypeAlias

import attrs

from triolet import Choice, Chunk, ToolCall

Change: TypeAlias = tuple[Literal["open", "add", "close"], "Block", str]


@attrs.define
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall | None = None  # For its id and name.
    text: str = ""  # For a call, its arguments.


@attrs.define
class Blocks:
    all: list[Block] = attrs.field(factory=list)

    def add(self, part: Chunk | Choice) -> Iterator[Change]:
        """Take a chunk, or a whole reply, and say what it opens, adds to and closes."""
        pieces = [Block(0, "reasoning", text=part.reasoning), Block(0, "text", text=part.text)]
        pieces += [Block(0, "call", call, call.arguments) for call in part.tool_calls]
        # One token can end a call's arguments and begin some text, and then the call comes first.
        pieces.sort(key=lambda piece: not (piece.call and self._continues(piece)))
        if part.finish_reason and not (self.all or part.reasoning or part.text or part.tool_calls):
            yield from self._open(Block(0, "text"))
        for piece in pieces:
            if (piece.text or piece.call) and not self._continues(piece):
                yield from self._open(piece)
            if piece.text:
                self.all[-1].text += piece.text
                yield "add", self.all[-1], piece.text
        if part.finish_reason:
            yield "close", self.all[-1], ""

    def _continues(self, piece: Block) -> bool:
        if not self.all or self.all[-1].kind != piece.kind:
            return False
        last = self.all[-1].call
        return piece.call is None or (last is not None and last.index == piece.call.index)

    def _open(self, piece: Block) -> Iterator[Change]:
        if self.all:
            yield "close", self.all[-1], ""
        self.all.append(Block(len(self.all), piece.kind, piece.call))
        yield "open", self.all[-1], ""


def blocks_of(choice: Choice) -> list[Block]:
    blocks = Blocks()
    for _ in blocks.add(choice):
        pass
    return blocks.all
