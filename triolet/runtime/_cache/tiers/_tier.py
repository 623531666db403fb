"""A store as Trio sees it: called in threads, with deadlines, and never a source of errors."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar

import attrs
import prometheus_client
import trio

from triolet.runtime._cache._trie import Backlog
from triolet.runtime._cache.tiers._format import Format, block_of
from triolet.runtime._cache.tiers._store import Store

logger = logging.getLogger("triolet")

T = TypeVar("T")
Operation: TypeAlias = Literal["read", "write"]

THREADS: Mapping[Operation, int] = {"read": 2, "write": 1}
WRITE_SECONDS = 60  # No request waits for a write, and tidying a large folder is slow.
QUIET_SECONDS = 60  # Between two log lines about corrupt blocks.


class Meters:
    """Holds the Prometheus metrics that all tiers share."""

    def __init__(self, registry: prometheus_client.CollectorRegistry) -> None:
        counter, gauge = prometheus_client.Counter, prometheus_client.Gauge
        self.blocks = counter(
            "triolet_tier_blocks",
            "Blocks asked for or stored.",
            ["tier", "event"],
            registry=registry,
        )
        self.errors = counter(
            "triolet_tier_errors", "Failed or late calls.", ["tier", "operation"], registry=registry
        )
        self.up = gauge("triolet_tier_up", "1 unless it is failing.", ["tier"], registry=registry)
        self.backlog = gauge(
            "triolet_tier_backlog", "Blocks to store or refresh.", ["tier"], registry=registry
        )


@attrs.frozen
class _Failure:
    """Keeps only an error's text, since its traceback would keep the staged blocks alive."""

    cause: str


class Tier:
    """Reads and writes fail apart, since a full store can still be read.

    Attributes:
        failed_read: The keys of the read that failed, until its retry has worked.
        must_clear: Whether the store still has values from before the cache was cleared.
        cpu_seconds: What writing has cost so far.
    """

    def __init__(self, store: Store, meters: Meters, timeout: float) -> None:
        self.store = store
        self.timeout = timeout
        self.backlog = Backlog(self.wake)
        self.wakeup = trio.Event()
        self.failed_read: Sequence[str] = ()
        self.must_clear = False
        self.cpu_seconds = 0.0
        self._failing: set[Operation] = set()
        self._quiet_until = -math.inf
        # An abandoned thread keeps its place until it ends, which bounds what such threads hold.
        self._threads = {kind: trio.CapacityLimiter(count) for kind, count in THREADS.items()}
        self._errors = {kind: meters.errors.labels(store.name, kind) for kind in THREADS}
        events = "hit", "miss", "corrupt", "stored"
        self.counts = {event: meters.blocks.labels(store.name, event) for event in events}
        meters.up.labels(store.name).set_function(lambda: not self._failing)
        meters.backlog.labels(store.name).set_function(lambda: len(self.backlog.nodes))

    @property
    def is_readable(self) -> bool:
        return not (self.failed_read or self.must_clear)

    def wake(self) -> None:
        self.wakeup.set()

    async def has(self, key: str) -> bool:
        found = await self._read([key], lambda: self.store.touch({key: time.time()}), self.timeout)
        if found == [False]:
            self.counts["miss"].inc()
        return found == [True]

    async def find(self, keys: Sequence[str], seconds: float) -> set[str]:
        """Those of *keys* that it has, or none if the answer takes longer than *seconds*."""
        # A retry fetches the values of the keys that it is given, so it is given only one.
        found = await self._read(keys[:1], lambda: self.store.contains(keys), seconds)
        return set(itertools.compress(keys, found or ()))

    async def get(self, form: Format, keys: Sequence[str], seconds: float) -> dict[str, memoryview]:
        """The intact blocks among *keys*, or none if they take longer than *seconds*."""

        def fetch() -> tuple[int, dict[str, memoryview]]:
            answers = zip(keys, self.store.get(keys), strict=True)
            values = {key: value for key, value in answers if value is not None}
            intact = {k: block_of(v) for k, v in values.items() if form.is_intact(k, v)}
            return len(values), intact

        if (result := await self._read(keys, fetch, seconds)) is None:
            return {}
        num_found, blocks = result
        self.counts["hit"].inc(len(blocks))
        self.counts["miss"].inc(len(keys) - num_found)
        self.counts["corrupt"].inc(num_found - len(blocks))
        if num_found > len(blocks) and trio.current_time() >= self._quiet_until:
            self._quiet_until = trio.current_time() + QUIET_SECONDS
            logger.warning("the %s tier has corrupt blocks, which count as misses", self.store.name)
        return blocks

    async def retry_read(self) -> None:
        """In the background, so that no request waits to learn that the store is still down."""
        keys = self.failed_read
        if await self._call("read", lambda: self.store.get(keys), self.timeout) is not None:
            self.failed_read = ()
            self.note_working("read")

    async def write(self, function: Callable[[], T]) -> tuple[T] | None:
        """Return the function's result in a tuple, or None if it failed."""

        def timed() -> tuple[T]:
            started = time.thread_time()
            result = function()
            self.cpu_seconds += time.thread_time() - started
            return (result,)

        return await self._call("write", timed, WRITE_SECONDS)

    def note_failure(self, operation: Operation, cause: str) -> None:
        self._errors[operation].inc()
        if not self._failing:
            logger.warning("the %s tier failed a %s: %s", self.store.name, operation, cause)
        self._failing.add(operation)

    def note_working(self, operation: Operation) -> None:
        if self._failing == {operation}:
            logger.info("the %s tier works again", self.store.name)
            self.backlog.is_incomplete = True  # It may have come back empty.
        self._failing.discard(operation)

    async def _read(self, keys: Sequence[str], call: Callable[[], T], seconds: float) -> T | None:
        if not self.is_readable:
            return None
        result = await self._call("read", call, seconds)
        if result is None:
            self.failed_read = keys
            self.wake()
        return result

    async def _call(self, operation: Operation, call: Callable[[], T], seconds: float) -> T | None:
        def contained() -> T | _Failure:
            try:
                return call()
            except Exception as error:
                return _Failure(self.store.describe(error))

        result: T | _Failure = _Failure("it is too slow; see --cache-timeout")
        with trio.move_on_after(max(0, seconds)):
            result = await trio.to_thread.run_sync(
                contained, abandon_on_cancel=True, limiter=self._threads[operation]
            )
        if isinstance(result, _Failure):
            self.note_failure(operation, result.cause)
            return None
        return result
