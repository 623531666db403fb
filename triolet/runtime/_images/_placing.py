"""Gives a prompt's images their tokens, their positions and their keys. No pixel is decoded."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

import attrs

from triolet._protocol import BLOCK_TOKENS, Allowance, Ids, ImageFile, ImageLayout, Tile, Vision
from triolet.runtime._images._parts import ImagePart

_TILE_BYTES = 256  # What a request keeps for each tile's place.


@attrs.frozen(eq=False)
class PromptImage:
    """An image of a prompt. It keeps its file, since a preempted reply may need it again."""

    param: str
    file: ImageFile
    layout: ImageLayout
    key: bytes  # A hash of all that decides its embeddings.
    offset: int = 0  # The position of the layout's first token.

    @property
    def tiles(self) -> list[Tile]:
        return [attrs.evolve(tile, start=self.offset + tile.start) for tile in self.layout.tiles]

    @property
    def start(self) -> int:
        """The first position that depends on its pixels."""
        return self.offset + self.layout.tiles[0].start

    @property
    def end(self) -> int:
        return self.offset + self.layout.tiles[-1].end

    @property
    def last_boundary(self) -> int:
        """Where the block begins in which the image ends, and which it shares with what follows."""
        return self.end - self.end % BLOCK_TOKENS

    @property
    def size_bytes(self) -> int:
        tokens, tiles = self.layout.tokens, self.layout.tiles
        return len(self.file.data) + tokens.itemsize * len(tokens) + _TILE_BYTES * len(tiles)


def open_part(vision: Vision, part: ImagePart, allowance: Allowance) -> PromptImage:
    """This is a chore. Its result has no position yet."""
    return lay_out(vision, part.param, vision.open(part.load(allowance), part.param, allowance))


def lay_out(vision: Vision, param: str, file: ImageFile) -> PromptImage:
    """The key is made from the file and not from its pixels, so a cached image isn't decoded."""
    layout = vision.lay_out(file, param)
    key = hashlib.sha256(vision.identity + hashlib.sha256(file.data).digest())
    key.update(repr([attrs.astuple(tile) for tile in layout.tiles]).encode())
    return PromptImage(param, file, layout, key.digest())


def expand(tokens: Ids, layouts: Sequence[ImageLayout]) -> tuple[Ids, list[int]]:
    """Put each layout's tokens in the place of ``~number``, and also return where each begins."""
    expanded, offsets, done = tokens[:0], [0] * len(layouts), 0
    for position in [position for position, token in enumerate(tokens) if token < 0]:
        expanded += tokens[done:position]
        offsets[~tokens[position]] = len(expanded)
        expanded += layouts[~tokens[position]].tokens
        done = position + 1
    return expanded + tokens[done:], offsets


def mark_blocks(images: Iterable[PromptImage]) -> dict[int, bytes]:
    """Return what the keys of blocks must have beside their tokens, by the blocks' indices.

    An image is only in the key of the block in which it starts, since every later block is found
    through that one. Blocks before it have the keys that they would have in plain text.
    """
    marks: dict[int, bytes] = {}
    for image in images:
        index, place = divmod(image.start, BLOCK_TOKENS)
        marks[index] = marks.get(index, b"") + bytes([place]) + image.key
    return marks
