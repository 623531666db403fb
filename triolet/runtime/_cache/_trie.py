"""The prefix cache, which keeps full blocks for later prompts that begin with the same tokens.

It runs on the Trio thread, and has no tensors, clocks or awaits. A block is in exactly one state:

* free, in the `BlockPool`;
* leased, by at least one `Lease`, privately or through a node of the `PrefixCache`;
* cached, in a node that no lease holds.
"""

from __future__ import annotations

import hashlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TypeAlias

import attrs

from triolet.runtime._cache._pool import BlockPool
from triolet.runtime._cache._tails import Tail, Tails
from triolet.runtime._observe._statistics import BlockStatistics


def chain(digest: bytes, tokens: bytes) -> bytes:
    """A block's name outside this process, from its parent's or from the namespace."""
    return hashlib.sha256(digest + tokens).digest()


Parent: TypeAlias = "Node | bytes"  # The block before, or for a first block the namespace.


@attrs.define(eq=False)
class Node:
    """A full, committed block, and the edge of the trie that leads to it."""

    key: tuple[Parent, bytes]
    block: int
    digest: bytes
    depth: int
    holders: int = 1
    used_at: float = 0.0  # When it was last released.


@attrs.define(eq=False)
class Backlog:
    """The listed nodes whose latest use a lower tier has yet to hear of."""

    on_use: Callable[[], None]
    nodes: OrderedDict[Node, bool] = attrs.field(factory=OrderedDict)  # To whether it is missing.
    is_stalled: bool = False  # The tier takes no writes, so nothing should wait for it.
    is_incomplete: bool = False  # The tier may lack other nodes too.


class PrefixCache:
    """A trie of full blocks, keyed by exact token ids and by the images among them.

    Invariants:
        1. Whoever holds a node holds all its ancestors, and releases them last.
        2. So in ``_idle`` a node comes before its parent, and the first node is always a leaf.
        3. ``_idle`` has at most ``max_idle`` nodes, all of them in ``_nodes``. Only a backlog can
           keep more, which count as leased to it, and which `allocate` evicts like any other.
    """

    def __init__(self, pool: BlockPool, *, max_idle: int, ttl: float) -> None:
        self.pool = pool
        self.backlogs: list[Backlog] = []
        self.tails = Tails()
        self._max_idle = max_idle
        self._ttl = ttl
        self._nodes: dict[tuple[Parent, bytes], Node] = {}
        self._idle: OrderedDict[Node, float] = OrderedDict()  # To when each expires.

    @property
    def num_idle(self) -> int:
        """How many blocks it keeps that no lease holds."""
        return len(self._idle)

    @property
    def num_available(self) -> int:
        return self.pool.num_free + self.num_idle

    @property
    def next_expiry(self) -> float:
        return next(iter(self._idle.values()), math.inf)

    def nodes(self) -> Iterable[Node]:
        return self._nodes.values()

    def allocate(self) -> int:
        if not self.pool.num_free:
            self._evict()
        return self.pool.take()

    def follow(self, parent: Parent, keys: Iterable[bytes]) -> list[Node]:
        """Return the nodes that these keys lead to from *parent*, without holding them."""
        path: list[Node] = []
        for key in keys:
            if (node := self._nodes.get((parent, key))) is None:
                break
            path.append(parent := node)
        return path

    def keep_tail(self, node: Node, tail: Tail) -> None:
        if self._is_listed(node):
            self.tails.keep(node, tail)

    def hold(self, parent: Parent, tokens: bytes) -> Node | None:
        node = self._nodes.get((parent, tokens))
        if node is not None:
            node.holders += 1
            self._idle.pop(node, None)
        return node

    def publish(self, parent: Parent, tokens: bytes, block: int) -> Node:
        """Hold the node for these tokens, which has another block if someone was quicker."""
        node = self.hold(parent, tokens)
        if node is None:
            depth = 0 if isinstance(parent, bytes) else parent.depth + 1
            node = Node((parent, tokens), block, chain(digest_of(parent), tokens), depth)
            if isinstance(parent, bytes) or self._is_listed(parent):
                self._list(node)
        return node

    def release(self, node: Node, now: float) -> None:
        node.holders -= 1
        node.used_at = now
        if not self._is_listed(node):
            if not node.holders:
                self.pool.give(node.block)
            return
        self._note_use(node, is_new=False)
        if not node.holders:
            self._idle[node] = now + self._ttl
            self.shrink()

    def shrink(self) -> bool:
        """Evict what is over the ceiling and awaits no write. Return whether there was any."""
        num_before = self.num_idle
        while self.num_idle > self._max_idle and not self._must_wait_to_evict():
            self._evict()
        return self.num_idle < num_before

    def expire(self, now: float) -> None:
        while self.next_expiry <= now:
            self._evict()

    def clear(self) -> int:
        """Forget every prefix. Blocks in use are freed when their last holder lets go."""
        num_freed = self.num_idle
        while self.num_idle:
            self._evict()
        self._nodes.clear()
        self.tails.clear()
        for backlog in self.backlogs:
            backlog.nodes.clear()
        return num_freed

    def statistics(self) -> BlockStatistics:
        total, free, cached = self.pool.total, self.pool.num_free, self.num_idle
        cached = min(cached, self._max_idle)
        return BlockStatistics(total=total, free=free, leased=total - free - cached, cached=cached)

    def _is_listed(self, node: Node) -> bool:
        return self._nodes.get(node.key) is node

    def _note_use(self, node: Node, *, is_new: bool) -> None:
        for backlog in self.backlogs:
            backlog.nodes.setdefault(node, is_new)
            backlog.on_use()

    def _list(self, node: Node) -> None:
        self._nodes[node.key] = node
        self._note_use(node, is_new=True)

    def _unlist(self, node: Node) -> None:
        del self._nodes[node.key]
        self.tails.drop(node)
        self._cancel_writes(node)

    def _cancel_writes(self, node: Node) -> None:
        for backlog in self.backlogs:
            backlog.nodes.pop(node, None)

    def _awaits_write(self, node: Node) -> bool:
        return any(node in each.nodes and not each.is_stalled for each in self.backlogs)

    def _must_wait_to_evict(self) -> bool:
        """Whether a tier has yet to hear of what `_evict` would free."""
        return self._awaits_write(next(iter(self._idle)))

    def _evict(self) -> None:
        node, _ = self._idle.popitem(last=False)
        self._unlist(node)
        self.pool.give(node.block)


def digest_of(parent: Parent) -> bytes:
    return parent if isinstance(parent, bytes) else parent.digest
