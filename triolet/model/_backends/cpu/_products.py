"""Matrix products: how weights are packed, how inputs are encoded, and the tiles between them.

A weight is cut into *panels* of 16 outputs. A panel is a run of *lines*, which a tile reads
straight through. A line has one 32-bit word for each output, holding consecutive inputs' weights:
two in bfloat16, or four in int8. In int8, each group of 16 lines is followed by a line of scales.

The type of the encoded inputs selects the arithmetic: float32 or bfloat16 (as uint16) go with
bfloat16 weights, and int8 with int8. Either way, an output is summed over its inputs in order.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.model._native import _vector as v
from triolet.model._native._jit import inline, kernel, spliced
from triolet.model._native._vector import GROUP, LANES

Floats = NDArray[np.float32]
Words = NDArray[np.int32]

STRIP = 2 * LANES  # The outputs of one work item.
_BAND = 64  # The most rows of one work item, whose inputs should stay in the L2 cache.
_GROUP_LINES = GROUP // 4
_NEAR = 16 * LANES  # How many words ahead to fetch, when a tile goes as fast as memory does.

PRODUCT = np.dtype([(name, np.int64) for name in ("start", "outputs", "inputs", "lines", "bias")])
"""Where a weight's first word is, its padded shape, a panel's lines, and where its bias is."""
NO_BIAS = -1


class Inputs(NamedTuple):
    values: NDArray[Any]  # [groups, rows, GROUP]
    scales: Floats  # [rows, groups], for int8 only.
    offsets: Words  # [rows, groups]: what cancels the zero point of int8 weights.


def panel_lines(inputs: int, quantized: bool) -> int:
    return inputs // GROUP * (_GROUP_LINES + 1) if quantized else inputs // 2


@inline
def _column(product: Any, output: int) -> int:
    """Where an output's first word is. Its others follow at steps of a line."""
    # Even panels come first and odd ones after, since memory is faster in two long runs than one.
    strip, lane = divmod(output, STRIP)
    panel = strip + lane // LANES * (product.outputs // STRIP)
    return int(product.start + panel * product.lines * LANES + lane % LANES)


