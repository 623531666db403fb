"""The sampling kernels, a program to a draw. They follow the host's sampler step by step.

A token's *gap* is how far its logit is below the largest, as the bits of a float32, which sort as
the floats do. Each filter keeps the gaps up to some limit, so the vocabulary is never sorted.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def adjust(
    logits,
    shares,  # A draw's [start, end) in the biases, the masks and the history; its reply's start.
    penalties,  # Its presence, frequency and repetition penalty.
    bias_tokens,
    bias_amounts,
    masks,
    history,
    counts,  # Zeros, in the shape of the logits.
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
):
    """Apply biases, penalties and masks in place."""
    draw, lanes = tl.program_id(0), tl.arange(0, TILE)
    row, tally = logits + draw * VOCAB, counts + draw * VOCAB
    share, penalty = shares + 7 * draw, penalties + 3 * draw

    end = tl.load(share + 1)
    for start in range(tl.load(share), end, TILE):
        inside = start + lanes < end
        places = row + tl.load(bias_tokens + start + lanes, inside, other=0)
        amounts = tl.load(bias_amounts + start + lanes, inside)
        tl.store(places, tl.load(places, inside) + amounts, inside)

    first, end, reply = tl.load(share + 4), tl.load(share + 5), tl.load(share + 6)
    for start in range(first, end, TILE):  # Bit 0 means seen; the others count the reply's.
        inside = start + lanes < end
        cells = tally + tl.load(history + start + lanes, inside, other=0)
        tl.atomic_or(cells, 1, inside, sem="relaxed")
        tl.atomic_add(cells, 2, inside & (start + lanes >= reply), sem="relaxed")
    tl.debug_barrier()
    presence, frequency, repetition = tl.load(penalty), tl.load(penalty + 1), tl.load(penalty + 2)
    for start in range(first, end, TILE):
        inside = start + lanes < end
        tokens = tl.load(history + start + lanes, inside, other=0)
        seen = tl.atomic_xchg(tally + tokens, 0, inside, sem="relaxed")
        is_mine = inside & (seen > 0)  # Of a token's occurrences, one alone gets its count.
        x = tl.load(row + tokens, is_mine, other=0.0)
        x = tl.where(x > 0, x / repetition, x * repetition)
        tl.store(row + tokens, x - (seen >> 1) * frequency - (seen > 1) * presence, is_mine)
    tl.debug_barrier()

    first = tl.load(share + 2)
    if first < tl.load(share + 3):
        for start in range(0, VOCAB, TILE):
            tokens = start + lanes
            bits = tl.load(masks + first + (tokens >> 3), tokens < VOCAB, other=255).to(tl.int32)
            tl.store(row + tokens, float("-inf"), (bits >> (tokens & 7)) & 1 == 0)


@triton.jit
def choose(
    logits,
    integers,  # A draw's seed, position and top-k.
    floats,  # Its log2(e) / temperature, or 0 if greedy; top-p; and the gap that min-p allows.
    drawn,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
):
    draw = tl.program_id(0)
    row, integer, real = logits + draw * VOCAB, integers + 3 * draw, floats + 3 * draw
    top, token = _argmax(row, VOCAB, TILE)
    scale, top_p, top_k = tl.load(real), tl.load(real + 1), tl.load(integer + 2)
    if (token >= 0) & (scale > 0):
        limit = tl.full([], 0x7F7FFFFF, tl.int32)  # Every finite gap.
        if top_k > 0:
            limit = _kth_gap(row, top, top_k, limit, VOCAB, TILE)
        mass = _mass(row, top, scale, limit, VOCAB, TILE)
        nucleus = top_p * mass
        min_p_limit = tl.load(real + 2).to(tl.int32, bitcast=True)
        if min_p_limit < limit:
            limit = min_p_limit
            mass = _mass(row, top, scale, limit, VOCAB, TILE)

        seed = tl.load(integer).to(tl.uint64, bitcast=True)
        state = _mix(_mix(seed) + tl.load(integer + 1).to(tl.uint64, bitcast=True))
        while limit >= 0:  # It falls in every round.
            state = _mix(state)
            target = mass * (state >> 40).to(tl.float32) * 2.0**-24
            token = _find(row, top, scale, limit, target, VOCAB, TILE)
            # A token is in the nucleus unless the likelier ones fill it. Then draw from those.
            limit = tl.where(top_p < 1, _gap(top, tl.load(row + token)) - 1, -1)
            if limit >= 0:
                mass = _mass(row, top, scale, limit, VOCAB, TILE)
                limit = tl.where(mass < nucleus, -1, limit)
    tl.store(drawn + draw, token)


@triton.jit
def _tile(row, start, VOCAB: tl.constexpr, TILE: tl.constexpr):
    tokens = start + tl.arange(0, TILE)
    return tl.load(row + tokens, tokens < VOCAB, other=float("-inf"))


@triton.jit
def _gap(top, x):
    return tl.abs(top - x).to(tl.int32, bitcast=True)


@triton.jit
def _weights(x, top, scale, limit):
    return tl.where(_gap(top, x) <= limit, tl.exp2((x - top) * scale), 0.0)


@triton.jit
def _argmax(row, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The largest logit and its first token, which is -1 if a logit is NaN or none is finite."""
    best, starts = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB, TILE):
        x = _tile(row, start, VOCAB, TILE)
        x = tl.where(x == x, x, float("inf"))
        best, starts = tl.maximum(best, x), tl.where(x > best, start, starts)
    top = tl.max(best)
    token = tl.min(tl.where(best == top, starts + tl.arange(0, TILE), VOCAB))
    return top, tl.where(tl.abs(top) < float("inf"), token, -1)


@triton.jit
def _kth_gap(row, top, k, high, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """Bisect, moving each end on to the nearest gap that a token has."""
    low = high * 0
    while low < high:
        middle = low + (high - low) // 2
        counts, below = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32)
        above = below + high
        for start in range(0, VOCAB, TILE):
            gaps = _gap(top, _tile(row, start, VOCAB, TILE))
            counts += (gaps <= middle).to(tl.int32)
            below = tl.where(gaps <= middle, tl.maximum(below, gaps), below)
            above = tl.where(gaps > middle, tl.minimum(above, gaps), above)
        is_enough = tl.sum(counts) >= k
        low, high = (
            tl.where(is_enough, low, tl.min(above)),
            tl.where(is_enough, tl.max(below), high),
        )
    return high


@triton.jit
def _mass(row, top, scale, limit, VOCAB: tl.constexpr, TILE: tl.constexpr):
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB, TILE):
        sums += _weights(_tile(row, start, VOCAB, TILE), top, scale, limit)
    return tl.sum(sums)


@triton.jit
def _find(row, top, scale, limit, target, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The last kept token whose predecessors weigh at most *target*."""
    found, rest = limit * 0, target
    for start in range(0, VOCAB, TILE):
        mass = tl.sum(_weights(_tile(row, start, VOCAB, TILE), top, scale, limit))
        is_reached = (mass > 0) & (target >= 0)
        found, rest = tl.where(is_reached, start, found), tl.where(is_reached, target, rest)
        target -= mass
    weights = _weights(_tile(row, found, VOCAB, TILE), top, scale, limit)
    is_passed = (weights > 0) & (tl.cumsum(weights, 0) - weights <= rest)
    return found + tl.max(tl.where(is_passed, tl.arange(0, TILE), 0))


@triton.jit
def _mix(state):
    """One round of SplitMix64."""
    state += 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)
