"""Weights that keep a GGUF file's own levels and scales, and so its size.

Inputs are rounded to bytes, with a scale for each 32.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.model._backends._pool import mapped_zeros
from triolet.model._backends.cpu.formats._panels import (
    BAND,
    STRIP,
    Floats,
    PackedFormat,
    Words,
    copy,
    first_word,
    locate_strip,
)
from triolet.model._native import _level_tiles as levels
from triolet.model._native import _vector as v
from triolet.model._native._level_tiles import GROUP_INPUTS, RECORD_WORDS, LevelType
from triolet.model._native._memory import stack_floats
from triolet.model._native._tiles import GROUP
from triolet.model._native._vector import LANES

_make_totals = stack_floats(BAND, STRIP)


class LevelInputs(NamedTuple):
    """Inputs as the records that `_level_tiles` describes."""

    records: Words  # [rows, words]

    @classmethod
    def allocate(cls, num_rows: int, num_groups: int) -> LevelInputs:
        num_words = num_groups * GROUP // GROUP_INPUTS * RECORD_WORDS
        return cls(mapped_zeros(num_rows, num_words + LANES, dtype=np.int32))


def _pack(
    kind: LevelType, weights: Words, matrix: Any, first: int, rows: NDArray[np.uint8]
) -> None:
    _, chunk_words = levels.sizes(kind)
    for i in range(len(rows)):
        word, byte = first_word(matrix, first + i), 0
        while byte < rows.shape[1]:
            byte += levels.pack(weights, word, rows, (i, byte), kind)
            word += chunk_words


def _unpack_row(kind: LevelType, weights: Words, column: int, row: Floats) -> None:
    chunk_groups, chunk_words = levels.sizes(kind)
    lane, chunk_inputs = column % LANES, chunk_groups * GROUP_INPUTS
    for chunk in range(len(row) // chunk_inputs):
        levels.unpack(
            weights, column - lane + chunk * chunk_words, row, chunk * chunk_inputs, lane, kind
        )


def _encode(inputs: Any, row: int, source: Floats, size: int) -> None:
    words = inputs.levels.records[row]
    octets, floats = words.view(np.int8), words.view(np.float32)
    for group in range(size // GROUP_INPUTS):
        low, high = (
            v.load(source, group * GROUP_INPUTS),
            v.load(source, group * GROUP_INPUTS + LANES),
        )
        top = v.maximum(v.maximum(v.splat(1e-30), v.magnitude(low)), v.magnitude(high))
        scale = v.lane_max(top) / np.float32(127)
        inverse, record = v.splat(np.float32(1) / scale), group * RECORD_WORDS
        low, high = v.rounded(low * inverse), v.rounded(high * inverse)
        v.store(octets, 4 * record, low)
        v.store(octets, 4 * record + LANES, high)
        half, total = v.lane_sum(low), v.lane_sum(low + high)
        floats[record + levels.SCALE] = scale + np.float32(0) * total  # This keeps a NaN.
        floats[record + levels.FLOAT_SUM] = total
        words[record + levels.WHOLE_START] = -levels.WHOLE_ZERO * total
        words[record + levels.HALF_START] = -levels.HALF_ZERO * half
        words[record + levels.HALF_START + 1] = -levels.HALF_ZERO * (total - half)


def _copy_row(inputs: Any, source: int, target: int, size: int) -> None:
    records = inputs.levels.records
    copy(records[source], records[target], size // GROUP_INPUTS * RECORD_WORDS)


def _multiply_strip(
    kind: LevelType, inputs: Any, weights: Words, out: Floats, matrix: Any, job: Any
) -> None:
    strip, first, end = job
    chunk_groups, chunk_words = levels.sizes(kind)
    column, start, gap = locate_strip(matrix, strip)
    x, totals, num_rows = inputs.levels.records, _make_totals(), end - first
    for row in range(num_rows):
        for i in range(0, STRIP, LANES):
            v.store(totals, (row, i), v.splat(0))
    for chunk in range(matrix.lines * LANES // chunk_words):
        place = first, chunk * chunk_groups * RECORD_WORDS
        for panel in range(0, 2, levels.PANELS):
            here, corner = start + panel * gap + chunk * chunk_words, (0, panel * LANES)
            levels.multiply_add(
                weights, (here, here + gap), x, place, totals, corner, num_rows, kind
            )
    for row in range(num_rows):
        for i in range(0, STRIP, LANES):
            v.store(out, (first + row, column + i), v.load(totals, (row, i)))


def level_format(kind: LevelType) -> PackedFormat:
    return PackedFormat(
        name=kind.name,
        variant=kind,
        inputs=LevelInputs,
        chunk_inputs=kind.chunk_groups * GROUP_INPUTS,
        chunk_lines=kind.chunk_lines,
        stored_chunk_bytes=kind.chunk_bytes,
        pack=_pack,
        unpack_row=_unpack_row,
        encode=_encode,
        copy_row=_copy_row,
        multiply_strip=_multiply_strip,
    )
