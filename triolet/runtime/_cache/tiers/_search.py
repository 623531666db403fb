"""Finds the deepest snapshot that the tiers have for a prompt, before anything is fetched.

A snapshot is stored as *pieces*, each the size of a block and under a key of its own. It is of use
only if all its pieces are there, and all the blocks before it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import trio

from triolet.runtime._cache._snapshots import piece_digest
from triolet.runtime._cache.tiers._format import Format
from triolet.runtime._cache.tiers._tier import Tier

KEYS_AT_A_TIME = 256
SECONDS_PER_KEY = 0.0002  # What a tier earns for each key, so that a long prompt is not late.


class SnapshotSearch:
    """One request's search. It asks each tier only for what the nearer ones lack."""

    def __init__(self, tiers: list[Tier], form: Format, blocks_per_state: int) -> None:
        self._patience = {tier: tier.timeout for tier in tiers}
        self._form = form
        self._blocks_per_state = blocks_per_state

    async def count_blocks(self, digests: Iterator[bytes]) -> int:
        """Return how many of these consecutive blocks lead to the deepest snapshot, or 0."""
        stored = await self._stored_run(digests)
        for end in range(len(stored), 0, -KEYS_AT_A_TIME):
            counts = range(end, max(0, end - KEYS_AT_A_TIME), -1)
            firsts = await self._find([piece_digest(stored[count - 1], 0) for count in counts])
            for count in itertools.compress(counts, firsts):
                indices = range(self._blocks_per_state)
                if all(await self._find([piece_digest(stored[count - 1], i) for i in indices])):
                    return count
        return 0

    async def _stored_run(self, digests: Iterator[bytes]) -> list[bytes]:
        """Return the digests that come before the first block that no tier has."""
        stored: list[bytes] = []
        while batch := list(itertools.islice(digests, KEYS_AT_A_TIME)):
            found = await self._find(batch)
            if not all(found):
                return stored + batch[: found.index(False)]
            stored += batch
        return stored

    async def _find(self, digests: list[bytes]) -> list[bool]:
        keys = [self._form.key(digest) for digest in digests]
        found: set[str] = set()
        for tier in self._patience:
            if gaps := [key for key in keys if key not in found]:
                started = trio.current_time()
                self._patience[tier] += len(gaps) * SECONDS_PER_KEY
                found |= await tier.find(gaps, self._patience[tier])
                self._patience[tier] -= trio.current_time() - started
        return [key in found for key in keys]
