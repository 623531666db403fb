"""One request's read: the longest run of its blocks that the tiers have between them.

On a hybrid the run ends at a snapshot, whose pieces are read as if they were its last blocks.
If the run ends just before an image does, that image's tail is read too.
"""

from __future__ import annotations

import itertools
import logging
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import TypeAlias

import attrs
import trio

from triolet._nurseries import unwrap_lone_exception
from triolet._protocol import BLOCK_TOKENS, Ids
from triolet.runtime._cache._lease import Claim, Lease
from triolet.runtime._cache._state_lease import StateLease
from triolet.runtime._cache.tiers._format import Format, unpack_tail
from triolet.runtime._cache.tiers._search import SnapshotSearch
from triolet.runtime._cache.tiers._tier import Tier
from triolet.runtime._engine._engine import Engine
from triolet.runtime._engine._sequence import Sequence

logger = logging.getLogger("triolet")

SECONDS_PER_BLOCK = 0.005  # The time that a tier earns with each block, so a long read is not late.

FetchedRun: TypeAlias = list[tuple[memoryview, int]]
"""Consecutive blocks, each with the index of the tier that it came from."""


@attrs.define(eq=False)
class Reader:
    """Fills a reply's blocks from the tiers, nearest first."""

    _tiers: list[Tier]
    _engine: Engine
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
        await self._restore_blocks(sequence)
        await self._restore_tail(sequence)

    async def _restore_blocks(self, sequence: Sequence) -> None:
        lease, tokens = sequence.lease, sequence.reusable_tokens()
        claim, digests = lease.claim(tokens)
        first = next(digests, None)
        # A miss should not have to wait for a seat or a lane.
        if first is None or not await self._any_has(self._form.key(first)):
            return
        make_claim = partial(lease.claim, tokens)
        if isinstance(lease, StateLease):
            search = SnapshotSearch(self._tiers, self._form, lease.blocks_per_state)
            if not (count := await search.count_blocks(itertools.chain([first], digests))):
                return
            make_claim = partial(lease.claim_snapshot, tokens, claim.indices.start + count)
        while True:
            if not sequence.is_seated:
                await self._engine.wait_until(lambda: sequence.is_seated)
            async with self._lanes:
                if sequence.is_seated and await self._read(lease, tokens, *make_claim()):
                    return

    async def _restore_tail(self, sequence: Sequence) -> None:
        lease, start = sequence.lease, BLOCK_TOKENS * len(sequence.lease.shared)
        if not (sequence.supply and sequence.supply.has_tail_at(start)) or lease.find_tail():
            return
        node, patience = lease.shared[-1], {tier: tier.timeout for tier in self._tiers}
        async with self._lanes:
            for block, _ in await self._fetch([self._form.tail_key(node.digest)], patience):
                self._engine.scheduler.cache.keep_tail(node, unpack_tail(block, start))

    async def _read(
        self, lease: Lease, tokens: Ids, unread: Claim, digests: Iterator[bytes]
    ) -> bool:
        """Return False if the scheduler took the blocks away meanwhile."""
        is_honoured = True
        sources: deque[tuple[int, int]] = deque()
        send, receive = trio.open_memory_channel[FetchedRun](0)
        with unwrap_lone_exception():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._fetch_all, map(self._form.key, digests), send)
                async for run in receive:
                    claim, unread = unread.split(len(run))
                    if not await self._copy_in(run, lease, claim):
                        break
                    if not (is_honoured := lease.publish_filled(claim, tokens)):
                        break
                    sources += zip(claim.indices, (source for _, source in run), strict=True)
                    self._note_sources(lease, sources)
                    run.clear()
                nursery.cancel_scope.cancel()
        return is_honoured

    async def _any_has(self, key: str) -> bool:
        for tier in self._tiers:
            if await tier.has(key):
                return True
        return False

    async def _fetch_all(
        self, keys: Iterator[str], send: trio.MemorySendChannel[FetchedRun]
    ) -> None:
        patience = {tier: tier.timeout for tier in self._tiers}
        with send:
            while batch := list(itertools.islice(keys, self._batch_blocks)):
                run = await self._fetch(batch, patience)
                has_gap = len(run) < len(batch)
                if run:
                    await send.send(run)
                if has_gap:
                    return

    async def _fetch(self, keys: list[str], patience: dict[Tier, float]) -> FetchedRun:
        """Ask each tier for what those before it lack, and keep what precedes the earliest gap."""
        found: dict[str, tuple[memoryview, int]] = {}
        for index, tier in enumerate(self._tiers):
            if gaps := [key for key in keys if key not in found]:
                started = trio.current_time()
                blocks = await tier.get(self._form, gaps, patience[tier])
                patience[tier] += len(blocks) * SECONDS_PER_BLOCK - (trio.current_time() - started)
                found |= {key: (block, index) for key, block in blocks.items()}
        return [found[key] for key in itertools.takewhile(found.__contains__, keys)]

    async def _copy_in(self, run: FetchedRun, lease: Lease, claim: Claim) -> bool:
        """The copy is queued at once, so it comes before any later use of a block that is lost."""
        blocks = lease.blocks_to_fill(claim)
        data = [run[claim.indices.index(index)][0] for index in blocks]
        try:
            await self._engine.worker.write_blocks(list(blocks.values()), data)
        except Exception as error:
            logger.warning("stored blocks could not be copied into the pool: %r", error)
            return False
        return True

    def _note_sources(self, lease: Lease, sources: deque[tuple[int, int]]) -> None:
        """Spare the tiers that have the blocks which were just published from getting them again.

        Args:
            sources: For each block that was read and is yet to be noted, its index and its tier's.
        """
        while sources and sources[0][0] < len(lease.shared):
            index, source = sources.popleft()
            node = lease.shared[index]
            for tier in self._tiers[source:]:  # Those before the source are known to lack it.
                if node in tier.backlog.nodes:
                    tier.backlog.nodes[node] = False
