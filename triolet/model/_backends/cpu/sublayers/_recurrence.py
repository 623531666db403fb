"""The Gated DeltaNet. A work item takes one head through all of one span's tokens.

The head has its own copy of the *channels* that it needs: its queries, its keys and its values,
each padded with zeros. Its matrix is kept in *strips* of 32 columns, which don't affect each other.
So one strip stays in the L1 cache while all the tokens pass by it.

Every token does the same arithmetic on what the one before it stored, in float32. So a state is the
same however its tokens were cut into spans.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from triolet.model._backends.cpu._state import NOTHING, KernelState, Op
from triolet.model._backends.cpu.formats._panels import STRIP, Floats, copy
from triolet.model._backends.cpu.sublayers._elementwise import norm_row
from triolet.model._native import _vector as v
from triolet.model._native._jit import inline, kernel, spliced
from triolet.model._native._memory import floats_at, words_at
from triolet.model._native._vector import LANES

_ROWS_AHEAD = 4  # A head's channels are a small part of each long row, so the CPU can't guess them.


def work(state: KernelState, member: int, phase: Any, item: int) -> None:
    header, own = state.header[0], state.recurrence
    net, drafts = own.nets[phase.sublayer], own.drafts[phase.sublayer]
    run, number = state.runs[item // net.num_heads], item % net.num_heads
    rows, head = state.rows[run.first : run.end], own.heads[net.first_head + number]
    num_certain = 0
    while num_certain < len(rows) and rows[num_certain].draft == NOTHING:
        num_certain += 1
    projected = state.out[run.slot :]
    if phase.op == Op.SETTLE:
        projected, rows = drafts[run.first :], rows[:num_certain]
        if not num_certain:
            return
    elif number == 0:
        for t in range(num_certain, len(rows)):
            copy(projected[t], drafts[rows[t].draft], _first_gate(net) + 2 * net.num_heads)

    channels, gates, spare = own.channels[member], own.gates[member], own.spare[member]
    keys_at, values_at, width = net.keys_at, net.values_at, net.num_channels
    source, target = rows[0].state, rows[0].state + header.blocks_per_state
    is_fresh, num_recent = rows[0].position == 0, net.num_taps - 1
    recent = _locate(header, source + head.recent_block, head.recent_offset)
    for t in range(num_recent):
        for i in range(0, width, LANES):
            v.store(channels, (t, i), v.splat(0) if is_fresh else v.load(recent, t * width + i))
    _gather(net, head, number, projected[: len(rows)], channels[num_recent:], gates)
    recent = _locate(header, target + head.recent_block, head.recent_offset)
    for t in range(num_recent):
        copy(channels[num_certain + t], recent[t * width :], width)
    _convolve(net, own.taps[net.first_head + number], channels, len(rows))

    for column in range(0, width - values_at, STRIP):
        offset = head.matrix_offset + column * net.key_dim
        before = _locate(header, source + head.matrix_block, offset)
        after = _locate(header, target + head.matrix_block, offset)
        if is_fresh:
            before = spare
            for i in range(0, net.key_dim * STRIP, LANES):
                v.store(spare, i, v.splat(0))
        shape = net.key_dim, keys_at, values_at + column, num_certain
        _advance_strip(before, after, spare, channels, gates[: len(rows)], shape)

    if phase.op == Op.RECUR:
        for t in range(len(rows)):
            result = channels[t, values_at:]
            norm_row(state.norms[net.norm], state.vectors, result, result)
            z = _first_gate(net) - (net.num_heads - number) * net.value_dim
            for i in range(0, net.value_dim, LANES):
                v.prefetch(projected, (t + _ROWS_AHEAD, z + i))
                v.store(result, i, v.load(result, i) * _silu(v.load(projected, (t, z + i))))
            copy(result, state.heads[run.first + t, number * net.value_dim :], net.value_dim)


@inline
def _first_gate(net: Any) -> int:
    """Return where the first b is in a row of the projection."""
    return int(2 * (net.num_key_heads * net.key_dim + net.num_heads * net.value_dim))


@spliced  # Numba lets no kernel return an array that it has made.
def _locate(header: Any, index: int, offset: int) -> Floats:
    """Return a block from *offset* on, given its place in the step's list of blocks."""
    start = words_at(header.blocks, header.blocks_length)[index] * header.block_words + offset
    floats: Floats = floats_at(header.pool + 4 * start, header.block_words - offset)
    return floats


@inline
def _silu(x: Any) -> Any:
    return x * v.sigmoid(x)


