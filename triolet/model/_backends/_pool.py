"""Memory that comes straight from the operating system, and goes straight back."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from triolet._errors import StartupError


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def map_memory(size: int, *, huge_pages: bool) -> mmap.mmap:
    """Map zeros that become resident when written, and are unmapped with their last reference."""
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise StartupError(
            f"the system refused {size >> 20} MiB of memory ({error}); lower --memory-budget"
        ) from None
    with contextlib.suppress(AttributeError, OSError):  # Not every kernel has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return mapping


def mapped_zeros(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Make an array in a mapping of its own, in huge pages where the system has them."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, map_memory(max(1, size), huge_pages=True))


class HostPool:
    """Keeps blocks in main memory. Each is whole pages, so it can be given back by itself."""

    def __init__(self, num_blocks: int, block_bytes: int) -> None:
        assert block_bytes % mmap.PAGESIZE == 0
        # A huge page would make megabytes resident for the sake of one block.
        self._mapping = map_memory(num_blocks * block_bytes, huge_pages=False)
        self._block_bytes = block_bytes
        self.blocks: NDArray[np.uint8] = np.ndarray(
            (num_blocks, block_bytes), np.uint8, np.frombuffer(self._mapping, np.uint8)
        )

    def trim(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._mapping.madvise(mmap.MADV_DONTNEED, block * self._block_bytes, self._block_bytes)

    def read_block(self, block: int, into: memoryview) -> None:
        into.cast("B")[:] = self.blocks[block].data

    def write_block(self, block: int, data: memoryview) -> None:
        self.blocks[block] = np.frombuffer(data, np.uint8)
