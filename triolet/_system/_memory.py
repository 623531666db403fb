"""What the operating system says about memory, and how to give some back."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None

# For each cgroup version: the mount, the limit, the usage, and the droppable part of the usage.
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def free_bytes(root: Path = Path("/")) -> int:
    """How much more this process can take before the machine or one of its cgroups runs out."""
    return min([int(psutil.virtual_memory().available), *_cgroup_headroom(root)])


def trim_heap() -> None:
    if hasattr(_LIBC, "malloc_trim"):  # glibc keeps freed pages until it is asked.
        _LIBC.malloc_trim(0)  # type: ignore[union-attr]


def _cgroup_headroom(root: Path) -> Iterator[int]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, droppable = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(name.lstrip("/"))
        for folder in (root / mount / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # Not visible from here, or a limit of "max".
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - int(counts.get(droppable, 0))
                yield int((folder / limit).read_text()) - used
