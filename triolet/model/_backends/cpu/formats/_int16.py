"""A vision tower's matrices in 16-bit integers, with a scale for each group of 64.

AVX2 multiplies those almost twice as fast as floats, and they are more exact than bfloat16. Each
word of a line has one output's weights for two consecutive inputs. A group's 32 lines are followed
by a line of scales. No decoder uses this format, so it is not a `PackedFormat`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.model._backends._pool import mapped_zeros, round_up
from triolet.model._backends.cpu.formats._panels import (
    STRIP,
    Floats,
    Words,
    first_word,
    plan_fetching,
    strip_kernel,
)
from triolet.model._native import _tiles as tiles
from triolet.model._native import _vector as v
from triolet.model._native._jit import compiled, inline, is_cached, kernel
from triolet.model._native._tiles import GROUP
from triolet.model._native._vector import LANES

_GROUP_LINES = GROUP // 2
_LIMIT = 5792  # The sum of a group's products must fit 32 bits.


class _Shape(NamedTuple):
    """Says what `_panels` needs to know of a matrix."""

    outputs: int
    lines: int
    start: int = 0
    column: int = 0


class _Levels(NamedTuple):
    """Rows of inputs or of weights, once they are rounded."""

    values: NDArray[np.int16]  # [groups, rows, GROUP]
    scales: Floats  # [rows, groups]

    @classmethod
    def allocate(cls, num_rows: int, size: int) -> _Levels:
        values = np.empty((size // GROUP, num_rows, GROUP), np.int16)
        return cls(values, np.empty((num_rows, size // GROUP), np.float32))


class Int16Matrix:
    """Has a weight and a bias. Several threads may multiply by it at once."""

    def __init__(self, weight: Floats, bias: Floats | None) -> None:
        self._num_outputs, weight = len(weight), _padded(weight)
        lines = weight.shape[1] // GROUP * (_GROUP_LINES + 1)
        self._shape = shape = _Shape(round_up(len(weight), STRIP), lines)
        self._words = mapped_zeros(shape.outputs * shape.lines, dtype=np.int32)
        self._bias = np.zeros(shape.outputs, np.float32)
        self._bias[: len(weight)] = 0 if bias is None else bias
        pack, self._multiply = (compiled(*each) for each in _list_kernels())
        pack(weight, _Levels.allocate(*weight.shape), self._words, shape)

    def multiply(self, rows: Floats, *, with_gelu: bool) -> Floats:
        """Return ``rows @ weight.T + bias``, or else the GELU of that in its form with tanh."""
        rows, out = _padded(rows), np.empty((len(rows), self._shape.outputs), np.float32)
        levels = _Levels.allocate(*rows.shape)
        self._multiply(rows, levels, self._words, self._shape, self._bias, with_gelu, out)
        return out[:, : self._num_outputs]


def is_compiled() -> bool:
    return all(is_cached(*each) for each in _list_kernels())


def _list_kernels() -> list[tuple[Any, ...]]:
    """Return each kernel, with examples of its arguments."""
    rows, words = np.empty((0, 0), np.float32), np.empty(0, np.int32)
    common = rows, _Levels.allocate(0, 0), words, _Shape(0, 0)
    return [(_pack, *common), (_multiply, *common, rows.ravel(), False, rows)]


def _padded(rows: Floats) -> Floats:
    missing = -rows.shape[1] % GROUP
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, missing))) if missing else rows)


@kernel
def _round(rows: Floats, levels: _Levels) -> None:
    for row in range(len(rows)):
        for group in range(len(levels.values)):
            source, top, total = rows[row][group * GROUP :], v.splat(1e-30), v.splat(0)
            for i in range(0, GROUP, LANES):
                top = v.maximum(top, v.magnitude(v.load(source, i)))
            scale = v.lane_max(top) / np.float32(_LIMIT)
            for i in range(0, GROUP, LANES):
                level = v.rounded(v.load(source, i) * v.splat(np.float32(1) / scale))
                v.store(levels.values, (group, row, i), level)
                total += level
            levels.scales[row, group] = scale + 0 * v.lane_sum(total)  # NaN must not be lost.


def _pack(weight: Floats, levels: _Levels, words: Words, shape: _Shape) -> None:
    _round(weight, levels)
    for output in range(len(weight)):
        column = first_word(shape, output)
        for group in range(len(levels.values)):
            for pair in levels.values[group, output].view(np.int32):
                words[column] = pair
                column += LANES
            words.view(np.float32)[column] = levels.scales[output, group]
            column += LANES


@tiles.for_any_rows(tiles.TALLEST)
def _multiply_tile(zeros: Any, x: _Levels, weights: Words, out: Floats, job: Any) -> None:
    row, column, start, gap, lines, tile, num_tiles = job
    passes = 2 // tiles.num_panels(zeros)
    coming, pace = plan_fetching(start, lines, tile * passes, num_tiles * passes)
    for panel in range(passes):
        total, here = zeros, start + panel * gap
        for group in range(lines // (_GROUP_LINES + 1)):
            exact = zeros
            for i in range(0, GROUP, 2):
                tiles.prefetch(weights, (coming, coming + gap), total)
                line, place = (here, here + gap), (group, row, i)
                exact = tiles.multiply_add_int16(weights, line, x.values, place, exact)
                here += LANES
                coming += pace
            line = here, here + gap
            total = tiles.scale_add(weights, line, x.scales, (row, group), exact, total)
            here += LANES
            coming += pace
        tiles.store_tile(out, (row, column + panel * LANES), total)


_multiply_tiles = strip_kernel(_multiply_tile, tiles.TALLEST)


@inline
def _gelu(x: Any) -> Any:
    return x * v.sigmoid(v.fma(x * x, v.splat(0.07135481), v.splat(1.5957691)) * x)


def _multiply(
    rows: Floats,
    levels: _Levels,
    words: Words,
    shape: _Shape,
    bias: Floats,
    with_gelu: bool,
    out: Floats,
) -> None:
    _round(rows, levels)
    for strip in range(shape.outputs // STRIP):
        _multiply_tiles(levels, words, out, shape, (strip, 0, len(rows)))
    for row in out:
        for i in range(0, shape.outputs, LANES):
            x = v.load(row, i) + v.load(bias, i)
            v.store(row, i, _gelu(x) if with_gelu else x)
