"""The types in which GGUF stores tensors. The ``gguf`` package knows their sizes and values."""

from __future__ import annotations

import functools

import gguf
import numpy as np
from numpy.typing import NDArray

from triolet.model._sources._formats import BFLOAT16, FLOAT16, FLOAT32, StoredFormat

_FLOATS = {each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16)}


@functools.cache
def find_format(number: int) -> StoredFormat | None:
    """Return the format for the number that a file gives, or None if the package has no such."""
    try:
        kind = gguf.GGMLQuantizationType(number)
    except ValueError:
        return None
    if kind.name in _FLOATS:
        return _FLOATS[kind.name]
    chunk_values, chunk_bytes = gguf.GGML_QUANT_SIZES[kind]

    def widen(data: NDArray[np.uint8]) -> NDArray[np.float32]:
        shape = *data.shape[:-1], data.shape[-1] // chunk_bytes * chunk_values
        # The package takes 16 rows at a time, so one long row is much quicker than many.
        values: NDArray[np.float32] = gguf.dequantize(data.reshape(1, -1), kind)
        return values.reshape(shape)

    return StoredFormat(kind.name, chunk_values, chunk_bytes, widen)


def format_named(name: str) -> StoredFormat:
    stored = find_format(gguf.GGMLQuantizationType[name])
    assert stored is not None
    return stored


def can_widen(stored: StoredFormat) -> bool:
    """The package lists some types that it can't turn into floats, such as plain integers."""
    try:
        stored.widen(np.zeros((1, stored.chunk_bytes), np.uint8))
    except NotImplementedError:
        return False
    return True
