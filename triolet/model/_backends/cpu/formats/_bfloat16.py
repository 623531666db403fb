"""Weights in bfloat16. Each word of a line has one output's weights for two consecutive inputs."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.model._backends._pool import mapped_zeros
from triolet.model._backends.cpu.formats._panels import (
    Floats,
    PackedFormat,
    Words,
    copy,
    first_word,
    plan_fetching,
    strip_kernel,
)
from triolet.model._native import _tiles as tiles
from triolet.model._native import _vector as v
from triolet.model._native._dot_products import float_input_type
from triolet.model._native._jit import kernel
from triolet.model._native._tiles import GROUP
from triolet.model._native._vector import LANES


class FloatInputs(NamedTuple):
    """Inputs in bfloat16 where the CPU can multiply those, and otherwise in float32."""

    values: NDArray[Any]  # [groups, rows, GROUP]

    @classmethod
    def allocate(cls, num_rows: int, num_groups: int) -> FloatInputs:
        return cls(mapped_zeros(num_groups, num_rows, GROUP, dtype=float_input_type()))


def _pack(_: None, weights: Words, matrix: Any, first: int, rows: Floats) -> None:
    for i in range(len(rows)):
        _pack_row(weights, first_word(matrix, first + i), rows[i])


@kernel
def _pack_row(weights: Words, column: int, row: Floats) -> None:
    pairs = row.view(np.int32)
    for i in range(0, len(row), LANES):
        v.store(row.view(np.uint16), i, v.load(row, i))
    for line in range(len(row) // 2):
        weights[column + line * LANES] = pairs[line]


def _unpack_row(_: None, weights: Words, column: int, row: Floats) -> None:
    bits = row.view(np.int32)
    for line in range(len(row) // 2):
        pair = weights[column + line * LANES]
        bits[2 * line], bits[2 * line + 1] = pair << 16, pair & ~0xFFFF


def _encode(inputs: Any, row: int, source: Floats, size: int) -> None:
    x = inputs.floats
    for i in range(0, size, LANES):
        v.store(x.values, (i // GROUP, row, i % GROUP), v.load(source, i))


def _copy_row(inputs: Any, source: int, target: int, size: int) -> None:
    values = inputs.floats.values
    for group in range(size // GROUP):
        copy(values[group, source], values[group, target], GROUP)


@tiles.for_any_rows(tiles.TALLEST)
def _multiply_tile(zeros: Any, x: FloatInputs, weights: Words, out: Floats, job: Any) -> None:
    row, column, start, gap, lines, tile, num_tiles = job
    passes = 2 // tiles.num_panels(zeros)  # A tall tile takes the strip's panels one by one.
    coming, pace = plan_fetching(start, lines, tile * passes, num_tiles * passes)
    for panel in range(passes):
        total, here = zeros, start + panel * gap
        for group in range(lines // (GROUP // 2)):
            for i in range(0, GROUP, 2):
                tiles.prefetch(weights, (coming, coming + gap), total)
                place = group, row, i
                total = tiles.multiply_add(weights, (here, here + gap), x.values, place, total)
                here += LANES
                coming += pace
        tiles.store_tile(out, (row, column + panel * LANES), total)


_multiply_tiles = strip_kernel(_multiply_tile, tiles.TALLEST)


def _multiply_strip(
    _: None, inputs: Any, weights: Words, out: Floats, matrix: Any, job: Any
) -> None:
    _multiply_tiles(inputs.floats, weights, out, matrix, job)


BFLOAT16 = PackedFormat(
    name="bfloat16",
    inputs=FloatInputs,
    chunk_lines=GROUP // 2,
    pack=_pack,
    unpack_row=_unpack_row,
    encode=_encode,
    copy_row=_copy_row,
    multiply_strip=_multiply_strip,
)
