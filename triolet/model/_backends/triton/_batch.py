"""A step as the flat arrays that kernels read."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

from triolet._protocol import BLOCK_TOKENS, MAX_DRAFT_ROWS, Ids, Span
from triolet.model._backends._media import axis_shifts
from triolet.model._spec._layers import NUM_AXES

T = TypeVar("T")

TILE_FIELDS = 4
RUN_FIELDS = 6


class Batch(NamedTuple, Generic[T]):
    """Holds arrays of int32.

    A *row* is one token to compute. A *tile* is a few rows of a span, which attention takes
    together. A *run* is all the rows of a span that has a state, which a recurrence takes in order.

    Attributes:
        shifts: What each axis of a RoPE adds to each row's position.
        slots: Where a row's keys and values go: its block * BLOCK_TOKENS + its place there.
        tiles: Each one's first row, number of rows, first position, and start in `tables`.
        runs: Each one's first row, number of rows, number of rows that its new state takes in,
            first position, and the starts in `tables` of its source and its target.
        draws: The row of each draw.
        drafts: The row of each drafted token of the spans that have states.
        num_rows: One number, which counts the rows that are not padding.
        tables: The blocks of the spans and their states. It comes last, since it alone varies in
            size under one graph.
    """

    tokens: T
    positions: T
    shifts: T
    slots: T
    tiles: T
    runs: T
    draws: T
    drafts: T
    num_rows: T
    tables: T


def make_batch(spans: Sequence[Span], present: Collection[int], tile_tokens: int) -> Batch[Ids]:
    """Lay out the spans whose indices are *present*.

    The others keep their places among the draws and the drafts, where they read row 0.
    """
    batch = _empty_batch()
    for index, span in enumerate(spans):
        num_drafted = span.num_drafted if span.state else 0
        if index not in present:
            batch.draws.extend([0] * span.num_draws)
            batch.drafts.extend([0] * num_drafted)
            continue
        first_row, end = len(batch.tokens), len(span.tokens)
        for start in range(span.start, end, tile_tokens):
            row = first_row + start - span.start
            batch.tiles.extend((row, min(tile_tokens, end - start), start, len(batch.tables)))
        positions = range(span.start, end)
        batch.tokens.extend(span.tokens[span.start :])
        batch.positions.extend(positions)
        if span.media:
            _pad(batch.shifts, NUM_AXES * first_row)
            batch.shifts.frombytes(axis_shifts(span).tobytes())
        batch.slots.extend(
            span.blocks[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in positions
        )
        batch.draws.extend(range(len(batch.tokens) - span.num_draws, len(batch.tokens)))
        batch.drafts.extend(range(len(batch.tokens) - num_drafted, len(batch.tokens)))
        batch.tables.extend(span.blocks[: -(-end // BLOCK_TOKENS)])
        _add_run(batch, span, first_row, len(positions))
    batch.num_rows.append(len(batch.tokens))
    _pad(batch.shifts, NUM_AXES * len(batch.tokens))
    _pad(batch.drafts, MAX_DRAFT_ROWS)
    return batch


def pad_batch(batch: Batch[Ids], size: int, spare_block: int) -> None:
    """Make it *size* rows, tiles, runs and draws. New rows write only to the spare block."""
    _pad(batch.tokens, size)
    _pad(batch.positions, size)
    _pad(batch.shifts, size * NUM_AXES)
    _pad(batch.slots, size, spare_block * BLOCK_TOKENS)
    _pad(batch.tiles, size * TILE_FIELDS)
    _pad(batch.runs, size * RUN_FIELDS)
    _pad(batch.draws, size)
    batch.tables.append(spare_block)  # An empty tensor would have no address for a graph to keep.


def make_settling_batch(drafts: Sequence[Span], present: Collection[int]) -> Batch[Ids]:
    """Lay out the accepted tokens of the spans that `Backend.settle` takes, as padded runs.

    Its rows are the `Batch.drafts` of the step before it.
    """
    batch, row = _empty_batch(), 0
    for index, span in enumerate(drafts):
        length = len(span.tokens) - span.start if span.state else 0
        if index in present and length > span.num_drafted:
            _add_run(batch, span, row, length - span.num_drafted)
        row += length
    _pad(batch.runs, MAX_DRAFT_ROWS * RUN_FIELDS)
    batch.tables.append(0)  # It is never read, and gives the tensor an address.
    return batch


def _empty_batch() -> Batch[Ids]:
    return Batch(*(array("i") for _ in Batch._fields))


def _add_run(batch: Batch[Ids], span: Span, first_row: int, num_rows: int) -> None:
    if span.state is None:
        return
    batch.runs.extend((first_row, num_rows, len(span.tokens) - span.num_drafted - span.start))
    batch.runs.append(span.start)
    for blocks in span.state.source, span.state.target:
        batch.runs.append(len(batch.tables))
        batch.tables.extend(blocks)


def _pad(ids: Ids, size: int, filler: int = 0) -> None:
    assert len(ids) <= size  # Or the later arrays would not be where a graph reads them.
    ids.extend(array("i", [filler]) * (size - len(ids)))
