"""The prefix cache of a hybrid, which is a model with recurrent layers.

Such a model can go on from a prefix only if it also has its state after that prefix. A *snapshot*
is such a state at the end of a block. It is never copied: a reply hands its own state's blocks
over, and from then on they are only read.
"""

from __future__ import annotations

import itertools
import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

import attrs

from triolet._protocol import Ids, Model
from triolet.runtime._cache._pool import BlockPool
from triolet.runtime._cache._trie import Node, Parent, PrefixCache, chain


def piece_digest(digest: bytes, index: int) -> bytes:
    """Name one block of the snapshot that follows the block with this digest."""
    return chain(digest, b"state" + index.to_bytes(4, "little"))


@attrs.define(eq=False)
class Snapshot:
    """The state after the last token of a node."""

    node: Node
    blocks: Ids  # There are none once it has been evicted.
    holders: int = 1  # The leases that have taken it or started from it.
    readers: int = 1  # Those of them whose next span starts from it.
    pieces: list[Node] = attrs.field(factory=list)  # Its blocks as the tiers see them, if any do.


class SnapshotCache(PrefixCache):
    """A trie whose nodes may have snapshots. A snapshot is *listed* if any request can find it.

    Only snapshots are evicted and expire. A node goes with the last snapshot at or below it, since
    it is worth nothing without one.

    Invariants:
        1. Whoever holds a snapshot holds its node.
        2. A snapshot that nobody holds is listed, and is in ``_idle_snapshots``.
        3. One that is held but not being read is in ``_spare``. It counts as leased, but is evicted
           if nothing else is left, so that no reply is ever preempted for its sake.
        4. A node that nobody holds has a child or a snapshot.
    """

    def __init__(
        self, pool: BlockPool, *, max_idle: int, ttl: float, blocks_per_state: int
    ) -> None:
        super().__init__(pool, max_idle=max_idle, ttl=ttl)
        self.blocks_per_state = blocks_per_state
        self._snapshots: dict[Node, Snapshot] = {}
        self._idle_snapshots: OrderedDict[Snapshot, float] = OrderedDict()  # To when each expires.
        self._spare: dict[Snapshot, None] = {}
        self._num_children: Counter[Parent] = Counter()

    @property
    def num_idle(self) -> int:
        return len(self._idle) + len(self._idle_snapshots) * self.blocks_per_state

    @property
    def num_available(self) -> int:
        return super().num_available + len(self._spare) * self.blocks_per_state

    @property
    def next_expiry(self) -> float:
        return next(iter(self._idle_snapshots.values()), math.inf)

    @property
    def has_room_for_snapshot(self) -> bool:
        """A new snapshot never takes the place of a listed one that an open request holds."""
        return (
            self.pool.num_free >= self.blocks_per_state
            or bool(self._idle_snapshots)
            or not all(map(self._is_findable, self._spare))
        )

    def nodes(self) -> Iterable[Node]:
        return itertools.chain(super().nodes(), *(each.pieces for each in self._snapshots.values()))

    def count_children(self, node: Node) -> int:
        return self._num_children[node]

    def has_snapshot(self, node: Node) -> bool:
        return node in self._snapshots

    def allocate_state(self) -> Ids:
        return array("i", (self.allocate() for _ in range(self.blocks_per_state)))

    def hold_snapshot(self, node: Node) -> Snapshot:
        """Hold the node's snapshot, and start reading it."""
        snapshot = self._snapshots[node]
        snapshot.holders += 1
        snapshot.readers += 1
        self._idle_snapshots.pop(snapshot, None)
        self._spare.pop(snapshot, None)
        return snapshot

    def stop_reading(self, snapshot: Snapshot) -> None:
        snapshot.readers -= 1
        if not snapshot.readers:
            self._spare[snapshot] = None

    def publish_snapshot(self, snapshot: Snapshot, *, is_new: bool = True) -> None:
        """List a snapshot, unless it comes too late. One that a tier supplied is not new."""
        node = snapshot.node
        if not snapshot.blocks or not self._is_listed(node) or node in self._snapshots:
            return
        self._snapshots[node] = snapshot
        for index, block in enumerate(snapshot.blocks if self.backlogs else ()):
            piece = Node((node, b""), block, piece_digest(node.digest, index), node.depth + 1)
            snapshot.pieces.append(piece)
            self._note_use(piece, is_new=is_new)

    def release_snapshot(self, snapshot: Snapshot, now: float) -> None:
        """Let go of a snapshot that the caller is not reading. Its node must be released later."""
        snapshot.holders -= 1
        for piece in snapshot.pieces:
            piece.holders, piece.used_at = snapshot.holders, now
            self._note_use(piece, is_new=False)
        if snapshot.holders:
            return
        if self._is_findable(snapshot):
            del self._spare[snapshot]
            self._idle_snapshots[snapshot] = now + self._ttl
            self.shrink()
        else:
            self.discard(snapshot)

    def renew_snapshot(self, node: Node, now: float) -> None:
        """Count the snapshot of a node that the caller holds as having just been used."""
        snapshot = self.hold_snapshot(node)
        self.stop_reading(snapshot)
        self.release_snapshot(snapshot, now)

    def take_back(self, snapshot: Snapshot) -> Ids:
        """Forget a snapshot, and return its blocks, which the caller may write to."""
        if self._is_findable(snapshot):
            del self._snapshots[snapshot.node]
        self._idle_snapshots.pop(snapshot, None)
        self._spare.pop(snapshot, None)
        while snapshot.pieces:
            self._cancel_writes(snapshot.pieces.pop())
        blocks, snapshot.blocks = snapshot.blocks, array("i")
        return blocks

    def discard(self, snapshot: Snapshot) -> None:
        for block in reversed(self.take_back(snapshot)):  # So the next state has them in order.
            self.pool.give(block)

    def release(self, node: Node, now: float) -> None:
        is_worthless = not (self._num_children[node] or node in self._snapshots)
        if is_worthless and node.holders == 1 and self._is_listed(node):
            self._unlist(node)
        super().release(node, now)

    def clear(self) -> int:
        num_freed = super().clear()
        for snapshot in self._snapshots.values():
            snapshot.pieces.clear()
        self._snapshots.clear()
        self._num_children.clear()
        return num_freed

    def _is_findable(self, snapshot: Snapshot) -> bool:
        return self._snapshots.get(snapshot.node) is snapshot

    def _list(self, node: Node) -> None:
        super()._list(node)
        self._num_children[node.key[0]] += 1

    def _unlist(self, node: Node) -> None:
        super()._unlist(node)
        parent, _ = node.key
        self._num_children[parent] -= 1
        if not self._num_children[parent]:
            del self._num_children[parent]

    def _must_wait_to_evict(self) -> bool:
        oldest = next(iter(self._idle_snapshots))
        doomed = itertools.chain(oldest.pieces, self._nodes_that_need(oldest))
        return bool(self.backlogs) and any(map(self._awaits_write, doomed))

    def _evict(self) -> None:
        snapshot = next(iter(self._idle_snapshots), None) or min(
            self._spare, key=lambda each: (self._is_findable(each), each.holders)
        )
        for node in list(self._nodes_that_need(snapshot)):
            del self._idle[node]
            self._unlist(node)
            self.pool.give(node.block)
        self.discard(snapshot)

    def _nodes_that_need(self, snapshot: Snapshot) -> Iterator[Node]:
        """Yield the idle nodes that would be worth nothing without *snapshot*, deepest first."""
        node = snapshot.node
        if node.holders or self._num_children[node]:
            return
        while True:
            yield node
            parent, _ = node.key
            if isinstance(parent, bytes) or parent.holders or parent in self._snapshots:
                return
            if self._num_children[parent] > 1:
                return
            node = parent


def make_cache(model: Model, *, max_idle: int, ttl: float) -> PrefixCache:
    """Return an empty cache of the kind that suits the model."""
    pool, blocks_per_state = BlockPool(model.num_blocks), model.blocks_per_state
    if blocks_per_state:
        return SnapshotCache(pool, max_idle=max_idle, ttl=ttl, blocks_per_state=blocks_per_state)
    return PrefixCache(pool, max_idle=max_idle, ttl=ttl)
