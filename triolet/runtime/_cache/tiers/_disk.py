"""A file for each value, in a folder that several processes may share.

A file's modification time is its last use. Readers take no lock, since a file appears whole, by a
rename. Writers take turns at a lock file, which also holds an upper bound on the folder's size.
Nothing is synced: what a power cut damages fails its checksum.
"""

from __future__ import annotations

import fcntl
import heapq
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from triolet._errors import StartupError
from triolet.runtime._cache.tiers._format import VERSION, Format

_OURS = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}")
_MOST_VICTIMS = 4096  # Of one scan, whose memory must not grow with the folder.


class DiskStore:
    """The `Store` behind ``--cache-dir``."""

    name = "disk"

    def __init__(self, parent: str, form: Format, *, quota: int, ttl: float) -> None:
        self._folder = Path(os.path.abspath(os.path.expanduser(parent)), f"triolet-kv-{VERSION}")
        self._partial = self._folder / "partial"
        self._form, self._quota, self._ttl = form, quota, ttl
        if quota < form.value_bytes:
            raise StartupError(
                f"--cache-dir-size is {quota} bytes, but one block takes {form.value_bytes}; "
                "raise it, or leave out --cache-dir"
            )
        try:
            os.close(self._open_lock())
        except OSError as error:
            raise StartupError(f"can't use --cache-dir ({error}); name another folder") from None

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self._read(key) for key in keys]

    def contains(self, keys: Sequence[str]) -> list[bool]:
        return [self._contains(key) for key in keys]

    def touch(self, used_at: Mapping[str, float]) -> list[bool]:
        return [self._touch(key, moment) for key, moment in used_at.items()]

    def put(self, values: Mapping[str, bytearray], used_at: Mapping[str, float]) -> None:
        with self._lock() as lock:
            recorded = os.pread(lock, 20, 0)
            size = int(recorded) if recorded.isdigit() else self._quota
            for key, value in values.items():
                if size + len(value) > self._quota:  # A tenth more, so that scans are rare.
                    size = self._shrink(min(self._quota - len(value), self._quota * 9 // 10))
                size += len(value)
                _record(lock, size)  # First, so that a crash leaves it too high and not too low.
                with open(self._partial, "wb", opener=_open_privately) as file:
                    file.write(value)
                os.utime(self._partial, (used_at[key], used_at[key]))
                self._partial.replace(self._folder / key)

    def clear(self) -> None:
        with self._lock():
            for _, _, name in self._scan():
                if name.startswith(self._form.prefix):
                    self._delete(name)

    def tidy(self) -> None:
        with self._lock() as lock:
            _record(lock, self._shrink(self._quota))

    def describe(self, error: Exception) -> str:
        return str(error)

    def close(self) -> None:
        pass

    def _read(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError), open(self._folder / key, "rb") as file:
            if self._is_fresh(os.fstat(file.fileno()).st_mtime):
                return file.read(self._form.value_bytes)
        return None

    def _contains(self, key: str) -> bool:
        with suppress(FileNotFoundError):
            return self._is_fresh((self._folder / key).stat().st_mtime)
        return False

    def _touch(self, key: str, used_at: float) -> bool:
        path = self._folder / key
        with suppress(FileNotFoundError):
            if self._is_fresh(before := path.stat().st_mtime):
                os.utime(path, (used_at, max(before, used_at)))
                return True
        return False

    def _is_fresh(self, used_at: float) -> bool:
        return time.time() - used_at < self._ttl

    def _shrink(self, target: int) -> int:
        """Delete what has expired, then the least recently used; return the size that is left."""
        self._partial.unlink(missing_ok=True)
        total = 0

        def fresh_files() -> Iterator[tuple[float, int, str]]:
            nonlocal total
            total = 0
            for used_at, size, name in self._scan():
                if self._is_fresh(used_at):
                    total += size
                    yield used_at, size, name
                else:
                    self._delete(name)

        while True:
            for _, size, name in heapq.nsmallest(_MOST_VICTIMS, fresh_files()):
                if total > target:
                    self._delete(name)
                    total -= size
            if total <= target:
                return total

    def _scan(self) -> Iterator[tuple[float, int, str]]:
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        yield status.st_mtime, status.st_size, entry.name

    def _delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    @contextmanager
    def _lock(self) -> Iterator[int]:
        lock = self._open_lock()
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock
        finally:
            os.close(lock)

    def _open_lock(self) -> int:
        """Make the folder each time, since deleting it is a fair way to empty the cache."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self._folder.lstat()
        if status.st_uid != os.geteuid() or self._folder.is_symlink():
            raise PermissionError(f"{self._folder} is a link, or belongs to another user")
        if status.st_mode & 0o077:
            self._folder.chmod(0o700)
        return _open_privately(self._folder / "lock", os.O_RDWR | os.O_CREAT)


def _open_privately(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _record(lock: int, size: int) -> None:
    os.pwrite(lock, b"%020d" % size, 0)
