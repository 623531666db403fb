"""Runs our own kernels on PyTorch's threads, since a second team would compete with them."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable

import torch

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Looking through PyTorch's module finds the very library that it has loaded.
_start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)

IS_AVAILABLE = _start_team is not None


def in_parallel(work: Callable[[int], None], members: int) -> None:
    """Call *work* on up to this many threads at once, each with a number of its own."""
    assert _start_team is not None
    numbers = itertools.count()
    _start_team(_Entry(lambda _: work(next(numbers))), None, members, 0)
