"""One reply's hold on its blocks and its state, on a model with recurrent layers."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Iterator

from triolet._protocol import BLOCK_TOKENS, Ids, StateBlocks
from triolet.runtime._cache._lease import TEXT_KEYS, BlockKeys, Claim, Lease
from triolet.runtime._cache._snapshots import Snapshot, SnapshotCache, piece_digest
from triolet.runtime._cache._trie import Node, PrefixCache


class StateLease(Lease):
    """Also holds the blocks of one state, and the snapshots that the reply has taken or read.

    The reply's next span reads either a snapshot or the lease's own state, and always writes to
    the latter. Whenever a span starts at the end of a block, the own state becomes a snapshot, and
    fresh blocks take its place. At a fork that snapshot is listed at once. Anywhere else it is
    *provisional*: the next one replaces it, and only the last is listed, when the lease is emptied.

    Invariant:
        The state that the next span reads has taken in all the shared blocks, and less than one
        block more. So no span writes to a shared block.
    """

    _cache: SnapshotCache

    def __init__(
        self, cache: SnapshotCache, namespace: bytes, clock: Callable[[], float], keys: BlockKeys
    ) -> None:
        super().__init__(cache, namespace, clock, keys)
        self.blocks_per_state = cache.blocks_per_state
        self.state = array("i")  # It is replaced and never changed, since a step may have it.
        self._state_position: int | None = None  # None while the own state may hold anything.
        self._is_restored = False  # Whether the own state is as a tier supplied it.
        self._source: Snapshot | None = None
        self._provisional: Snapshot | None = None
        self._held: list[Snapshot] = []  # All but the provisional one, by position.

    @property
    def can_snapshot(self) -> bool:
        return self._cache.has_room_for_snapshot

    def adopt(self, tokens: Ids) -> int:
        """Take up only as much as ends at a snapshot, and return how many tokens are shared."""
        assert self._is_open
        path = self._cached_path(tokens)
        while path and not self._cache.has_snapshot(path[-1]):
            path.pop()
        if path:
            for node in path:
                self._cache.hold(*node.key)
                self._share(node)
            self._stop_reading()
            self._source, self._state_position = self._cache.hold_snapshot(path[-1]), None
            self._held.append(self._source)
        return len(self._shared) * BLOCK_TOKENS

    def find_departure(self, tokens: Ids) -> tuple[int, int]:
        """Return where *tokens* leave the trie, and how many cached branches go on from there.

        Both are 0 if the trie has nothing beyond what the lease shares.
        """
        if not (path := self._cached_path(tokens)):
            return 0, 0
        return (path[-1].depth + 1) * BLOCK_TOKENS, self._cache.count_children(path[-1])

    def grow(self, num_tokens: int) -> bool:
        if self._count_missing(num_tokens) > self._cache.num_available:
            return False
        if not self.state:
            self.state = self._cache.allocate_state()
        return super().grow(num_tokens)

    def would_crowd_out_snapshots(self, num_tokens: int) -> bool:
        """Whether it has yet to start, and would leave no room for a snapshot if it did."""
        num_left = self._cache.num_available - self._count_missing(num_tokens)
        return not (self.state or self._source) and num_left < self.blocks_per_state

    def use_up_snapshot(self) -> None:
        """Make the snapshot that it would start from its own state, if there is no room for both.

        Nobody else may be reading that snapshot.
        """
        if self._source is not None and not self.state:
            assert self._source.readers == 1
            self.state, self._source = self._cache.take_back(self._source), None
            self._state_position = len(self._shared) * BLOCK_TOKENS

    def begin_span(self, *, is_at_fork: bool) -> StateBlocks:
        """Take a snapshot, if one can be taken here. The own state is unusable until `end_span`."""
        if self._is_worth_keeping() and self.can_snapshot:
            self._hand_over(is_provisional=not (is_at_fork or self._is_restored))
            self.state = self._cache.allocate_state()
        self._state_position, self._is_restored = None, False
        return StateBlocks(self._source.blocks if self._source else self.state, self.state)

    def end_span(self, position: int) -> None:
        """Note that the own state has taken in exactly this many tokens."""
        self._stop_reading()
        self._state_position = position

    def empty(self) -> None:
        if self._is_worth_keeping():
            self._hand_over(is_provisional=False)
        self._stop_reading()
        if self._provisional is not None:
            self._cache.publish_snapshot(self._provisional)
            self._held.append(self._provisional)
        for block in reversed(self.state):
            self._cache.pool.give(block)
        self.state = array("i")
        self._provisional, self._state_position, self._is_restored = None, None, False
        now = self._clock()
        # The first on its path is likely a system prompt's, which later turns of a chat never read.
        if first := next(filter(self._cache.has_snapshot, self._shared), None):
            self._cache.renew_snapshot(first, now)
        while self._held:  # The earliest is released last, since more prompts can use it.
            self._cache.release_snapshot(self._held.pop(), now)
        super().empty()

    def claim_snapshot(self, tokens: Ids, num_blocks: int) -> tuple[Claim, Iterator[bytes]]:
        """As `claim`, but for only the first *num_blocks* blocks, and then the state after them."""
        _, digests = self.claim(tokens)
        start = len(self._shared)
        if num_blocks <= start or self._state_position is not None:  # A failed read would spoil it.
            return Claim(range(0), self._times_emptied), iter(())

        def all_digests() -> Iterator[bytes]:
            for digest in itertools.islice(digests, num_blocks - start):
                yield digest
            for index in range(self.blocks_per_state):
                yield piece_digest(digest, index)

        indices = range(start, num_blocks + self.blocks_per_state)
        return Claim(indices, self._times_emptied, state_index=num_blocks), all_digests()

    def blocks_to_fill(self, claim: Claim) -> dict[int, int]:
        if not self._honours(claim):
            return {}
        blocks = self.blocks[: claim.state_index] + self.state
        return {index: blocks[index] for index in claim.indices if index >= len(self._shared)}

    def publish_filled(self, claim: Claim, tokens: Ids) -> bool:
        """Nothing is published before the state's last block, so a read may stop anywhere."""
        if claim.state_index is None or not self._honours(claim):
            return False
        if claim.indices.stop == claim.state_index + len(self.state):
            self.publish(tokens, claim.state_index * BLOCK_TOKENS)
            self.end_span(claim.state_index * BLOCK_TOKENS)
            self._is_restored = True
        return True

    def _honours(self, claim: Claim) -> bool:
        return (
            claim.times_emptied == self._times_emptied
            and claim.state_index is not None
            and len(self._shared) < claim.state_index <= len(self.blocks)
        )

    def _cached_path(self, tokens: Ids) -> list[Node]:
        """Return the nodes that continue the shared ones, without holding them."""
        return self._cache.follow(self._last_shared, self.keys.of(tokens, len(self._shared)))

    def _count_missing(self, num_tokens: int) -> int:
        num_for_state = self.blocks_per_state - len(self.state)
        return num_for_state + max(0, -(-num_tokens // BLOCK_TOKENS) - len(self.blocks))

    def _is_worth_keeping(self) -> bool:
        """Whether the own state is at the end of a block that has no snapshot."""
        return (
            bool(self._shared)
            and self._state_position == len(self._shared) * BLOCK_TOKENS
            and not self._cache.has_snapshot(self._shared[-1])
        )

    def _hand_over(self, *, is_provisional: bool) -> None:
        """Turn the own state into a snapshot, which the lease is then reading."""
        if self._provisional is not None:
            self._cache.discard(self._provisional)
        self._source, self.state = Snapshot(self._shared[-1], self.state), array("i")
        self._provisional = self._source if is_provisional else None
        if not is_provisional:
            self._cache.publish_snapshot(self._source, is_new=not self._is_restored)
            self._held.append(self._source)

    def _stop_reading(self) -> None:
        if self._source is not None:
            self._cache.stop_reading(self._source)
            self._source = None


def make_lease(
    cache: PrefixCache, namespace: bytes, clock: Callable[[], float], keys: BlockKeys = TEXT_KEYS
) -> Lease:
    """Return a lease of the kind that suits the cache."""
    if isinstance(cache, SnapshotCache):
        return StateLease(cache, namespace, clock, keys)
    return Lease(cache, namespace, clock, keys)