@kernel
def _pack_bfloat16(_: Inputs, weights: Words, column: int, row: Floats) -> None:
    pairs = row.view(np.int32)
    for i in range(0, len(row), LANES):
        v.store(row.view(np.uint16), i, v.load(row, i))
    for line in range(len(row) // 2):
        weights[column + line * LANES] = pairs[line]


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


@kernel
def _pack_int8(_: Inputs, weights: Words, column: int, row: Floats) -> None:
    _blend(row, len(row))
    quads = row.view(np.int32)
    for group in range(len(row) // GROUP):
        start, top = group * GROUP, v.splat(1e-30)
        for i in range(start, start + GROUP, LANES):
            top = v.maximum(top, v.magnitude(v.load(row, i)))
        scale = v.lane_max(top) / np.float32(127)
        for i in range(start, start + GROUP, LANES):
            level = v.rounded(v.load(row, i) / v.splat(scale))
            v.store(row.view(np.int8), i, level + v.splat(v.ZERO_POINT))
        for line in range(_GROUP_LINES):
            weights[column + line * LANES] = quads[group * _GROUP_LINES + line]
        weights.view(np.float32)[column + _GROUP_LINES * LANES] = scale / GROUP
        column += (_GROUP_LINES + 1) * LANES


_pack_row = v.by_format(_pack_bfloat16, _pack_int8)


def pack(x: Inputs, weights: Words, product: Any, first: int, rows: Floats) -> None:
    """Pack a weight's padded *rows*, which are overwritten, as the outputs from *first* on."""
    for i in range(len(rows)):
        _pack_row(x, weights, _column(product, first + i), rows[i])


@kernel
def _unpack_bfloat16(_: Inputs, weights: Words, column: int, row: Floats) -> None:
    bits = row.view(np.int32)
    for line in range(len(row) // 2):
        pair = weights[column + line * LANES]
        bits[2 * line], bits[2 * line + 1] = pair << 16, pair & ~0xFFFF


@kernel
def _unpack_int8(_: Inputs, weights: Words, column: int, row: Floats) -> None:
    for i in range(len(row)):
        group = column + i // GROUP * (_GROUP_LINES + 1) * LANES
        level = weights[group + i % GROUP // 4 * LANES] >> 8 * (i % 4)
        scale = weights.view(np.float32)[group + _GROUP_LINES * LANES]
        row[i] = np.int8(level - v.ZERO_POINT) * scale
    _blend(row, len(row))


_unpack_row = v.by_format(_unpack_bfloat16, _unpack_int8)


@inline
def unpack(x: Inputs, weights: Words, product: Any, output: int, row: Floats) -> None:
    """Read one row of a weight back, which is how a token is embedded."""
    _unpack_row(x, weights, _column(product, output), row)


@kernel
def _encode_float(x: Inputs, row: int, source: Floats, size: int) -> None:
    for i in range(0, size, LANES):
        v.store(x.values, (i // GROUP, row, i % GROUP), v.load(source, i))


@kernel
def _encode_int8(x: Inputs, row: int, source: Floats, size: int) -> None:
    _blend(source, size)
    for group in range(size // GROUP):
        start, top, total = group * GROUP, v.splat(1e-30), v.splat(0)
        for i in range(start, start + GROUP, LANES):
            top = v.maximum(top, v.int8_reach(v.load(source, i)))
        scale = v.lane_max(top) / np.float32(v.INT8_LIMIT)
        for i in range(start, start + GROUP, LANES):
            level = v.rounded(v.load(source, i) * v.splat(np.float32(1) / scale))
            v.store(x.values, (group, row, i - start), level)
            total += level
        x.scales[row, group] = scale + 0 * v.lane_sum(total)  # NaN must not be lost in rounding.
        x.offsets[row, group] = -v.ZERO_POINT * v.lane_sum(total)


_encode = v.by_format(_encode_float, _encode_int8)


@inline
def encode(x: Inputs, row: int, source: Floats, size: int) -> None:
    """Make ``source[:size]`` a row of the next product's inputs. The source is overwritten."""
    padded = (size + GROUP - 1) // GROUP * GROUP
    for i in range(size, padded):
        source[i] = 0
    _encode(x, row, source, padded)


@inline
def _plan_fetching(start: int, lines: int, first_pass: int, num_passes: int) -> tuple[int, int]:
    """Where a pass over a strip starts to prefetch, and by how many words it moves on a line.

    Of several passes, only the first would wait for memory. So each fetches a part of the next
    strip, and memory is busy for as long as the arithmetic is.
    """
    pace = (LANES + num_passes - 1) // num_passes
    return start + (lines * (LANES + first_pass * pace) if num_passes > 1 else _NEAR), pace


@v.for_any_rows(v.TALLEST)
def _float_tile(zeros: Any, x: Inputs, weights: Words, out: Floats, job: Any) -> None:
    row, column, start, gap, lines, tile, num_tiles = job
    passes = 2 // v.num_panels(zeros)  # A tall tile takes the strip's panels one by one.
    coming, pace = _plan_fetching(start, lines, tile * passes, num_tiles * passes)
    for panel in range(passes):
        total, here = zeros, start + panel * gap
        for group in range(lines // (GROUP // 2)):
            for i in range(0, GROUP, 2):
                v.prefetch(weights, (coming, coming + gap), total)
                place = group, row, i
                total = v.multiply_add(weights, (here, here + gap), x.values, place, total)
                here += LANES
                coming += pace
        v.store_tile(out, (row, column + panel * LANES), total)


@v.for_any_rows(v.TALLEST_INT8)
def _int8_tile(zeros: Any, x: Inputs, weights: Words, out: Floats, job: Any) -> None:
    row, column, start, gap, lines, tile, num_tiles = job
    passes = 2 // v.num_panels(zeros)
    coming, pace = _plan_fetching(start, lines, tile * passes, num_tiles * passes)
    for panel in range(passes):
        total, here = zeros, start + panel * gap
        for group in range(lines // (_GROUP_LINES + 1)):
            exact = v.fill_rows(x.offsets, (row, group), zeros)
            for line in range(0, _GROUP_LINES, v.INT8_LINES):
                for i in range(0, v.INT8_LINES * LANES // passes, LANES):
                    v.prefetch(weights, (coming + i, coming + gap + i), total)
                place = group, row, 4 * line
                exact = v.multiply_add_int8(weights, (here, here + gap), x.values, place, exact)
                here += v.INT8_LINES * LANES
                coming += v.INT8_LINES * pace
            v.prefetch(weights, (coming, coming + gap), total)
            total = v.scale_add(weights, (here, here + gap), x.scales, (row, group), exact, total)
            here += LANES
            coming += pace
        v.store_tile(out, (row, column + panel * LANES), total)


def _strip_of(multiply_tile: Any, tallest: int) -> Any:
    @kernel
    def multiply_strip(
        x: Inputs, weights: Words, out: Floats, product: Any, column: int, first: int, end: int
    ) -> None:
        num_tiles = (end - first + tallest - 1) // tallest
        strip = column, _column(product, column), product.lines * product.outputs // 2
        for tile in range(num_tiles):
            row, rows = share(first, end, tile, num_tiles)
            multiply_tile(rows, x, weights, out, (row, *strip, product.lines, tile, num_tiles))

    return multiply_strip


_multiply_strip = v.by_format(
    _strip_of(_float_tile, v.TALLEST), _strip_of(_int8_tile, v.TALLEST_INT8)
)


@inline
def share(first: int, end: int, index: int, count: int) -> tuple[int, int]:
    """The start and length of one of *count* even parts of a range."""
    start = (end - first) * index // count
    return first + start, (end - first) * (index + 1) // count - start


@inline
def count_items(product: Any, num_rows: int) -> int:
    return int((num_rows + _BAND - 1) // _BAND * (product.outputs // STRIP))


@spliced
def multiply(
    x: Inputs, weights: Words, biases: Floats, out: Floats, product: Any, num_rows: int, item: int
) -> None:
    """Compute one work item of ``out = x @ weight.T + bias``."""
    band, strip = divmod(item, product.outputs // STRIP)
    first, rows = share(0, num_rows, band, (num_rows + _BAND - 1) // _BAND)
    _multiply_strip(x, weights, out, product, strip * STRIP, first, first + rows)
    if product.bias != NO_BIAS:
        for row in range(first, first + rows):
            for i in range(strip * STRIP, (strip + 1) * STRIP, LANES):
                v.store(out, (row, i), v.load(out, (row, i)) + v.load(biases, product.bias + i))
