"""One reply's hold on its blocks."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import attrs

from triolet._protocol import BLOCK_TOKENS, Ids
from triolet.runtime._cache._tails import Tail
from triolet.runtime._cache._trie import Node, Parent, PrefixCache, chain, digest_of


@attrs.frozen
class BlockKeys:
    """Makes the keys of a sequence's blocks: their tokens, and a mark where an image starts."""

    marks: Mapping[int, bytes] = attrs.field(factory=dict)  # By the index of the block.

    def at(self, tokens: Ids, index: int) -> bytes:
        own = tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS]
        return own.tobytes() + self.marks.get(index, b"")

    def of(self, tokens: Ids, start: int = 0) -> Iterator[bytes]:
        """Yield the keys of all blocks that could be reused, from the one with this index on."""
        return (self.at(tokens, index) for index in range(start, num_reusable(tokens)))

    def marks_before(self, position: int) -> dict[int, bytes]:
        return {i: mark for i, mark in self.marks.items() if i * BLOCK_TOKENS < position}


TEXT_KEYS = BlockKeys()


@attrs.frozen
class Claim:
    """Names the blocks of a lease that someone has set out to fill, by their indices in it.

    Filling them takes time, and meanwhile the scheduler may empty the lease, or move it on over
    blocks that another request has cached. So the lease checks a claim whenever it is used.
    """

    indices: range
    times_emptied: int
    state_index: int | None = None  # If it has one, the indices from there on are a state's blocks.

    def split(self, count: int) -> tuple[Claim, Claim]:
        """Return a claim on the first *count* blocks, and one on the rest."""
        return (
            attrs.evolve(self, indices=self.indices[:count]),
            attrs.evolve(self, indices=self.indices[count:]),
        )


class Lease:
    """Lists a reply's blocks: first those that it shares through the cache, and then its own.

    It is a context manager. It can take blocks only inside its ``with``, whose end returns them.
    A `StateLease` adds the state of a model with recurrent layers.
    """

    def __init__(
        self, cache: PrefixCache, namespace: bytes, clock: Callable[[], float], keys: BlockKeys
    ) -> None:
        self.blocks = array("i")
        self._cache = cache
        self.namespace = namespace
        self.keys = keys
        self._clock = clock
        self._shared: list[Node] = []
        self._times_emptied = 0
        self._is_open = False

    def __enter__(self) -> Self:
        self._is_open = True
        return self

    def __exit__(self, *error: object) -> None:
        self.empty()
        self._is_open = False

    @property
    def shared(self) -> Sequence[Node]:
        return self._shared

    @property
    def can_snapshot(self) -> bool:
        """Whether it has a state, and the cache has room for a snapshot of it."""
        return False

    def adopt(self, tokens: Ids) -> int:
        """Take up the cached blocks that continue *tokens*, and return how many tokens are shared.

        One token is always left to compute, since a draw needs its logits.
        """
        assert self._is_open
        while len(self._shared) < num_reusable(tokens):
            node = self._cache.hold(*self._next_key(tokens))
            if node is None:
                break
            self._share(node)
        return len(self._shared) * BLOCK_TOKENS

    def grow(self, num_tokens: int) -> bool:
        """Make room for *num_tokens* in all, or change nothing and return False."""
        assert self._is_open
        num_missing = -(-num_tokens // BLOCK_TOKENS) - len(self.blocks)
        if num_missing > self._cache.num_available:
            return False
        for _ in range(num_missing):
            self.blocks.append(self._cache.allocate())
        return True

    def publish(self, tokens: Ids, num_computed: int) -> None:
        """Put the full blocks among the first *num_computed* positions into the cache."""
        for index in range(len(self._shared), num_computed // BLOCK_TOKENS):
            self._share(self._cache.publish(*self._next_key(tokens), self.blocks[index]))

    def keep_tail(self, tail: Tail) -> None:
        """Leave the embeddings of an image's last block with the shared block before it."""
        self._cache.keep_tail(self._shared[tail[0].start // BLOCK_TOKENS - 1], tail)

    def find_tail(self) -> Tail:
        """Return the embeddings that were left with the last shared block, if any were."""
        return self._cache.tails.find(self._last_shared)

    def empty(self) -> None:
        """Return every block. The lease stays open, so that a preempted reply can start again."""
        for block in self.blocks[len(self._shared) :]:
            self._cache.pool.give(block)
        del self.blocks[:]
        self._times_emptied += 1
        now = self._clock()
        while self._shared:
            self._cache.release(self._shared.pop(), now)

    def claim(self, tokens: Ids) -> tuple[Claim, Iterator[bytes]]:
        """Adopt what the cache has of *tokens*, and claim the rest. Also return their digests."""
        self.adopt(tokens)
        indices = range(len(self._shared), num_reusable(tokens))
        digest = digest_of(self._last_shared)
        digests = (digest := chain(digest, key) for key in self.keys.of(tokens, indices.start))
        return Claim(indices, self._times_emptied), digests

    def blocks_to_fill(self, claim: Claim) -> dict[int, int]:
        """Map each index of the claim that is still to be filled to the block that is there."""
        indices = claim.indices if self._honours(claim) else ()
        return {index: self.blocks[index] for index in indices if index >= len(self._shared)}

    def publish_filled(self, claim: Claim, tokens: Ids) -> bool:
        """Publish the blocks that `blocks_to_fill` named, or return False if the claim is void."""
        if is_honoured := self._honours(claim):
            self.publish(tokens, claim.indices.stop * BLOCK_TOKENS)
        return is_honoured

    def _honours(self, claim: Claim) -> bool:
        """Whether the lease still has the claim's blocks, and all those before them are shared."""
        return (
            claim.times_emptied == self._times_emptied
            and claim.indices.start <= len(self._shared)
            and claim.indices.stop <= len(self.blocks)
        )

    @property
    def _last_shared(self) -> Parent:
        return self._shared[-1] if self._shared else self.namespace

    def _next_key(self, tokens: Ids) -> tuple[Parent, bytes]:
        return self._last_shared, self.keys.at(tokens, len(self._shared))

    def _share(self, node: Node) -> None:
        index = len(self._shared)
        self._shared.append(node)
        if index == len(self.blocks):
            self.blocks.append(node.block)
        elif self.blocks[index] != node.block:
            self._cache.pool.give(self.blocks[index])
            self.blocks[index] = node.block


def num_reusable(tokens: Ids) -> int:
    return (len(tokens) - 1) // BLOCK_TOKENS
