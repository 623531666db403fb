"""The formats in which a file may store a tensor. Each tensor has its own."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import numpy as np
from numpy.typing import NDArray


@attrs.frozen
class StoredFormat:
    """Says how many bytes some values take in a file, and turns those bytes into float32.

    A row is stored as whole *chunks*. A float is a chunk by itself, and quantized values come in
    chunks that share their scales.
    """

    name: str  # As the file's own format calls it, such as "BF16" or "Q4_K".
    chunk_values: int
    chunk_bytes: int
    widen: Callable[[NDArray[np.uint8]], NDArray[np.float32]]  # It loses nothing.

    @property
    def is_quantized(self) -> bool:
        return self.chunk_bytes < 2 * self.chunk_values

    def size_of(self, num_values: int) -> int:
        return num_values // self.chunk_values * self.chunk_bytes


def _widen_bfloat16(data: NDArray[np.uint8]) -> NDArray[np.float32]:
    # NumPy has no bfloat16, which is the upper half of a float32.
    bits: NDArray[np.uint32] = np.left_shift(data.view("<u2"), 16, dtype=np.uint32)
    return bits.view(np.float32)


FLOAT32 = StoredFormat("F32", 1, 4, lambda data: data.view("<f4").astype(np.float32, copy=False))
FLOAT16 = StoredFormat("F16", 1, 2, lambda data: data.view("<f2").astype(np.float32))
BFLOAT16 = StoredFormat("BF16", 1, 2, _widen_bfloat16)
