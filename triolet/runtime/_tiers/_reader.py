"""One request's read: the longest run of its blocks that the tiers have between them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs
import trio

from triolet._nurseries import unwrap_lone_exception
from triolet._protocol import BLOCK_TOKENS, Ids
from triolet.runtime._blocks import Lease
from triolet.runtime._tiers._format import Format
from triolet.runtime._tiers._tier import Tier
from triolet.runtime._worker import Worker

logger = logging.getLogger("triolet")

SECONDS_PER_BLOCK = 0.005  # The time that a tier earns with each block, so a long read is not late.

Run: TypeAlias = list[tuple[memoryview, int]]  # Blocks, each with the index of the tier it is from.


@attrs.define(eq=False)
class Reader:
    _tiers: Sequence[Tier]
    _worker: Worker
    _form: Format
    _batch_blocks: int
    _lanes: trio.Semaphore  # Each is staging for two batches: one to fetch and one to copy in.

    async def restore(self, lease: Lease, tokens: Ids) -> None:
        """Extend *lease* with the stored blocks that continue *tokens*, and publish them.

        Cancellation:
            A fetch is abandoned, which is safe because it has no access to the pool. Whatever was
            fetched and not copied in is dropped. The blocks taken stay in the caller's lease.
        """
        first = next(self._missing_keys(lease, tokens), None)
        if first is None or not await self._any_has(first):  # So a miss never waits for a lane.
            return
        send, receive = trio.open_memory_channel[Run](0)
        async with self._lanes:
            keys, position = self._missing_keys(lease, tokens), len(lease.blocks)
            with unwrap_lone_exception():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._fetch_all, keys, send)
                    async for run in receive:
                        if not await self._copy_in(run, lease, tokens, position):
                            break
                        position += len(run)
                        run.clear()
                    nursery.cancel_scope.cancel()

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

    async def _copy_in(self, run: Run, lease: Lease, tokens: Ids, start: int) -> bool:
        """Return False if the pool is full. At any await, the scheduler may empty the lease."""
        end = start + len(run)
        if len(lease.blocks) != start or not lease.grow(end * BLOCK_TOKENS):
            return False
        try:
            await self._worker.write_blocks(lease.blocks[start:], [block for block, _ in run])
        except Exception as error:
            logger.warning("stored blocks could not be copied into the pool: %r", error)
            return False
        if len(lease.blocks) != end:
            return False
        lease.publish(tokens, end * BLOCK_TOKENS)
        for node, (_, source) in zip(lease.shared[start:], run, strict=True):
            for tier in self._tiers[source:]:  # Those before the source are known to lack it.
                if node in tier.backlog.nodes:
                    tier.backlog.nodes[node] = False
        return True
