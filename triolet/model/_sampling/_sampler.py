"""Turns logits into tokens, in one call without the GIL and with no sort of the vocabulary."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triolet._errors import GenerationError
from triolet._protocol import Step
from triolet.model._native._jit import compiled, inline, kernel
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

Floats = NDArray[np.float32]

_DRAW = np.dtype(
    [("seed", np.uint64)]
    + [(name, np.float64) for name in ("temperature", "top_p", "min_p")]
    + [(name, np.float64) for name in ("presence", "frequency", "repetition")]
    + [(name, np.int64) for name in ("top_k", "row", "position", "num_prompt_tokens")]
    # Where the draw's share of each joined array starts. A draw without one has -1.
    + [(name, np.int64) for name in ("history", "mask", "bias", "num_biases")]
)
_LARGEST = 1e38  # Penalties saturate here, so that the difference of two logits is finite.
_RUN = 256  # Weights are summed in runs, which a draw can then skip whole.
_FAILED = -1


class Sampler:
    def __init__(self, vocab_size: int) -> None:
        self._counts = np.zeros(vocab_size, np.int32)  # All zero between draws.
        self._sums = np.zeros(vocab_size // _RUN + 2)
        examples = np.empty((0, 0), np.float32), _pack(Step((), bytearray()), vocab_size)
        self._draw_all = compiled(_draw_all, *examples, self._counts, self._sums)

    def draw(self, step: Step, logits: Floats) -> list[Sequence[int]]:
        """Return each span's draws, from a back end's logits, which are overwritten.

        Raises:
            GenerationError: If a draw's logits hold NaN, or its mask allows no token.
        """
        packed = _pack(step, len(self._counts))
        if len(logits):
            self._draw_all(logits, packed, self._counts, self._sums)
        drawn, draws, row = packed[-1].tolist(), list[Sequence[int]](), 0
        if _FAILED in drawn:
            raise GenerationError("no token can be drawn: the logits are NaN, or all are masked")
        for span in step.spans:
            draws.append(drawn[row : row + span.num_draws])
            row += span.num_draws
        return draws


def _pack(step: Step, vocab_size: int) -> tuple[Any, ...]:
    """Join the spans' settings and lists into a few buffers. The last one is for the result."""
    draws, history, masks, row = [], array("i"), bytearray(), 0
    biased, biases = array("i"), array("f")
    for span, left in zip(step.spans, step.left, strict=True):
        if span.num_draws and not left:
            how = span.sampling
            penalties = how.presence_penalty, how.frequency_penalty, how.repetition_penalty
            settings = how.seed, how.temperature, how.top_p, how.min_p, *penalties, how.top_k
            shares = [-1, -1, len(biases), len(how.logit_bias)]
            if penalties != (0, 0, 1):
                shares[0] = len(history)
                history += span.tokens
            if span.mask is not None:
                shares[1] = len(masks)
                masks += span.mask().ljust(vocab_size // 8 + 1, b"\0")
            biased += how.bias_arrays[0]
            biases += how.bias_arrays[1]
            for i in range(span.num_draws):
                position = len(span.tokens) - span.num_draws + i
                draws.append((*settings, row + i, position, span.num_prompt_tokens, *shares))
        row += span.num_draws
    return np.array(draws, _DRAW), history, masks, biased, biases, array("i", [0]) * row


def _draw_all(logits: Floats, packed: tuple[Any, ...], counts: Any, sums: Any) -> None:
    draws, history, masks, biased, biases, tokens = packed
    for draw in draws:
        row = logits[draw.row]
        for token in range(len(counts), len(row)):
            row[token] = -np.inf
        for i in range(draw.bias, draw.bias + draw.num_biases):
            row[biased[i]] += biases[i]
        if draw.history >= 0:
            _penalize(row, draw, history, counts)
        if draw.mask >= 0:
            for token in range(len(counts)):
                if not masks[draw.mask + (token >> 3)] >> (token & 7) & 1:
                    row[token] = -np.inf
        tokens[draw.row] = _choose(row, draw, sums)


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
    if best == _FAILED or draw.temperature == 0:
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
    top, start = -np.inf, _FAILED
    for run in range(0, len(logits), _RUN):
        largest, total = splat(-np.inf), splat(0)
        for i in range(run, min(run + _RUN, len(logits)), 2 * LANES):
            x, y = load(logits, i), load(logits, i + LANES)
            largest = maximum(maximum(x, y), largest)
            total += maximum(splat(0), x) + maximum(splat(0), y)  # Keeps NaN, and drops -inf.
        if np.isnan(lane_sum(total)):
            return _FAILED
        if lane_max(largest) > top:
            top, start = lane_max(largest), run
    if not np.isfinite(top):
        return _FAILED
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
