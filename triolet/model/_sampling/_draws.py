"""The kernels that turn logits into tokens. They never sort the vocabulary."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from triolet.model._native._jit import inline, kernel
from triolet.model._native._vector import (
    LANES,
    LOG2_E,
    exp2,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where_above,
)
from triolet.model._sampling._packing import ABSENT, FAILED, PackedDraws

Floats = NDArray[np.float32]

_LARGEST = 1e38  # Penalties saturate here, so that the difference of two logits is finite.
_RUN = 256  # Weights are summed in runs, which a draw can then skip whole.


def make_scratch(vocab_size: int) -> tuple[Any, Any]:
    """Return the last two arguments of `draw_all`. The counts are all zero between draws."""
    return np.zeros(vocab_size, np.int32), np.zeros(vocab_size // _RUN + 2)


def draw_all(logits: Floats, packed: PackedDraws, tokens: Any, counts: Any, sums: Any) -> None:
    """Draw one of *tokens* from each row of *logits*, which are overwritten."""
    for index, draw in enumerate(packed.draws):
        row, history, masks = logits[index], packed.history, packed.masks
        for token in range(len(counts), len(row)):
            row[token] = -np.inf
        for i in range(draw.bias, draw.bias + draw.num_biases):
            row[packed.bias_tokens[i]] += packed.bias_amounts[i]
        if draw.history != ABSENT:
            _penalize(row, draw, history, counts)
        if draw.mask != ABSENT:
            for token in range(len(counts)):
                if not masks[draw.mask + (token >> 3)] >> (token & 7) & 1:
                    row[token] = -np.inf
        tokens[index] = _choose(row, draw, sums)


@kernel
def _penalize(logits: Floats, draw: Any, history: Any, counts: Any) -> None:
    for position in range(draw.position + 1):  # Bit 0 means seen; the others count the reply's.
        token = history[draw.history + position]
        counts[token] = (counts[token] | 1) + 2 * (position >= draw.num_prompt_tokens)
    for position in range(draw.position + 1):
        token = history[draw.history + position]
        if counts[token]:
            logit, count = np.float64(logits[token]), counts[token] >> 1
            logit = logit / draw.repetition if logit > 0 else logit * draw.repetition
            logit -= count * draw.frequency + (count > 0) * draw.presence
            logits[token] = np.sign(logit) * _LARGEST if abs(logit) > _LARGEST else logit
            counts[token] = 0


@kernel
def _choose(logits: Floats, draw: Any, sums: Any) -> int:
    best = _argmax(logits)
    if best == FAILED or draw.temperature == 0:
        return best
    top, scale = splat(logits[best]), splat(max(1e-37, min(LOG2_E / draw.temperature, _LARGEST)))
    weights = logits  # Probabilities, but for their sum. The largest is 1.
    for i in range(0, len(logits), LANES):
        store(weights, i, exp2((load(logits, i) - top) * scale))

    # Each filter keeps the weights above some floor. Equal weights stay or go together.
    floor = _top_k_floor(weights, draw.top_k) if draw.top_k else np.float32(0)
    mass = _sum_above(weights, floor, sums)
    nucleus = draw.top_p * mass
    min_p_floor = np.float32(draw.min_p * (1 - 2.0**-24))
    if min_p_floor > floor:
        floor, mass = min_p_floor, _sum_above(weights, min_p_floor, sums)
    # A token is in the nucleus unless the likelier ones fill it. One that is not becomes the
    # floor, which halves the mass outside on average, and leaves the odds inside as they were.
    state = _mix(_mix(draw.seed) + np.uint64(draw.position))
    while True:
        state = _mix(state)
        token = _find(weights, floor, sums, mass * (state >> np.uint64(11)) * 2.0**-53)
        if draw.top_p >= 1 or weights[token] == 1:
            return token
        floor = weights[token]
        mass = _sum_above(weights, floor, sums)
        if mass < nucleus:
            return token


@kernel
def _argmax(logits: Floats) -> int:
    top, start = -np.inf, FAILED
    for run in range(0, len(logits), _RUN):
        largest, total = splat(-np.inf), splat(0)
        for i in range(run, min(run + _RUN, len(logits)), 2 * LANES):
            x, y = load(logits, i), load(logits, i + LANES)
            largest = maximum(maximum(x, y), largest)
            total += maximum(splat(0), x) + maximum(splat(0), y)  # Keeps NaN, and drops -inf.
        if np.isnan(lane_sum(total)):
            return FAILED
        if lane_max(largest) > top:
            top, start = lane_max(largest), run
    if not np.isfinite(top):
        return FAILED
    while logits[start] != top:
        start += 1
    return start


@kernel
def _top_k_floor(weights: Floats, k: int) -> np.float32:
    """Bisect for a floor just below the *k* largest weights. Floats sort as their bits do."""
    low, high = 0, int(np.float32(1).view(np.int32))
    while high - low > 1:
        middle = (low + high) // 2
        floor, counts = splat(np.int32(middle).view(np.float32)), splat(0)
        for i in range(0, len(weights), 2 * LANES):
            first = where_above(load(weights, i), floor, splat(1), splat(0))
            counts += first + where_above(load(weights, i + LANES), floor, splat(1), splat(0))
        if lane_sum(counts) < k:
            high = middle
        else:
            low = middle
            if lane_sum(counts) == k:
                break
    return np.int32(low).view(np.float32)


@kernel
def _sum_above(weights: Floats, floor: np.float32, sums: Any) -> float:
    """Sum the weights above the floor, and leave each run's share in *sums*."""
    mass = 0.0
    for run in range(0, len(weights), _RUN):
        total = splat(0)
        for i in range(run, min(run + _RUN, len(weights)), LANES):
            x = load(weights, i)
            total += where_above(x, splat(floor), x, splat(0))
        sums[run // _RUN] = lane_sum(total)
        mass += sums[run // _RUN]
    return mass


@kernel
def _find(weights: Floats, floor: np.float32, sums: Any, target: float) -> int:
    """The token at which the weights above the floor reach *target*, or the last of them."""
    found = 0
    for run in range(0, len(weights), _RUN):
        if sums[run // _RUN] > 0:
            found = run
            if target < sums[run // _RUN]:
                break
            target -= sums[run // _RUN]
    for token in range(found, min(found + _RUN, len(weights))):
        if weights[token] > floor:
            found = token
            target -= weights[token]
            if target < 0:
                break
    return found


@inline
def _mix(state: np.uint64) -> np.uint64:
    """One round of SplitMix64."""
    state += np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)
