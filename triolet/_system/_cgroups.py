"""How much memory and how many cores this process may use, on the machine and in its cgroups.

A limit may be set on the process's own group or on any group above it, in either version of
cgroups. A file that is missing or makes no sense counts as no limit.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")


def free_bytes(root: Path = _ROOT) -> int:
    """Return how much more this process can take before the machine or a cgroup runs out."""
    room = [int(psutil.virtual_memory().available)]
    for group in _groups(root, "memory"):
        # Beyond memory.high the kernel throttles the process, which is as bad as a limit.
        limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        usage = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
        used = max(0, usage - _page_cache_bytes(group))
        room += (max(0, limit - used) for limit in limits)
    return min(room)


def usable_cores(root: Path = _ROOT) -> int:
    """Count the physical cores, within the process's affinity and its cgroups' quotas."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for group in _groups(root, "cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if period:
                counts.append(max(1, round(quota / period)))
    return min(counts)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of the process's groups for a controller, and of those above them.

    A container sees its own group at the top of the mount, and the other folders don't exist.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not name or (controllers and controller not in controllers.split(",")):
            continue
        group = Path(name.lstrip("/"))
        # Version 2 has one mount. Version 1 has one for each set of controllers, with links to it.
        for mount in {controllers, controllers and controller}:
            yield from (root / "sys/fs/cgroup" / mount / each for each in (group, *group.parents))


def _page_cache_bytes(group: Path) -> int:
    """The kernel drops these pages before it kills anyone, however recently they were read."""
    counts = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
    prefix = "total_" if "total_inactive_file" in counts else ""  # With subgroups, in version 1.
    sizes = (counts.get(prefix + name, "") for name in ("active_file", "inactive_file"))
    return sum(int(size) for size in sizes if size.isdecimal())


def _numbers(group: Path, *names: str) -> list[int]:
    """Return the numbers in these files, without the "max" or -1 that stands for no limit."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdecimal()]


def _read(file: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""
