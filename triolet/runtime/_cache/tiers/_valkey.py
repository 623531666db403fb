"""Values in Valkey or Redis, which a fleet shares. The server does the expiring and evicting."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from triolet._errors import StartupError
from triolet.runtime._cache.tiers._format import VERSION, Format

_PREFIX = f"triolet-kv-{VERSION}:"
_LONGEST_SECONDS = 10 * 365 * 86400  # In place of "never", so that volatile-lru can still evict.

_SLACK_BYTES = 2**18  # For an answer that has no blocks, such as the keys of one scan.

_limits = threading.local()  # How many more bytes this thread's call may receive.


class _MeteredSocket:
    """Stops reading once the server has sent more than the call can have asked for.

    redis-py takes an answer of any size, and the other end may not be what it should be.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def recv(self, *args: Any) -> bytes:
        self._count(len(data := self._socket.recv(*args)))
        return data

    def recv_into(self, *args: Any) -> int:
        self._count(size := self._socket.recv_into(*args))
        return size

    def _count(self, size: int) -> None:
        _limits.num_left -= size
        if _limits.num_left < 0:
            raise redis.ConnectionError("its answer is larger than what was asked for")


def _metered(base: Any) -> Any:
    class MeteredConnection(base):  # type: ignore[misc]
        """A connection of the kind that the URL asks for, over a `_MeteredSocket`."""

        def _connect(self) -> _MeteredSocket:
            return _MeteredSocket(super()._connect())

    return MeteredConnection


class ValkeyStore:
    """The `Store` behind ``--cache-url``."""

    name = "valkey"

    def __init__(self, url: str, form: Format, *, timeout: float, ttl: float) -> None:
        self._form, self._ttl = form, min(ttl, _LONGEST_SECONDS)
        try:
            self._pool = redis.ConnectionPool.from_url(
                url,
                protocol=2,
                retry=Retry(NoBackoff(), 0),
                socket_timeout=min(timeout, 3600),
                socket_connect_timeout=min(timeout, 3600),
                socket_read_size=2**18,
            )
            self._pool.connection_class(**self._pool.connection_kwargs)  # Only checks the options.
        except (ValueError, TypeError, redis.RedisError):
            raise StartupError(  # Without the cause, which may quote the password.
                "--cache-url has an option after its ? that redis-py refuses; correct or remove it"
            ) from None
        self._pool.connection_class = _metered(self._pool.connection_class)
        self._client = redis.Redis(connection_pool=self._pool)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._expecting(len(keys)).pipeline(transaction=False) as pipeline:
            for key in keys:  # Not GET: whatever is stored there, it must fit the budget.
                pipeline.getrange(_PREFIX + key, 0, self._form.value_bytes - 1)
            return [value or None for value in pipeline.execute()]

    def contains(self, keys: Sequence[str]) -> list[bool]:
        with self._expecting().pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.exists(_PREFIX + key)
            return [bool(found) for found in pipeline.execute()]

    def touch(self, used_at: Mapping[str, float]) -> list[bool]:
        with self._expecting().pipeline(transaction=False) as pipeline:
            for key, moment in used_at.items():
                pipeline.pexpire(_PREFIX + key, self._milliseconds_left(moment))
            return [bool(found) for found in pipeline.execute()]

    def put(self, values: Mapping[str, bytearray], used_at: Mapping[str, float]) -> None:
        with self._expecting().pipeline(transaction=False) as pipeline:
            for key, value in values.items():
                life = self._milliseconds_left(used_at[key])
                pipeline.set(_PREFIX + key, memoryview(value), px=life)
            pipeline.execute()

    def clear(self) -> None:
        cursor, pattern = 0, f"{_PREFIX}{self._form.prefix}*"
        while True:
            cursor, keys = self._expecting().scan(cursor, pattern, count=1000)
            if keys:
                self._expecting().unlink(*keys)
            if not cursor:
                return

    def tidy(self) -> None:
        self._expecting().exists(_PREFIX)  # Not PING, which a user who may read and write can lack.

    def describe(self, error: Exception) -> str:
        # A pipeline's error begins by quoting the command, with some of the block.
        text = str(error).rpartition("caused error: ")[2]
        password = self._pool.connection_kwargs.get("password")
        return text.replace(password, "***") if password else text

    def close(self) -> None:
        with suppress(OSError, redis.RedisError):
            self._pool.disconnect()

    def _expecting(self, num_values: int = 0) -> redis.Redis:
        """Return the client, for one call whose answer has at most this many values."""
        _limits.num_left = _SLACK_BYTES + num_values * (self._form.value_bytes + 32)
        return self._client

    def _milliseconds_left(self, used_at: float) -> int:
        return max(1, round(1000 * (used_at + self._ttl - time.time())))
