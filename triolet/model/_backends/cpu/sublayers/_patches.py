"""Attention among the patches of an image, for vision towers, on the decoder's own kernel.

To that kernel, a few patches look like the heads of one token at the end of their window. So each
of them sees the whole window, and its result doesn't depend on how the work is shared out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends._pool import mapped_zeros, round_up
from triolet.model._backends.cpu.formats._panels import Floats, Words
from triolet.model._backends.cpu.sublayers import _attention
from triolet.model._backends.cpu.sublayers._attention import CHUNK, ITEM_QUERIES
from triolet.model._native import _vector as v
from triolet.model._native._jit import compiled, is_cached, spliced
from triolet.model._native._memory import atomic_add
from triolet.model._native._vector import LANES

Work = Callable[[int], None]
"""Each member of a team calls it at once, with its own number."""

_PIECE_PAIRS = 1 << 21  # So many queries times keys take one core a few milliseconds.
_STORE, _ATTEND = range(2)


class _State(NamedTuple):
    heads: Floats  # For each head, the queries of all patches. Results take their places.
    pool: Words  # For each head in turn, its keys and values in blocks.
    blocks: Words  # Counts from 0 to the number of a head's blocks.
    items: NDArray[np.int64]  # For each: its first patch, its last one's end, and its window.
    rows: Floats  # [members, room for a key and a value]
    scratch: _attention.AttentionScratch
    claimed: NDArray[np.int64]  # The next item that no member has taken.
    num_patches: int
    head_size: int
    head_words: int


class PatchAttention:
    """The queries, keys and values of one layer. All must be stored before any attends."""

    def __init__(
        self, windows: Sequence[tuple[int, int]], num_heads: int, head_size: int, members: int
    ) -> None:
        """Each of *windows* is a range of patches that attend only to each other."""
        self._state = _allocate(windows, num_heads, head_size, members)
        self._run = compiled(_run, *_example_arguments())
        widest = max(stop - start for start, stop in windows)
        self._piece_items = members * max(1, _PIECE_PAIRS // (ITEM_QUERIES * max(widest, CHUNK)))

    @property
    def results(self) -> Floats:
        """``[heads, patches, head_size]``"""
        heads = self._state.heads
        return heads.reshape(len(heads), -1, self._state.head_size)[:, : self._state.num_patches]

    def store(self, first: int, qkv: Floats, turns: Floats | None) -> Work:
        """Take in some patches, from a multiple of 16 on.

        Args:
            qkv: ``[patches, 3 * heads * head_size]``. It is written over.
            turns: For each of them, the cosines and then the sines of its RoPE.
        """
        turns = _NOTHING if turns is None else turns
        return self._share(_STORE, 0, -(-len(qkv) // BLOCK_TOKENS), first, qkv, turns)

    def attend(self) -> Iterator[Work]:
        """Yield the work in pieces, each of which must be done before the next is asked for."""
        total = len(self._state.items) * len(self._state.heads)
        for start in range(0, total, self._piece_items):
            stop = min(start + self._piece_items, total)
            yield self._share(_ATTEND, start, stop, 0, _NOTHING, _NOTHING)

    def _share(self, task: int, start: int, stop: int, *patches: Any) -> Work:
        self._state.claimed[0] = start
        return lambda member: self._run(self._state, task, stop, member, *patches)


def is_compiled() -> bool:
    return is_cached(_run, *_example_arguments())


_NOTHING: Floats = np.empty((0, 0), np.float32)


def _example_arguments() -> tuple[object, ...]:
    return _allocate([(0, 1)], 1, 2, 1), 0, 0, 0, 0, _NOTHING, _NOTHING


def _allocate(
    windows: Sequence[tuple[int, int]], num_heads: int, head_size: int, members: int
) -> _State:
    num_patches, head_words = windows[-1][1], _attention.head_words(head_size)
    num_blocks = -(-num_patches // BLOCK_TOKENS)
    items = [
        (first, min(first + ITEM_QUERIES, stop), start, stop)
        for start, stop in windows
        for first in range(start, stop, ITEM_QUERIES)
    ]
    spare = -(-LANES // head_size)  # Vectors are read past a head's end.
    return _State(
        heads=mapped_zeros(num_heads, (num_patches + spare) * head_size),
        pool=mapped_zeros(num_heads * num_blocks * head_words, dtype=np.int32),
        blocks=np.arange(num_blocks, dtype=np.int32),
        items=np.array(items, np.int64),
        rows=mapped_zeros(members, round_up(2 * head_size, LANES)),
        scratch=_attention.AttentionScratch.allocate(members, ITEM_QUERIES, head_size),
        claimed=np.zeros(1, np.int64),
        num_patches=num_patches,
        head_size=head_size,
        head_words=head_words,
    )


def _run(
    state: _State, task: int, stop: int, member: int, first: int, qkv: Floats, turns: Floats
) -> None:
    while True:
        item = atomic_add(state.claimed, 0, 1)
        if item >= stop:
            return
        if task == _ATTEND:
            _attend(state, item, member)
        else:
            for row in range(item * BLOCK_TOKENS, min((item + 1) * BLOCK_TOKENS, len(qkv))):
                _store(state, first + row, qkv[row], turns, row, state.rows[member])


@spliced
def _store(state: _State, patch: int, qkv: Floats, turns: Floats, row: int, own: Floats) -> None:
    size, width = state.head_size, len(qkv) // 3
    block, slot = divmod(patch, BLOCK_TOKENS)
    halves = own.view(np.uint16)
    for head in range(len(state.heads)):
        query, key = qkv[head * size :][:size], qkv[width + head * size :][:size]
        if len(turns):
            _attention.rotate(query, turns[row])
            _attention.rotate(key, turns[row])
        value, kept = qkv[2 * width + head * size :], state.heads[head][patch * size :]
        for i in range(size):
            kept[i], own[i], own[size + i] = query[i], key[i], value[i]
        for i in range(0, 2 * size, LANES):
            v.store(halves, i, v.load(own, i))
        place = state.pool[(head * len(state.blocks) + block) * state.head_words :]
        _attention.store(place, slot, halves[:size], halves[size : 2 * size], False)


@spliced
def _attend(state: _State, number: int, member: int) -> None:
    head, row = divmod(number, len(state.items))
    patches, size = state.items[row], state.head_size
    item = _attention.AttentionItem(
        patches[3] - 1,
        patches[3] - patches[2],
        size**-0.5,
        patches[0],
        patches[1] - patches[0],
        size,
        head * len(state.blocks) * state.head_words,
        state.head_words,
        state.rows[0][:0],
    )
    queries = state.heads[head : head + 1]
    _attention.attend(queries, item, state.pool, state.blocks, state.scratch, member)
