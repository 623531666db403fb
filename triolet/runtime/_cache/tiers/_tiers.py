"""All that the rest of the runtime sees of the tiers. With no stores, every call does nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import attrs
import prometheus_client
import trio

from triolet._errors import StartupError
from triolet._settings import RuntimeSettings
from triolet._units import MIB
from triolet.runtime._cache.tiers._disk import DiskStore
from triolet.runtime._cache.tiers._format import Format
from triolet.runtime._cache.tiers._reader import Reader
from triolet.runtime._cache.tiers._store import Store
from triolet.runtime._cache.tiers._tier import THREADS, Meters, Tier
from triolet.runtime._cache.tiers._writer import Writer
from triolet.runtime._engine._engine import Engine
from triolet.runtime._engine._sequence import Sequence
from triolet.runtime._engine._states import Event

BATCH_BYTES = 4 * MIB
NUM_LANES = 2  # Requests that read at a time.

# A model on every core waits whenever a writer runs, so then writers take under a hundredth.
REST_RATIO, CROWDED_REST_RATIO = 10, 120


@attrs.frozen
class Storage:
    """Lists the stores, nearest first, with the format of their values and how they are paced."""

    stores: tuple[Store, ...] = ()
    form: Format = attrs.field(default=Format(b"", 1))
    batch_blocks: int = 1
    rest_ratio: float = REST_RATIO

    @property
    def staging_bytes(self) -> int:
        """The most that blocks on their way in and out take."""
        return _count_batches(len(self.stores)) * self.batch_blocks * self.form.value_bytes


def estimate_staging_bytes(settings: RuntimeSettings) -> int:
    """Return about what `Storage.staging_bytes` will be, before the size of a block is known."""
    return _count_batches(bool(settings.cache_dir) + bool(settings.cache_url)) * BATCH_BYTES


def _count_batches(num_stores: int) -> int:
    """Each thread of a store may hold one batch, and each lane two."""
    return num_stores * sum(THREADS.values()) + 2 * NUM_LANES if num_stores else 0


@contextmanager
def open_storage(
    settings: RuntimeSettings, identity: bytes, block_bytes: int, *, has_spare_core: bool = True
) -> Iterator[Storage]:
    """Raises `StartupError` for a setting that can't work, but not for a server that is down."""
    form, ttl = Format(identity, block_bytes), settings.cache_ttl
    stores: list[Store] = []
    if settings.cache_dir is not None:
        stores.append(DiskStore(settings.cache_dir, form, quota=settings.cache_dir_size, ttl=ttl))
    if settings.cache_url is not None:
        try:
            from triolet.runtime._cache.tiers._valkey import ValkeyStore
        except ImportError:
            raise StartupError("--cache-url needs redis-py; pip install redis") from None
        stores.append(
            ValkeyStore(settings.cache_url, form, timeout=settings.cache_timeout, ttl=ttl)
        )
    with ExitStack() as opened:
        for store in stores:
            opened.enter_context(closing(store))
        rest_ratio = REST_RATIO if has_spare_core else CROWDED_REST_RATIO
        yield Storage(tuple(stores), form, max(1, BATCH_BYTES // block_bytes), rest_ratio)


class Tiers:
    """Reads from the tiers for requests, and keeps a task that writes to each."""

    def __init__(
        self,
        storage: Storage,
        engine: Engine,
        settings: RuntimeSettings,
        registry: prometheus_client.CollectorRegistry,
    ) -> None:
        cache, form, batch = engine.scheduler.cache, storage.form, storage.batch_blocks
        meters = Meters(registry if storage.stores else prometheus_client.CollectorRegistry())
        self._engine = engine
        self._tiers = [Tier(store, meters, settings.cache_timeout) for store in storage.stores]
        self._reader = Reader(self._tiers, engine, form, batch, trio.Semaphore(NUM_LANES))
        self._writers = [
            Writer(tier, engine, cache, form, batch, settings.cache_ttl, storage.rest_ratio)
            for tier in self._tiers
        ]
        cache.backlogs += [tier.backlog for tier in self._tiers]

    def start(self, nursery: trio.Nursery) -> None:
        for writer in self._writers:
            nursery.start_soon(writer.run)

    async def restore(self, sequence: Sequence) -> None:
        """Bring a queued sequence's stored prefix into memory. It is not computed meanwhile."""
        if self._tiers:
            sequence.lifecycle.process(Event.START_RESTORING)
            await self._reader.restore(sequence)
            sequence.lifecycle.process(Event.END_RESTORING)
            self._engine.wake()

    def clear(self) -> None:
        """Delete this model's blocks, in the background. No tier is read until it is done."""
        for tier in self._tiers:
            tier.must_clear = True
            tier.wake()

    def hurry(self) -> None:
        for writer in self._writers:
            writer.hurry()

    async def flush(self) -> None:
        """Wait until each tier has all that memory has, or has failed to take it."""
        for writer in self._writers:
            await writer.flush()
