"""The layout that all formats of packed weights share, and what a format has to supply.

A weight is cut into *panels* of 16 outputs, and two panels make a *strip*. A panel is a run of
*lines*, which a tile reads straight through. A line has one 32-bit word for each output, and the
format says what is in it. In every format, an output is summed over its inputs in order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet.model._native._jit import inline
from triolet.model._native._tiles import GROUP
from triolet.model._native._vector import LANES

Floats = NDArray[np.float32]
Words = NDArray[np.int32]

STRIP = 2 * LANES  # One work item computes this many outputs.
BAND = 64  # It does so for this many rows at most, whose inputs should stay in the L2 cache.
_NEAR = 16 * LANES  # How many words ahead to fetch, when a tile goes as fast as memory does.


class EncodedInputs(Protocol):
    """A named tuple of arrays, with the inputs of a product as one format's tiles read them."""

    @classmethod
    def allocate(cls, num_rows: int, num_groups: int) -> EncodedInputs: ...


@attrs.frozen(kw_only=True)
class PackedFormat:
    """A way to keep a weight in memory, with the kernels that work on it.

    Each kernel is compiled by itself, and the forward pass calls it by its address. So a format is
    compiled only when a model first uses it, and the forward pass once for all mixtures.

    Attributes:
        variant: The first argument of the kernels that touch weights, for formats that share them.
        chunk_inputs: A panel has *chunk_lines* lines for every so many inputs.
        stored_chunk_bytes: If the format is packed from a file's own bytes, their number for one
            output's share of a chunk. Otherwise it is packed from floats.
        pack: Writes some outputs' weights, from padded rows that it may overwrite.
        unpack_row: Reads one output's weights back, which is how a token is embedded.
        encode: Makes one row of inputs, from floats that only int8's overwrites.
        copy_row: Copies one row of inputs to another, which is quicker than making it again.
        multiply_strip: Computes one strip of outputs for a range of rows.
    """

    name: str
    variant: object = None
    inputs: type[EncodedInputs]
    chunk_inputs: int = GROUP
    chunk_lines: int
    stored_chunk_bytes: int | None = None
    pack: Callable[..., None]
    unpack_row: Callable[..., None]
    encode: Callable[..., None]
    copy_row: Callable[..., None]
    multiply_strip: Callable[..., None]


@inline
def first_word(matrix: Any, output: int) -> int:
    """Return where an output's first word is. Its others follow at steps of a line."""
    # Even panels come first and odd ones after, since memory is faster in two long runs than one.
    strip, lane = divmod(output, STRIP)
    panel = strip + lane // LANES * (matrix.outputs // STRIP)
    return int(matrix.start + panel * matrix.lines * LANES + lane % LANES)


@inline
def locate_strip(matrix: Any, strip: int) -> tuple[int, int, int]:
    """Return a strip's column in the outputs, its first word, and the gap to its second panel."""
    gap = matrix.lines * matrix.outputs // 2
    return matrix.column + strip * STRIP, first_word(matrix, strip * STRIP), gap


@inline
def share(first: int, end: int, index: int, count: int) -> tuple[int, int]:
    """Return the start and length of one of *count* even parts of a range."""
    start = (end - first) * index // count
    return first + start, (end - first) * (index + 1) // count - start


@inline
def copy(source: NDArray[Any], target: NDArray[Any], count: int) -> None:
    """Numba's own assignment to a slice may allocate, which kernels can't."""
    for i in range(count):
        target[i] = source[i]


@inline
def plan_fetching(start: int, lines: int, first_pass: int, num_passes: int) -> tuple[int, int]:
    """Return where a pass over a strip starts to prefetch, and how many words it moves on a line.

    Of several passes, only the first would wait for memory. So each fetches a part of the next
    strip, and memory is busy for as long as the arithmetic is.
    """
    pace = (LANES + num_passes - 1) // num_passes
    return start + (lines * (LANES + first_pass * pace) if num_passes > 1 else _NEAR), pace


def strip_kernel(multiply_tile: Any, tallest: int) -> Callable[..., None]:
    """Make a kernel that shares the rows of a strip evenly among a format's tiles."""

    @inline
    def multiply_tiles(x: Any, weights: Words, out: Floats, matrix: Any, job: Any) -> None:
        strip, first, end = job
        num_tiles, place = (end - first + tallest - 1) // tallest, locate_strip(matrix, strip)
        for tile in range(num_tiles):
            row, rows = share(first, end, tile, num_tiles)
            multiply_tile(rows, x, weights, out, (row, *place, matrix.lines, tile, num_tiles))

    return multiply_tiles
