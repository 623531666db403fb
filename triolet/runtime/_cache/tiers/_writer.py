"""The task that brings one tier up to date with memory, behind the requests' backs.

The queue holds no data: it is the cache's own blocks, which a request may evict at any time. One
batch at a time is copied out of the pool.

A node that has an image's tail has two values, and counts as missing if the tier lacks either.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Container
from typing import NoReturn

import attrs
import trio

from triolet.runtime._cache._tails import Tail
from triolet.runtime._cache._trie import Node, PrefixCache
from triolet.runtime._cache.tiers._format import Format, block_of, seal
from triolet.runtime._cache.tiers._tier import Tier
from triolet.runtime._engine._engine import Engine

RETRY_SECONDS = 1
TIDY_SECONDS = 60
POLL_SECONDS = 0.02
REFRESH_BLOCKS = 128  # At a time. They need no staging unless the tier has lost them.
DEPTH_SECONDS = 1e-4  # A block looks this much older than its parent, so that it is evicted first.


@attrs.define(eq=False)
class Writer:
    """Stores new blocks in one tier, and tells it which of its blocks are still in use."""

    _tier: Tier
    _engine: Engine
    _cache: PrefixCache
    _form: Format
    _batch_blocks: int
    _ttl: float
    _rest_ratio: float  # While the model works, rest this many times the CPU time of a batch.
    _tidy_at: float = -math.inf
    _epoch: float = math.inf  # The Unix time at which Trio's clock was zero.
    _is_flushing: bool = False
    _settled: trio.Event = attrs.field(factory=trio.Event)  # It has caught up, or has failed.

    async def run(self) -> NoReturn:
        tier, backlog = self._tier, self._tier.backlog
        while True:
            tier.wakeup = trio.Event()
            if tier.failed_read:
                await tier.retry_read()
            cpu_seconds = tier.cpu_seconds
            backlog.is_stalled = not await self._write_next()
            if not backlog.is_stalled:
                tier.note_working("write")
            if self._cache.shrink():
                self._engine.wake()

            rest = (tier.cpu_seconds - cpu_seconds) * self._rest_ratio
            has_more = backlog.nodes or backlog.is_incomplete or tier.must_clear
            if has_more and not backlog.is_stalled:
                await self._give_way(rest)
                continue
            self._settled.set()
            if backlog.is_stalled or tier.failed_read:
                await trio.sleep(RETRY_SECONDS)
            else:
                await self._give_way(rest)
                with trio.move_on_at(self._tidy_at):
                    await tier.wakeup.wait()

    def hurry(self) -> None:
        """From now on, write at full speed."""
        self._is_flushing = True

    async def flush(self) -> None:
        """Return once the tier has all that memory has, or has failed to take it."""
        self.hurry()
        self._tier.backlog.is_incomplete = True
        self._tier.wake()
        if self._settled.is_set():
            self._settled = trio.Event()
        await self._settled.wait()

    async def _give_way(self, seconds: float) -> None:
        until = trio.current_time() + seconds
        while trio.current_time() < until:
            if self._is_flushing or not self._engine.is_busy:
                return
            await trio.sleep_until(min(until, trio.current_time() + POLL_SECONDS))

    async def _write_next(self) -> bool:
        """Do the most urgent piece of work, and return whether the tier took it."""
        tier, backlog = self._tier, self._tier.backlog
        if backlog.is_incomplete:
            backlog.is_incomplete = False
            for node in self._cache.nodes():
                backlog.nodes.setdefault(node, False)
        if tier.must_clear:  # Nothing is written meanwhile, so one pass serves any later clear too.
            tier.must_clear = not await tier.write(tier.store.clear)
            return not tier.must_clear
        if trio.current_time() >= self._tidy_at or (backlog.is_stalled and not backlog.nodes):
            if not await tier.write(tier.store.tidy):
                return False
            self._tidy_at = trio.current_time() + min(TIDY_SECONDS, max(1, self._ttl))
        if any(itertools.islice(backlog.nodes.values(), 1)):
            return await self._store(self._front(self._batch_blocks, is_missing=True))
        if nodes := self._front(REFRESH_BLOCKS, is_missing=False):
            # At once, or a full tier would seem to recover with each refresh.
            return await self._refresh(nodes) and await self._store(
                self._front(self._batch_blocks, is_missing=True)
            )
        return True

    def _front(self, most: int, *, is_missing: bool) -> list[Node]:
        front = itertools.islice(self._tier.backlog.nodes.items(), REFRESH_BLOCKS)
        return [node for node, state in front if state == is_missing][:most]

    async def _refresh(self, nodes: list[Node]) -> bool:
        used_at, _, tick_off = self._begin(nodes)
        result = await self._tier.write(lambda: self._tier.store.touch(used_at))
        if result:
            tick_off(used_at.keys() - itertools.compress(used_at, result[0]))
        return bool(result)

    async def _store(self, nodes: list[Node]) -> bool:
        if not nodes:
            return True
        used_at, tails, tick_off = self._begin(nodes)
        if not await self._put_blocks(nodes, used_at):
            return False
        # These come second, so that no more than one batch is held at a time.
        values = {key: self._form.pack_tail(tail) for key, tail in tails.items()}
        if values and not await self._put(values, used_at):
            return False
        tick_off(())
        return True

    async def _put_blocks(self, nodes: list[Node], used_at: dict[str, float]) -> bool:
        started = time.thread_time()
        values = {self._form.key(node.digest): bytearray(self._form.value_bytes) for node in nodes}
        self._tier.cpu_seconds += time.thread_time() - started
        try:
            # Copies and steps run in order, so even a block that is evicted now is read intact.
            await self._engine.worker.read_blocks(
                [node.block for node in nodes], [block_of(value) for value in values.values()]
            )
        except Exception as error:
            self._tier.note_failure("write", repr(error))
            return False
        return await self._put(values, used_at)

    async def _put(self, values: dict[str, bytearray], used_at: dict[str, float]) -> bool:
        def put() -> None:
            for key, value in values.items():
                seal(key, value)
            self._tier.store.put(values, used_at)

        if not await self._tier.write(put):
            return False
        self._tier.counts["stored"].inc(len(values))
        return True

    def _begin(
        self, nodes: list[Node]
    ) -> tuple[dict[str, float], dict[str, Tail], Callable[[Container[str]], None]]:
        """Return the last uses and the tails by key, and a function to tell which keys it lacks."""
        now, backlog = trio.current_time(), self._tier.backlog.nodes
        if abs(time.time() - now - self._epoch) > 0.5:  # Or jitter would outweigh the depths.
            self._epoch = time.time() - now
        uses = [node.used_at for node in nodes]
        keys, tails = {node: [self._form.key(node.digest)] for node in nodes}, {}
        for node in nodes:
            if self._form.can_hold(tail := self._cache.tails.find(node)):
                keys[node].append(key := self._form.tail_key(node.digest))
                tails[key] = tail

        def tick_off(missing: Container[str]) -> None:
            for node, used_at in zip(nodes, uses, strict=True):
                if node not in backlog:  # It has been evicted meanwhile.
                    continue
                if any(key in missing for key in keys[node]):
                    backlog[node] = True
                    continue
                del backlog[node]
                if node.used_at != used_at:
                    backlog[node] = False

        def last_use(node: Node) -> float:
            return (
                self._epoch + (now if node.holders else node.used_at) - node.depth * DEPTH_SECONDS
            )

        return {key: last_use(node) for node in nodes for key in keys[node]}, tails, tick_off
