"""Weights that are quantized to int8 at load, with a scale for each group of 64.

Each word of a line has one output's weights for four consecutive inputs. A group's 16 lines are
followed by a line of scales.
"""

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
from triolet.model._native._dot_products import INT8_LIMIT, INT8_LINES, ZERO_POINT, int8_reach
from triolet.model._native._jit import kernel
from triolet.model._native._tiles import GROUP
from triolet.model._native._vector import LANES

_GROUP_LINES = GROUP // 4


class Int8Inputs(NamedTuple):
    """Inputs that are quantized as the weights are, so that the two multiply as integers."""

    values: NDArray[np.int8]  # [groups, rows, GROUP]
    scales: Floats  # [rows, groups]
    offsets: Words  # [rows, groups]. These cancel the weights' zero point.

    @classmethod
    def allocate(cls, num_rows: int, num_groups: int) -> Int8Inputs:
        return cls(
            mapped_zeros(num_groups, num_rows, GROUP, dtype=np.int8),
            mapped_zeros(num_rows, num_groups),
            mapped_zeros(num_rows, num_groups, dtype=np.int32),
        )


@kernel
def _blend(row: Floats, size: int) -> None:
    """Multiply each group by a Hadamard matrix. Doing so twice multiplies it by `GROUP`.

    This keeps dot products, and spreads over its group an outlier that would set the scale.
    """
    for i in range(0, size, GROUP):
        a, b = v.hadamard(v.load(row, i)), v.hadamard(v.load(row, i + LANES))
        c, d = v.hadamard(v.load(row, i + 2 * LANES)), v.hadamard(v.load(row, i + 3 * LANES))
        v.store(row, i, (a + b) + (c + d))
        v.store(row, i + LANES, (a - b) + (c - d))
        v.store(row, i + 2 * LANES, (a + b) - (c + d))
        v.store(row, i + 3 * LANES, (a - b) - (c - d))


def _pack(_: None, weights: Words, matrix: Any, first: int, rows: Floats) -> None:
    for i in range(len(rows)):
        _pack_row(weights, first_word(matrix, first + i), rows[i])


@kernel
def _pack_row(weights: Words, column: int, row: Floats) -> None:
    _blend(row, len(row))
    quads = row.view(np.int32)
    for group in range(len(row) // GROUP):
        start, top = group * GROUP, v.splat(1e-30)
        for i in range(start, start + GROUP, LANES):
            top = v.maximum(top, v.magnitude(v.load(row, i)))
        scale = v.lane_max(top) / np.float32(127)
        for i in range(start, start + GROUP, LANES):
            level = v.rounded(v.load(row, i) / v.splat(scale))
            v.store(row.view(np.int8), i, level + v.splat(ZERO_POINT))
        for line in range(_GROUP_LINES):
            weights[column + line * LANES] = quads[group * _GROUP_LINES + line]
        weights.view(np.float32)[column + _GROUP_LINES * LANES] = scale / GROUP
        column += (_GROUP_LINES + 1) * LANES


def _unpack_row(_: None, weights: Words, column: int, row: Floats) -> None:
    for i in range(len(row)):
        group = column + i // GROUP * (_GROUP_LINES + 1) * LANES
        level = weights[group + i % GROUP // 4 * LANES] >> 8 * (i % 4)
        scale = weights.view(np.float32)[group + _GROUP_LINES * LANES]
        row[i] = np.int8(level - ZERO_POINT) * scale
    _blend(row, len(row))


def _encode(inputs: Any, row: int, source: Floats, size: int) -> None:
    x = inputs.int8
    _blend(source, size)
    for group in range(size // GROUP):
        start, top, total = group * GROUP, v.splat(1e-30), v.splat(0)
        for i in range(start, start + GROUP, LANES):
            top = v.maximum(top, int8_reach(v.load(source, i)))
        scale = v.lane_max(top) / np.float32(INT8_LIMIT)
        for i in range(start, start + GROUP, LANES):
            level = v.rounded(v.load(source, i) * v.splat(np.float32(1) / scale))
            v.store(x.values, (group, row, i - start), level)
            total += level
        x.scales[row, group] = scale + 0 * v.lane_sum(total)  # NaN must not be lost in rounding.
        x.offsets[row, group] = -ZERO_POINT * v.lane_sum(total)


def _copy_row(inputs: Any, source: int, target: int, size: int) -> None:
    x = inputs.int8
    for group in range(size // GROUP):
        copy(x.values[group, source], x.values[group, target], GROUP)
        x.scales[target, group] = x.scales[source, group]
        x.offsets[target, group] = x.offsets[source, group]


@tiles.for_any_rows(tiles.TALLEST_INT8)
def _multiply_tile(zeros: Any, x: Int8Inputs, weights: Words, out: Floats, job: Any) -> None:
    row, column, start, gap, lines, tile, num_tiles = job
    passes = 2 // tiles.num_panels(zeros)
    coming, pace = plan_fetching(start, lines, tile * passes, num_tiles * passes)
    for panel in range(passes):
        total, here = zeros, start + panel * gap
        for group in range(lines // (_GROUP_LINES + 1)):
            exact = tiles.fill_rows(x.offsets, (row, group), zeros)
            for line in range(0, _GROUP_LINES, INT8_LINES):
                for i in range(0, INT8_LINES * LANES // passes, LANES):
                    tiles.prefetch(weights, (coming + i, coming + gap + i), total)
                place = group, row, 4 * line
                exact = tiles.multiply_add_int8(weights, (here, here + gap), x.values, place, exact)
                here += INT8_LINES * LANES
                coming += INT8_LINES * pace
            tiles.prefetch(weights, (coming, coming + gap), total)
            total = tiles.scale_add(
                weights, (here, here + gap), x.scales, (row, group), exact, total
            )
            here += LANES
            coming += pace
        tiles.store_tile(out, (row, column + panel * LANES), total)


_multiply_tiles = strip_kernel(_multiply_tile, tiles.TALLEST_INT8)


def _multiply_strip(
    _: None, inputs: Any, weights: Words, out: Floats, matrix: Any, job: Any
) -> None:
    _multiply_tiles(inputs.int8, weights, out, matrix, job)


INT8 = PackedFormat(
    name="int8",
    inputs=Int8Inputs,
    chunk_lines=_GROUP_LINES + 1,
    pack=_pack,
    unpack_row=_unpack_row,
    encode=_encode,
    copy_row=_copy_row,
    multiply_strip=_multiply_strip,
)
