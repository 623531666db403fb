"""Packs a step's draws into flat arrays for either sampler, and unpacks what they drew."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import Ids, Span, SpanResult, Step, TokenScore

FAILED = -1
"""What a sampler gives in place of a token when the logits are NaN, or all of them are masked."""

ABSENT = -1

DRAW = np.dtype(
    [("seed", np.uint64)]
    + [(name, np.float64) for name in ("temperature", "top_p", "min_p")]
    + [(name, np.float64) for name in ("presence", "frequency", "repetition")]
    + [(name, np.int64) for name in ("top_k", "position", "num_prompt_tokens")]
    # Where the draw's share of each joined array starts. The first two may be ABSENT.
    + [(name, np.int64) for name in ("history", "mask", "bias", "num_biases")]
)
_IGNORED_DRAW = 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, ABSENT, ABSENT, 0, 0  # Greedy, which is cheapest.


class PackedDraws(NamedTuple):
    """Has a `DRAW` record for each row of a step's logits, and the spans' lists joined together."""

    draws: NDArray[Any]
    history: Ids  # The tokens of the spans that have penalties.
    masks: bytearray  # Each is `mask_bytes` long.
    bias_tokens: Ids
    bias_amounts: array[float]


def mask_bytes(vocab_size: int) -> int:
    return vocab_size // 8 + 1


def pack(step: Step, vocab_size: int) -> tuple[PackedDraws, dict[Span, str]]:
    """Also return the spans that can't be drawn for, each with the reason.

    Kernels check no index, so nothing that is packed leads outside its own row of logits.
    """
    draws: list[tuple[float, ...]] = []
    history, masks, bias_tokens, bias_amounts = array("i"), bytearray(), array("i"), array("f")
    errors = {}

    def add_biases(tokens: Ids, amounts: array[float]) -> tuple[int, int]:
        bias_tokens.extend(tokens)
        bias_amounts.extend(amounts)
        return len(bias_tokens) - len(tokens), len(tokens)

    for span, left in zip(step.spans, step.left, strict=True):
        if not span.num_draws:
            continue
        how = span.sampling
        if how.logit_bias and np.frombuffer(how.bias_arrays[0], np.uint32).max() >= vocab_size:
            errors[span] = "logit_bias names a token that is not in the vocabulary"
        if how.min_tokens and not all(0 <= token < vocab_size for token in how.end_tokens):
            errors[span] = "an end token is not in the vocabulary"
        if left or span in errors:
            draws += [_IGNORED_DRAW] * span.num_draws
            continue
        penalties = how.presence_penalty, how.frequency_penalty, how.repetition_penalty
        settings = how.seed, how.temperature, how.top_p, how.min_p, *penalties, how.top_k
        shares = [ABSENT, ABSENT]
        if penalties != (0, 0, 1):
            shares[0] = len(history)
            history += span.tokens
        if span.mask is not None:
            shares[1] = len(masks)
            masks += span.mask.ljust(mask_bytes(vocab_size), b"\0")
        biases = early_biases = add_biases(*how.bias_arrays)
        if early := _early_positions(span):
            early_biases = add_biases(*how.early_bias_arrays)
        for position in range(len(span.tokens) - span.num_draws, len(span.tokens)):
            own_biases = early_biases if position in early else biases
            draws.append((*settings, position, span.num_prompt_tokens, *shares, *own_biases))
    return PackedDraws(np.array(draws, DRAW), history, masks, bias_tokens, bias_amounts), errors


def _early_positions(span: Span) -> range:
    """The positions after which the span draws, and the reply is still too short to end."""
    how = span.sampling
    first = max(len(span.tokens) - span.num_draws, span.num_prompt_tokens - 1)
    positions = range(first, span.num_prompt_tokens - 1 + how.min_tokens)
    if positions and span.mask is not None:
        ends = sum(1 << token for token in how.end_tokens)
        if not int.from_bytes(span.mask, "little") & ~ends:
            return range(0)
    return positions


class ScoredRow(NamedTuple):
    """Names a row of a step's logits whose span has asked for a score."""

    row: int
    span_index: int
    token: int  # The one to score, or ABSENT for whichever is drawn.
    num_top: int


def scored_rows(step: Step) -> list[ScoredRow]:
    rows, first = [], 0
    for index, span in enumerate(step.spans):
        if span.scoring is not None:
            known, num_top = span.scoring.known, span.scoring.num_top
            for number in range(span.num_draws):
                token = known[number] if number < len(known) else ABSENT
                rows.append(ScoredRow(first + number, index, token, num_top))
        first += span.num_draws
    return rows


def unpack(
    step: Step, drawn: Sequence[int], scores: Mapping[int, TokenScore], errors: Mapping[Span, str]
) -> list[SpanResult]:
    """Make each span's result, from the token of every row and the scores of some."""
    results, end = [], 0
    for span, left in zip(step.spans, step.left, strict=True):
        start, end = end, end + span.num_draws
        if left or span in errors:
            results.append(SpanResult(error=errors.get(span)))
            continue
        tokens, error = drawn[start:end], None
        if FAILED in tokens:
            tokens = tokens[: tokens.index(FAILED)]
            error = "no token can be drawn: the logits are NaN, or all are masked"
        rows = range(start, start + len(tokens)) if span.scoring else ()
        results.append(SpanResult(tokens, [scores[row] for row in rows], error))
    return results
