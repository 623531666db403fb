"""Gives each head of each DeltaNet its place in a state, and its own copy of its weights."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from triolet._protocol import MAX_DRAFT_ROWS
from triolet.model._backends._backend import MAX_STEP_TOKENS
from triolet.model._backends._pool import mapped_zeros, round_up
from triolet.model._backends.cpu._state import NET, NET_HEAD, Recurrence
from triolet.model._backends.cpu.formats._panels import STRIP
from triolet.model._native._vector import LANES
from triolet.model._sources._reading import read_whole
from triolet.model._sources._source import TensorSource
from triolet.model._spec._layers import DeltaNet
from triolet.model._spec._weights import RmsNorm


def count_piece_words(nets: Iterable[DeltaNet]) -> int:
    """Return the size of the largest piece of a state. A block must have room for it."""
    return max((max(_matrix_words(net), _recent_words(net)) for net in nets), default=0)


def find_state_ends(nets: Sequence[DeltaNet], block_words: int) -> dict[int, int]:
    """Return the byte at which the last piece ends, in each of a state's blocks."""
    sizes = _list_pieces(nets)
    places = zip(_pack(sizes, block_words), sizes, strict=True)
    return {block: 4 * (offset + size) for (block, offset), size in places}


def make_recurrence(
    nets: Sequence[DeltaNet], norms: Mapping[RmsNorm, int], block_words: int, members: int
) -> tuple[Recurrence, int]:
    """Also return how many blocks a state fills."""
    owners = [net for net in nets for _ in range(net.num_heads)]
    places = list(_pack(_list_pieces(nets), block_words))
    key_heads = [each for net in nets for each in net.key_heads]
    heads = [(*places[i], *places[len(owners) + i], key, 0, 0) for i, key in enumerate(key_heads)]
    firsts = itertools.accumulate((net.num_heads for net in nets), initial=0)
    shape_of = operator.attrgetter("num_heads", "num_key_heads", "key_dim", "value_dim", "num_taps")
    records = [
        (*shape_of(net), *_lay_out(net)[1:], norms[net.head_norm], first)
        for net, first in zip(nets, firsts, strict=False)
    ]
    num_taps = max((net.num_taps for net in nets), default=0)
    width = max((_lay_out(net)[-1] for net in nets), default=0)
    outputs = max((net.projection.outputs for net in nets), default=0)
    key_dim = max((net.key_dim for net in nets), default=0)
    recurrence = Recurrence(
        nets=np.array(records, NET),
        heads=np.array(heads, NET_HEAD),
        taps=mapped_zeros(len(owners), num_taps, width),
        drafts=mapped_zeros(len(nets), MAX_DRAFT_ROWS, round_up(outputs, LANES) + LANES),
        channels=mapped_zeros(members, MAX_STEP_TOKENS + num_taps, width),
        gates=mapped_zeros(members, MAX_STEP_TOKENS, 2),
        spare=mapped_zeros(members, key_dim * STRIP),
    )
    return recurrence, places[-1][0] + 1 if places else 0


def load_recurrence(source: TensorSource, nets: Sequence[DeltaNet], into: Recurrence) -> None:
    for net, first in zip(nets, into.nets["first_head"], strict=True):
        own = slice(first, first + net.num_heads)
        into.heads["rate"][own] = np.exp(read_whole(source, net.log_rates))
        into.heads["rate_bias"][own] = read_whole(source, net.rate_biases)
        all_keys, taps = net.num_key_heads * net.key_dim, read_whole(source, net.convolution)
        sizes = net.key_dim, net.key_dim, net.value_dim
        parts = np.split(taps, [all_keys, 2 * all_keys])  # Of the queries, keys and values.
        for part, size, start in zip(parts, sizes, _lay_out(net), strict=False):
            by_head = part.reshape(-1, size, net.num_taps).swapaxes(1, 2)
            repeated = by_head if len(by_head) == net.num_heads else by_head[net.key_heads]
            into.taps[own, : net.num_taps, start : start + size] = repeated


def _lay_out(net: DeltaNet) -> tuple[int, int, int, int]:
    """Return where a head's queries, keys and values start among its channels, and their end."""
    keys = round_up(net.key_dim, LANES)
    return 0, keys, 2 * keys, 2 * keys + round_up(net.value_dim, STRIP)


def _list_pieces(nets: Sequence[DeltaNet]) -> list[int]:
    """All matrices come first, since published models' blocks are a whole number of them."""
    owners = [net for net in nets for _ in range(net.num_heads)]
    return [*map(_matrix_words, owners), *map(_recent_words, owners)]


def _matrix_words(net: DeltaNet) -> int:
    return net.key_dim * round_up(net.value_dim, STRIP)


def _recent_words(net: DeltaNet) -> int:
    return (net.num_taps - 1) * _lay_out(net)[-1]


def _pack(sizes: Iterable[int], block_words: int) -> Iterator[tuple[int, int]]:
    """Yield a block and an offset for each piece, so that none is cut by the end of a block."""
    block = offset = 0
    for size in sizes:
        if offset + size > block_words:
            block, offset = block + 1, 0
        yield block, offset
        offset += size
