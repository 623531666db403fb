"""What the operating system knows about the CPU, and LLVM does not."""

from __future__ import annotations

import ctypes
import platform
import sys

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def has_arm_dot_products() -> bool:
    """Say whether this is an Arm CPU with the ``sdot`` instruction."""
    if platform.machine() not in ("aarch64", "arm64"):
        return False
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    return sys.platform == "darwin"  # Every Mac with an Arm CPU has it.
