"""Measures this process's memory, and gives back what its heap has to spare."""

from __future__ import annotations

import ctypes
import sys

import psutil

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def trim_heap() -> None:
    if hasattr(_LIBC, "malloc_trim"):  # glibc keeps freed pages until it is asked.
        _LIBC.malloc_trim(0)  # type: ignore[union-attr]
