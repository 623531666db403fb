"""Process-wide settings, for when the process is Triolet's own. An embedded runtime makes none."""

from __future__ import annotations

import ctypes
import gc
import os
import resource
import sys
from contextlib import suppress

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def prepare_process() -> None:
    # Neither has work for a pool of threads here, which would cost memory and start-up time.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # PyTorch's threads would spin for milliseconds after an encoder's work, on the cores of a step.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    # While a thread renders a long chat, the event loop waits this long after each system call.
    sys.setswitchinterval(0.001)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # By default glibc grows a heap for each thread, and after one large body keeps the next.
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)


def settle_heap() -> None:
    """Spare the collector what lives for ever, or each full pass would stall every stream."""
    gc.freeze()


def raise_descriptor_limit() -> int:
    """Raise the limit on open files, often 1,024, as far as the system allows, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10_240):  # macOS refuses its own hard limit.
        with suppress(ValueError, OSError):
            if soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft if soft > 0 else 2**20
