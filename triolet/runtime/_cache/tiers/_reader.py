"""One request's read: the longest run of its blocks that the tiers have between them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from typing import TypeAlias

import attrs
import trio

from triolet._nurseries import unwrap_lone_exception
from triolet._protocol import BLOCK_TOKENS, Ids
from triolet.runtime._cache._trie import Lease
from triolet.runtime._cache.tiers._format import Format
from triolet.runtime._cache.tiers._tier import Tier
from triolet.runtime._engine._sequence import Sequence
from triolet.runtime._engine._worker import Worker

logger = logging.getLogger("triolet")

SECONDS_PER_BLOCK = 0.005  # The time that a tier earns with each block, so a long read is not late.

Run: TypeAlias = list[tuple[memoryview, int]]  # Blocks, each with the index of the tier it is from.


@attrs.define(eq=False)
class Reader:
    _tiers: list[Tier]
    _worker: Worker
    _form: Format
    _batch_blocks: int
    _lanes: trio.Semaphore  # Each is staging for two batches: one to fetch and one to copy in.

    async def restore(self, sequence: Sequence) -> None:
        """Fill the sequence's blocks with the stored ones, and publish them.

        That waits for a seat, since blocks that were read while it queued would be evicted again.

        Cancellation:
            A fetch is abandoned, which is safe because it has no access to the pool. Whatever was
            fetched and not copied in is dropped.
        """
        lease, tokens = sequence.lease, sequence.reusable_tokens()
        first = next(self._missing_keys(lease, tokens), None)
        if first is None or not await self._any_has(first):  # So a miss waits for nothing else.
            return
        while True:
            while not sequence.seated:
                seated = trio.Event()
                sequence.on_seated = seated.set
                await seated.wait()
            async with self._lanes:
                if sequence.seated and await self._read(lease, tokens):
                    return

    async def _read(self, lease: Lease, tokens: Ids) -> bool:
        """Return False if the scheduler took the blocks away meanwhile."""
        keys, times_emptied = self._missing_keys(lease, tokens), lease.times_emptied
        send, receive = trio.open_memory_channel[Run](0)

        def is_intact() -> bool:
            return lease.times_emptied == times_emptied

        with unwrap_lone_exception():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._fetch_all, keys, send)
                async for run in receive:
                    if not (is_intact() and await self._copy_in(run, lease) and is_intact()):
                        break
                    self._publish(run, lease, tokens)
                    run.clear()
                nursery.cancel_scope.cancel()
        return is_intact()

    def _missing_keys(self, lease: Lease, tokens: Ids) -> Iterator[str]:
        lease.adopt(tokens)
        return map(self._form.key, lease.next_digests(tokens))

    async def _any_has(self, key: str) -> bool:
        for tier in self._tiers:
            if await tier.has(key):
                return True
        return False

    async def _fetch_all(self, keys: Iterator[str], send: trio.MemorySendChannel[Run]) -> None:
        patience = {tier: tier.timeout for tier in self._tiers}
        with send:
            while batch := list(itertools.islice(keys, self._batch_blocks)):
                run = await self._fetch(batch, patience)
                has_gap = len(run) < len(batch)
                if run:
                    await send.send(run)
                if has_gap:
                    return

    async def _fetch(self, keys: list[str], patience: dict[Tier, float]) -> Run:
        """Ask each tier for what those before it lack, and keep what precedes the earliest gap."""
        found: dict[str, tuple[memoryview, int]] = {}
        for index, tier in enumerate(self._tiers):
            if gaps := [key for key in keys if key not in found]:
                started = trio.current_time()
                blocks = await tier.get(gaps, patience[tier])
                patience[tier] += len(blocks) * SECONDS_PER_BLOCK - (trio.current_time() - started)
                found |= {key: (block, index) for key, block in blocks.items()}
        return [found[key] for key in itertools.takewhile(found.__contains__, keys)]

    async def _copy_in(self, run: Run, lease: Lease) -> bool:
        blocks = lease.blocks[len(lease.shared) :][: len(run)]
        try:
            await self._worker.write_blocks(blocks, [data for data, _ in run])
        except Exception as error:
            logger.warning("stored blocks could not be copied into the pool: %r", error)
            return False
        return True

    def _publish(self, run: Run, lease: Lease, tokens: Ids) -> None:
        start = len(lease.shared)
        lease.publish(tokens, (start + len(run)) * BLOCK_TOKENS)
        for node, (_, source) in zip(lease.shared[start:], run, strict=True):
            for tier in self._tiers[source:]:  # Those before the source are known to lack it.
                if node in tier.backlog.nodes:
                    tier.backlog.nodes[node] = False
