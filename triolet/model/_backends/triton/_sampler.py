"""Draws and scores on the device, and brings all of a step's results to the host in one copy."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triolet._errors import GenerationError
from triolet._protocol import Sampling, Span, Step
from triolet.model._backends.triton import _draws
from triolet.model._backends.triton._device import Staging, wait, waiting_on_error

_SETTINGS_BYTES = 4 << 20  # Long histories for penalties can be more, and then go unpinned.
_RESULTS_BYTES = 1 << 20
_TIES = 8  # Extra top tokens to fetch, so that those with equal logits can be ordered by id.
_UNUSED = Span(array("i", [0]), 0, array("i"), 1, 1, Sampling(temperature=0))


class _Draw(NamedTuple):
    span: Span  # `_UNUSED` if its request has left.
    number: int  # Among the span's draws.

    @property
    def position(self) -> int:
        return len(self.span.tokens) - self.span.num_draws + self.number


class DeviceSampler:
    def __init__(self, device: torch.device, vocab_size: int, max_history: int) -> None:
        """*max_history* is the most tokens that a step's penalties may look at."""
        self.transient_bytes = 4 * max_history
        self._device, self._vocab_size = device, vocab_size
        self._settings = Staging(device, _SETTINGS_BYTES)
        self._results = Staging(device, _RESULTS_BYTES)

    def draw(self, step: Step, logits: Tensor) -> list[Sequence[int]]:
        """The device may still be making the logits, so masks are made while it works."""
        draws = [
            _Draw(_UNUSED, 0) if left else _Draw(span, index)
            for span, left in zip(step.spans, step.left, strict=True)
            for index in range(span.num_draws)
        ]
        with waiting_on_error(self._device):
            results = self._results.download(self._launch(draws, logits))
        tokens = results[: len(draws)].tolist()
        for draw, token in zip(draws, tokens, strict=True):
            if token == _draws.FAILED and draw.span is not _UNUSED:
                raise GenerationError(
                    "no token can be drawn: the logits are NaN, or all are masked"
                )
        _record_scores(draws, results[len(draws) :])
        drawn = iter(tokens)
        return [[next(drawn) for _ in range(span.num_draws)] for span in step.spans]

    def read(self, logits: Tensor) -> NDArray[np.float32]:
        wait(self._device)
        return logits.float().cpu().numpy().copy()

    def close(self) -> None:
        self._settings.close()
        self._results.close()

    def _launch(self, draws: Sequence[_Draw], logits: Tensor) -> Tensor:
        """Queue the work for a token a draw, followed by what `_record_scores` reads."""
        drawn = torch.empty(len(draws), dtype=torch.int32, device=self._device)
        if not draws:
            return drawn
        edits = _edits(draws, self._vocab_size)
        integers, floats, scored_rows, known, *adjustments = self._settings.upload(
            [*_choices(draws), *_scored(draws), *edits]
        )
        grid, work = (len(draws),), logits.to(torch.float32, copy=True)
        if adjustments:
            counts = torch.zeros_like(work, dtype=torch.int32)
            _draws.adjust[grid](work, *adjustments, counts, VOCAB=self._vocab_size, TILE=1024)
        _draws.choose[grid](
            work, integers, floats, drawn, VOCAB=self._vocab_size, TILE=8192, num_warps=16
        )
        if not len(known):
            return drawn
        num_top = max(draw.span.scoring.num_top for draw in draws if draw.span.scoring)
        logprobs = logits.index_select(0, scored_rows).float().log_softmax(1)
        chosen = torch.where(known < 0, drawn.index_select(0, scored_rows).clamp(min=0), known)
        top = logprobs.topk(min(num_top + _TIES, self._vocab_size)).indices
        tokens = torch.cat([chosen[:, None].long(), top], dim=1)
        values = logprobs.gather(1, tokens).view(torch.int32)
        return torch.cat([drawn, tokens.int().flatten(), values.flatten()])


def _choices(draws: Sequence[_Draw]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The settings of `_draws.choose`."""
    integers, floats = [], []
    for draw in draws:
        how = draw.span.sampling
        scale = min(math.log2(math.e) / how.temperature, 1e38) if how.temperature else 0
        min_p_gap = abs(how.temperature * math.log(how.min_p)) if how.min_p else math.inf
        integers.append((how.seed, draw.position, how.top_k))
        floats.append((scale, how.top_p, min_p_gap))
    return np.array(integers, np.uint64).view(np.int64), np.array(floats, np.float32)


def _edits(draws: Sequence[_Draw], vocab_size: int) -> list[NDArray[np.generic]]:
    """The settings of `_draws.adjust`, or nothing if no draw needs it."""
    shares, penalties = [], []
    tokens, amounts, masks, history = array("i"), array("f"), array("B"), array("i")
    for draw in draws:
        span, how = draw.span, draw.span.sampling
        penalties.append((how.presence_penalty, how.frequency_penalty, how.repetition_penalty))
        is_penalized = penalties[-1] != (0, 0, 1)
        if draw.number == 0:  # A span's draws have the same share of the joined arrays.
            bias, mask, past = len(tokens), len(masks), len(history)
            tokens += how.bias_arrays[0]
            amounts += how.bias_arrays[1]
            if span.mask is not None:
                masks.frombytes(span.mask().ljust(vocab_size // 8 + 1, b"\0"))
            if is_penalized:
                history.extend(span.tokens)
        now, reply = past + is_penalized * (draw.position + 1), past + span.num_prompt_tokens
        shares.append((bias, len(tokens), mask, len(masks), past, now, reply))
    if not (tokens or masks or history):
        return []
    joined = [np.asarray(each) for each in (tokens, amounts, masks, history)]
    return [np.array(shares, np.int32), np.array(penalties, np.float32), *joined]


def _scored(draws: Sequence[_Draw]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The draws to score, and the token to score at each, or -1 for the one that is drawn."""
    rows, known = [], []
    for row, (span, index) in enumerate(draws):
        if span.scoring:
            rows.append(row)
            known.append(span.scoring.known[index] if index < len(span.scoring.known) else -1)
    return np.array(rows, np.int32), np.array(known, np.int32)


def _record_scores(draws: Sequence[_Draw], results: NDArray[np.int32]) -> None:
    if scorings := [draw.span.scoring for draw in draws if draw.span.scoring]:
        tokens, values = results.reshape(2, len(scorings), -1)
        for scoring, ids, logprobs in zip(scorings, tokens, values.view(np.float32), strict=True):
            chosen, *top = zip(ids.tolist(), logprobs.tolist(), strict=True)
            top.sort(key=lambda pair: (-pair[1], pair[0]))
            scoring.scores.append([chosen, *top[: scoring.num_top]])
