"""Attention among the patches of an image, for vision towers, on the decoder's own kernel.

To that kernel, a few patches look like the heads of one token at the end of their window. So each
of them sees the whole window, and its result doesn't depend on how the work is shared out.
"""

from __future__ import annotations

import queue
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends._pool import mapped_zeros, round_up
from triolet.model._backends.cpu.formats._panels import Floats, Words, copy
from triolet.model._backends.cpu.sublayers import _attention
from triolet.model._backends.cpu.sublayers._attention import CHUNK, ITEM_QUERIES
from triolet.model._native import _vector as v
from triolet.model._native._jit import compiled, is_cached
from triolet.model._native._vector import LANES

_PIECE_PAIRS = 1 << 21  # So many queries times keys take one core a few milliseconds.
_NOTHING: Floats = np.empty((0, 0), np.float32)


class _State(NamedTuple):
    heads: Floats  # For each head, the queries of all patches. Results take their places.
    pool: Words  # For each head in turn, its keys and values in blocks.
    blocks: Words  # Counts from 0 to the number of a head's blocks.
    items: NDArray[np.int64]  # For each: the start and end of its patches, and of their window.
    scratch: _attention.AttentionScratch
    head_size: int
    head_words: int


class PatchAttention:
    """The queries, keys and values of one layer. Several threads may call its methods at once.

    Attributes:
        pieces: Once all patches have been stored, call `attend` for each of these.
    """

    def __init__(
        self, windows: Sequence[tuple[int, int]], num_heads: int, head_size: int, num_threads: int
    ) -> None:
        """Each of *windows* is a range of patches that attend only to each other."""
        self._state = state = _allocate(windows, num_heads, head_size, num_threads)
        self._num_patches = windows[-1][1]
        self._store, self._attend = (compiled(*each) for each in _list_kernels(state))
        self._free_scratch = queue.SimpleQueue[int]()
        for number in range(num_threads):
            self._free_scratch.put(number)
        widest, total = max(stop - start for start, stop in windows), num_heads * len(state.items)
        size = max(
            1, min(_PIECE_PAIRS // (ITEM_QUERIES * max(widest, CHUNK)), total // num_threads)
        )
        self.pieces = [range(total)[start : start + size] for start in range(0, total, size)]

    @property
    def results(self) -> Floats:
        """``[heads, patches, head_size]``"""
        heads = self._state.heads
        return heads.reshape(len(heads), -1, self._state.head_size)[:, : self._num_patches]

    def store(self, first: int, qkv: tuple[Floats, ...], turns: Floats | None) -> None:
        """Take in some patches, from a multiple of 16 on. All arrays must be contiguous.

        Args:
            qkv: Their queries, keys and values, each ``[patches, width]``. They are written over.
            turns: For each patch, the cosines and then the sines of its RoPE.
        """
        room = np.zeros(round_up(2 * self._state.head_size, LANES), np.float32)
        self._store(self._state, first, qkv, _NOTHING if turns is None else turns, room)

    def attend(self, piece: range) -> None:
        scratch = self._free_scratch.get()
        self._attend(self._state, piece.start, piece.stop, scratch)
        self._free_scratch.put(scratch)


def is_compiled() -> bool:
    return all(is_cached(*each) for each in _list_kernels(_allocate([(0, 1)], 1, 2, 1)))


def _list_kernels(state: _State) -> list[tuple[Any, ...]]:
    """Return each kernel, with examples of its arguments."""
    row = np.empty(0, np.float32)
    return [(_store, state, 0, (_NOTHING,) * 3, _NOTHING, row), (_attend, state, 0, 0, 0)]


def _allocate(
    windows: Sequence[tuple[int, int]], num_heads: int, head_size: int, num_threads: int
) -> _State:
    num_patches, head_words = windows[-1][1], _attention.head_words(head_size)
    num_blocks = -(-num_patches // BLOCK_TOKENS)
    items = [
        (first, min(first + ITEM_QUERIES, stop), start, stop)
        for start, stop in windows
        for first in range(start, stop, ITEM_QUERIES)
    ]
    spare = -(-LANES // head_size)  # A whole vector is read at the end of a head.
    return _State(
        heads=mapped_zeros(num_heads, (num_patches + spare) * head_size),
        pool=mapped_zeros(num_heads * num_blocks * head_words, dtype=np.int32),
        blocks=np.arange(num_blocks, dtype=np.int32),
        items=np.array(items, np.int64),
        scratch=_attention.AttentionScratch.allocate(num_threads, ITEM_QUERIES, head_size),
        head_size=head_size,
        head_words=head_words,
    )


def _store(state: _State, first: int, qkv: Any, turns: Floats, room: Floats) -> None:
    (queries, keys, values), size, halves = qkv, state.head_size, room.view(np.uint16)
    for head in range(len(state.heads)):
        for row in range(len(queries)):
            query, key = queries[row][head * size :][:size], keys[row][head * size :][:size]
            value, kept = values[row][head * size :], state.heads[head][(first + row) * size :]
            if len(turns):
                _attention.rotate(query, turns[row])
                _attention.rotate(key, turns[row])
            copy(query, kept, size)
            copy(key, room, size)
            copy(value, room[size:], size)
            for i in range(0, 2 * size, LANES):
                v.store(halves, i, v.load(room, i))
            block, slot = divmod(first + row, BLOCK_TOKENS)
            place = state.pool[(head * len(state.blocks) + block) * state.head_words :]
            _attention.store(place, slot, halves[:size], halves[size : 2 * size], False)


def _attend(state: _State, start: int, stop: int, scratch: int) -> None:
    for number in range(start, stop):
        head, row = divmod(number, len(state.items))
        patches, queries = state.items[row], state.heads[head : head + 1]
        item = _attention.AttentionItem(
            position=patches[3] - 1,
            window=patches[3] - patches[2],
            scale=state.head_size**-0.5,
            first_head=patches[0],
            num_heads=patches[1] - patches[0],
            head_dim=state.head_size,
            offset=head * len(state.blocks) * state.head_words,
            block_words=state.head_words,
            sinks=queries[0][:0],
        )
        _attention.attend(queries, item, state.pool, state.blocks, state.scratch, scratch)
