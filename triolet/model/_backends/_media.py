"""What images change in a span's rows: some embeddings, and the positions that RoPE goes by."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import Embedded, Span, Tile
from triolet.model._spec._layers import NUM_AXES


def axis_shifts(span: Span) -> NDArray[np.int32]:
    """Return what three-axis RoPE adds to the position of each of a span's rows: ``[rows, axes]``.

    A token of text is one step further on all axes. A tile stands still in time, and counts its
    rows and columns from where it starts. The text after it goes on beyond its longer side.
    """
    shifts = np.zeros((len(span.tokens) - span.start, NUM_AXES), np.int32)
    for tile in span.media.tiles if span.media else ():
        if own := _overlap(span, tile):
            cells = np.arange(own.start, own.stop) - tile.start
            places = np.stack([np.zeros_like(cells), *np.divmod(cells, tile.columns)], axis=1)
            shifts[own.start - span.start : own.stop - span.start] += places - cells[:, None]
        saved = tile.rows * tile.columns - max(tile.rows, tile.columns)
        shifts[max(0, tile.end - span.start) :] -= saved
    return shifts


def embedded_rows(spans: Iterable[Span], size: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Yield views of the embeddings that the spans bring, each with the index of its first row.

    They take the place of their tokens' embeddings as they are, without `embedding_scale`.

    Raises:
        ValueError: If a tile lacks some, or they are not of this *size*.
    """
    first_row = 0
    for span in spans:
        if span.media:
            missing = sum(len(_overlap(span, tile)) for tile in span.media.tiles)
            for piece in span.media.embedded:
                if own := _overlap(span, piece):
                    values = np.frombuffer(piece.values, np.float32)
                    rows = values.reshape(piece.end - piece.start, size)[own.start - piece.start :]
                    yield first_row + own.start - span.start, rows[: len(own)]
                    missing -= len(own)
            if missing:
                raise ValueError("a span's embeddings are not those of its tiles' positions")
        first_row += len(span.tokens) - span.start


def _overlap(span: Span, part: Tile | Embedded) -> range:
    """Return the positions of *part* that the span computes."""
    return range(max(span.start, part.start), min(len(span.tokens), part.end))
