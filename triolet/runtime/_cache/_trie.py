"""Who holds each KV block. Trio thread only; no tensors, clocks or awaits.

A block is in exactly one state:

* free: in the `BlockPool`;
* leased: in at least one `Lease`, privately or through a node of the `PrefixCache`;
* cached: in a node that no lease holds.
"""

from __future__ import annotations

import hashlib
import math
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import attrs

from triolet._protocol import BLOCK_TOKENS, Ids
from triolet.runtime._observe._statistics import BlockStatistics


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


def chain(digest: bytes, tokens: bytes) -> bytes:
    """A block's name outside this process, from its parent's or from the namespace."""
    return hashlib.sha256(digest + tokens).digest()


class BlockPool:
    """The free blocks. Those that are still resident go out first, so the pool stays compact."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._resident = array("i")
        self._trimmed = array("i", reversed(range(total)))

    @property
    def num_free(self) -> int:
        return len(self._resident) + len(self._trimmed)

    def take(self) -> int:
        return (self._resident or self._trimmed).pop()

    def give(self, block: int) -> None:
        self._resident.append(block)

    def mark_trimmed(self, most: int) -> Ids:
        """Pick free, resident blocks, whose memory the caller must return before any `take`."""
        blocks = self._resident[:most]
        del self._resident[:most]
        self._trimmed += blocks
        return blocks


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
    """A trie of full blocks, keyed by exact token ids.

    Invariants:
        1. Whoever holds a node holds all its ancestors, and releases them last.
        2. So in ``_idle`` a node comes before its parent, and the first node is always a leaf.
        3. ``_idle`` has at most ``max_idle`` nodes, all of them in ``_nodes``. Only a backlog can
           keep more, which count as leased to it, and which `allocate` evicts like any other.
    """

    def __init__(self, pool: BlockPool, *, max_idle: int, ttl: float) -> None:
        self.pool = pool
        self.backlogs: list[Backlog] = []
        self._max_idle = max_idle
        self._ttl = ttl
        self._nodes: dict[tuple[Parent, bytes], Node] = {}
        self._idle: OrderedDict[Node, float] = OrderedDict()  # To when each expires.

    @property
    def num_available(self) -> int:
        return self.pool.num_free + len(self._idle)

    @property
    def next_expiry(self) -> float:
        return next(iter(self._idle.values()), math.inf)

    def nodes(self) -> Iterable[Node]:
        return self._nodes.values()

    def allocate(self) -> int:
        if not self.pool.num_free:
            self._evict()
        return self.pool.take()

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
            node = Node((parent, tokens), block, chain(_digest(parent), tokens), depth)
            if isinstance(parent, bytes) or self._is_listed(parent):
                self._nodes[node.key] = node
                self._note_use(node, is_new=True)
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
        num_before = len(self._idle)
        while len(self._idle) > self._max_idle:
            oldest = next(iter(self._idle))
            if any(oldest in each.nodes and not each.is_stalled for each in self.backlogs):
                break
            self._evict()
        return len(self._idle) < num_before

    def expire(self, now: float) -> None:
        while self.next_expiry <= now:
            self._evict()

    def clear(self) -> int:
        """Forget every prefix. Blocks in use are freed when their last holder lets go."""
        num_freed = len(self._idle)
        while self._idle:
            self._evict()
        self._nodes.clear()
        for backlog in self.backlogs:
            backlog.nodes.clear()
        return num_freed

    def statistics(self) -> BlockStatistics:
        total, free, cached = self.pool.total, self.pool.num_free, len(self._idle)
        cached = min(cached, self._max_idle)
        return BlockStatistics(total=total, free=free, leased=total - free - cached, cached=cached)

    def _is_listed(self, node: Node) -> bool:
        return self._nodes.get(node.key) is node

    def _note_use(self, node: Node, *, is_new: bool) -> None:
        for backlog in self.backlogs:
            backlog.nodes.setdefault(node, is_new)
            backlog.on_use()

    def _evict(self) -> None:
        node, _ = self._idle.popitem(last=False)
        del self._nodes[node.key]
        for backlog in self.backlogs:
            backlog.nodes.pop(node, None)
        self.pool.give(node.block)


def _digest(parent: Parent) -> bytes:
    return parent if isinstance(parent, bytes) else parent.digest


class Lease:
    """One sequence's blocks: first those that it shares through the cache, then its own."""

    def __init__(self, cache: PrefixCache, namespace: bytes) -> None:
        self.blocks = array("i")
        self.times_emptied = 0
        self._cache = cache
        self._namespace = namespace
        self._shared: list[Node] = []

    @property
    def shared(self) -> list[Node]:
        return self._shared

    def adopt(self, tokens: Ids) -> int:
        """Take up the cached blocks that continue *tokens*; return how many tokens are shared.

        One token is always left to compute, since a draw needs its logits.
        """
        while (len(self._shared) + 1) * BLOCK_TOKENS < len(tokens):
            node = self._cache.hold(*self._next_key(tokens))
            if node is None:
                break
            self._share(node)
        return len(self._shared) * BLOCK_TOKENS

    def next_digests(self, tokens: Ids) -> Iterator[bytes]:
        """Those of the blocks that `adopt` would take up next, if the cache had them."""
        digest = _digest(self._next_key(tokens)[0])
        starts = range(len(self._shared) * BLOCK_TOKENS, len(tokens) - BLOCK_TOKENS, BLOCK_TOKENS)
        return (digest := chain(digest, tokens[i : i + BLOCK_TOKENS].tobytes()) for i in starts)

    def publish(self, tokens: Ids, num_computed: int) -> None:
        for index in range(len(self._shared), num_computed // BLOCK_TOKENS):
            self._share(self._cache.publish(*self._next_key(tokens), self.blocks[index]))

    def grow(self, num_tokens: int) -> bool:
        """Make room for *num_tokens* in all, or change nothing and return False."""
        num_missing = blocks_for(num_tokens) - len(self.blocks)
        if num_missing > self._cache.num_available:
            return False
        for _ in range(num_missing):
            self.blocks.append(self._cache.allocate())
        return True

    def empty(self, now: float) -> None:
        for block in self.blocks[len(self._shared) :]:
            self._cache.pool.give(block)
        del self.blocks[:]
        self.times_emptied += 1
        while self._shared:
            self._cache.release(self._shared.pop(), now)

    def _next_key(self, tokens: Ids) -> tuple[Parent, bytes]:
        start = len(self._shared) * BLOCK_TOKENS
        parent = self._shared[-1] if self._shared else self._namespace
        return parent, tokens[start : start + BLOCK_TOKENS].tobytes()

    def _share(self, node: Node) -> None:
        index = len(self._shared)
        self._shared.append(node)
        if index == len(self.blocks):
            self.blocks.append(node.block)
        elif self.blocks[index] != node.block:
            self._cache.pool.give(self.blocks[index])
            self.blocks[index] = node.block