@spliced
def _gather(
    net: Any, head: Any, number: int, projected: Floats, channels: Floats, gates: Floats
) -> None:
    """Copy one head's channels out of each token's projection, and work out its two gates."""
    keys_at, values_at, width = net.keys_at, net.values_at, net.num_channels
    all_keys = net.num_key_heads * net.key_dim
    query = head.key_head * net.key_dim
    parts = (
        (query, net.key_dim, 0, keys_at),
        (all_keys + query, net.key_dim, keys_at, values_at),
        (2 * all_keys + number * net.value_dim, net.value_dim, values_at, width),
    )
    gate = _first_gate(net) + number
    for t in range(len(projected)):
        for start, size, first, end in parts:
            for i in range(0, size, LANES):
                v.prefetch(projected, (t + _ROWS_AHEAD, start + i))
                v.store(channels, (t, first + i), v.load(projected, (t, start + i)))
            for i in range(first + size, end):
                channels[t, i] = 0
        v.prefetch(projected, (t + _ROWS_AHEAD, gate))
        v.prefetch(projected, (t + _ROWS_AHEAD, gate + net.num_heads))
        b, a = projected[t, gate], projected[t, gate + net.num_heads] + np.float32(head.rate_bias)
        softplus = a if a > 20 else np.log1p(np.exp(a))
        gates[t, 0], gates[t, 1] = np.exp(np.float32(-head.rate) * softplus), 1 / (1 + np.exp(-b))


@spliced
def _convolve(net: Any, taps: Floats, channels: Floats, num_rows: int) -> None:
    """Leave each token's queries, keys and values in the oldest of the rows that they mix."""
    keys_at, width = net.keys_at, net.num_channels
    for t in range(num_rows):
        for i in range(0, width, LANES):
            mixed = v.splat(0)
            for tap in range(net.num_taps):
                mixed = v.fma(v.load(taps, (tap, i)), v.load(channels, (t + tap, i)), mixed)
            v.store(channels, (t, i), _silu(mixed))
        _set_length(channels[t, :keys_at], 1 / np.sqrt(net.key_dim))
        _set_length(channels[t, keys_at : 2 * keys_at], 1.0)


@inline
def _set_length(x: Floats, length: float) -> None:
    squares = v.splat(0)
    for i in range(0, len(x), LANES):
        squares = v.fma(v.load(x, i), v.load(x, i), squares)
    scale = v.splat(length / np.sqrt(v.lane_sum(squares) + 1e-6))
    for i in range(0, len(x), LANES):
        v.store(x, i, v.load(x, i) * scale)


@kernel
def _advance_strip(
    before: Floats, after: Floats, spare: Floats, channels: Floats, gates: Floats, shape: Any
) -> None:
    """Take one strip through the tokens, and replace their values in it by their results.

    The pass that writes a token into the strip also reads out its result, and what the strip
    recalls for the next token's key.
    """
    key_dim, keys_at, column, num_certain = shape
    following, low, high = channels[0, keys_at:], v.splat(0), v.splat(0)
    for i in range(key_dim):
        v.prefetch(before, key_dim * STRIP + i * LANES)  # Each pass fetches half of the next strip.
        low = v.fma(v.splat(following[i]), v.load(before, i * STRIP), low)
        high = v.fma(v.splat(following[i]), v.load(before, i * STRIP + LANES), high)
    for t in range(len(gates)):
        target, ahead = after if t < num_certain else spare, key_dim * STRIP * 3 // 2
        decay, strength = v.splat(gates[t, 0]), v.splat(gates[t, 1])
        low_change = (v.load(channels, (t, column)) - low * decay) * strength
        high_change = (v.load(channels, (t, column + LANES)) - high * decay) * strength
        queries, keys = channels[t], following
        following = channels[min(t + 1, len(gates) - 1), keys_at:]
        low = high = low_result = high_result = v.splat(0)
        for i in range(key_dim):
            v.prefetch(before, ahead + i * LANES)
            query, key, next_key = v.splat(queries[i]), v.splat(keys[i]), v.splat(following[i])
            x = v.fma(key, low_change, v.load(before, i * STRIP) * decay)
            v.store(target, i * STRIP, x)
            low_result, low = v.fma(query, x, low_result), v.fma(next_key, x, low)
            x = v.fma(key, high_change, v.load(before, i * STRIP + LANES) * decay)
            v.store(target, i * STRIP + LANES, x)
            high_result, high = v.fma(query, x, high_result), v.fma(next_key, x, high)
        v.store(channels, (t, column), low_result)
        v.store(channels, (t, column + LANES), high_result)
        before = target
