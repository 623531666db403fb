"""A step as the flat arrays that kernels read."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

from triolet._protocol import BLOCK_TOKENS, Ids, Span

T = TypeVar("T")

TILE_FIELDS = 4


class Batch(NamedTuple, Generic[T]):
    """Holds arrays of int32. A row is one token to compute, and a tile is a few rows of a span."""

    tokens: T
    positions: T
    slots: T  # Where a row's keys and values go: its block * BLOCK_TOKENS + its place there.
    tiles: T  # Each one's first row, number of rows, first position, and start in `tables`.
    draws: T  # The row of each draw.
    tables: T  # The spans' blocks. Last, since it alone varies in size under one graph.


def make_batch(spans: Sequence[Span], present: Collection[int], tile_tokens: int) -> Batch[Ids]:
    """Lay out the spans whose indices are *present*. The draws of the others read row 0."""
    batch = Batch(*(array("i") for _ in Batch._fields))
    for index, span in enumerate(spans):
        if index not in present:
            batch.draws.extend([0] * span.num_draws)
            continue
        end = len(span.tokens)
        for start in range(span.start, end, tile_tokens):
            row = len(batch.tokens) + start - span.start
            batch.tiles.extend((row, min(tile_tokens, end - start), start, len(batch.tables)))
        positions = range(span.start, end)
        batch.tokens.extend(span.tokens[span.start :])
        batch.positions.extend(positions)
        batch.slots.extend(
            span.blocks[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in positions
        )
        batch.draws.extend(range(len(batch.tokens) - span.num_draws, len(batch.tokens)))
        batch.tables.extend(span.blocks[: -(-end // BLOCK_TOKENS)])
    return batch


def pad_batch(batch: Batch[Ids], size: int, spare_block: int) -> None:
    """Make it *size* rows, tiles and draws. New rows write to the spare block and read none."""
    num_new = size - len(batch.tokens)
    batch.tokens.extend([0] * num_new)
    batch.positions.extend([0] * num_new)
    batch.slots.extend([spare_block * BLOCK_TOKENS] * num_new)
    batch.tiles.extend([0] * (size * TILE_FIELDS - len(batch.tiles)))
    batch.draws.extend([0] * (size - len(batch.draws)))
    batch.tables.append(spare_block)  # An empty tensor would have no address for a graph to keep.
