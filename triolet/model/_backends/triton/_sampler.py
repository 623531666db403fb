"""Draws and scores on the device, and brings all of a step's results to the host in one copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triolet._protocol import SpanResult, Step, TokenScore
from triolet.model._backends.triton import _draws
from triolet.model._backends.triton._device import Staging, wait, waiting_on_error
from triolet.model._sampling._packing import (
    ABSENT,
    PackedDraws,
    ScoredRow,
    mask_bytes,
    pack,
    scored_rows,
    unpack,
)

_SETTINGS_BYTES = 4 << 20  # Long histories for penalties can be more, and then go unpinned.
_RESULTS_BYTES = 1 << 20
_TIES = 8  # Extra top tokens to fetch, so that those with equal logits can be ordered by id.


class DeviceSampler:
    """Has the same random numbers as the host's sampler, and so draws the same tokens."""

    def __init__(self, device: torch.device, vocab_size: int, max_history: int) -> None:
        """*max_history* is the most tokens that a step's penalties may look at."""
        self.transient_bytes = 4 * max_history
        self._device, self._vocab_size = device, vocab_size
        self._settings = Staging(device, _SETTINGS_BYTES)
        self._results = Staging(device, _RESULTS_BYTES)

    def draw(self, step: Step, logits: Tensor) -> list[SpanResult]:
        """The device may still be making the logits, so the draws are packed while it works."""
        (packed, errors), scored = pack(step, self._vocab_size), scored_rows(step)
        with waiting_on_error(self._device):
            results = self._results.download(self._launch(packed, scored, logits))
        tokens, rest = np.split(results, [len(packed.draws)])
        return unpack(step, tokens.tolist(), _read_scores(scored, rest), errors)

    def read(self, logits: Tensor) -> NDArray[np.float32]:
        wait(self._device)
        return logits.float().cpu().numpy().copy()

    def close(self) -> None:
        self._settings.close()
        self._results.close()

    def _launch(self, packed: PackedDraws, scored: Sequence[ScoredRow], logits: Tensor) -> Tensor:
        """Queue the work for a token a draw, followed by what `_read_scores` reads."""
        drawn = torch.empty(len(packed.draws), dtype=torch.int32, device=self._device)
        if not len(drawn):
            return drawn
        integers, floats, rows, known, *adjustments = self._settings.upload(
            [
                *_choices(packed.draws),
                np.array([each.row for each in scored], np.int32),
                np.array([each.token for each in scored], np.int32),
                *_edits(packed, self._vocab_size),
            ]
        )
        grid, work = (len(drawn),), logits.to(torch.float32, copy=True)
        if adjustments:
            counts = torch.zeros_like(work, dtype=torch.int32)
            _draws.adjust[grid](work, *adjustments, counts, VOCAB=self._vocab_size, TILE=1024)
        _draws.choose[grid](
            work, integers, floats, drawn, VOCAB=self._vocab_size, TILE=8192, num_warps=16
        )
        if not scored:
            return drawn
        num_top = max(each.num_top for each in scored)
        logprobs = logits.index_select(0, rows).float().log_softmax(1)
        chosen = torch.where(known == ABSENT, drawn.index_select(0, rows).clamp(min=0), known)
        top = logprobs.topk(min(num_top + _TIES, self._vocab_size)).indices
        tokens = torch.cat([chosen[:, None].long(), top], dim=1)
        values = logprobs.gather(1, tokens).view(torch.int32)
        return torch.cat([drawn, tokens.int().flatten(), values.flatten()])


def _choices(draws: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return the columns that `_draws.choose` reads."""
    temperature, min_p = draws["temperature"], draws["min_p"]
    with np.errstate(all="ignore"):
        scale = np.where(temperature > 0, np.minimum(math.log2(math.e) / temperature, 1e38), 0)
        min_p_gap = np.where(min_p > 0, abs(temperature * np.log(min_p)), np.inf)
    integers = draws["seed"].astype(np.int64), draws["position"], draws["top_k"]
    return np.stack(integers, 1), np.stack([scale, draws["top_p"], min_p_gap], 1, dtype=np.float32)


def _edits(packed: PackedDraws, vocab_size: int) -> list[NDArray[Any]]:
    """Return the arrays that `_draws.adjust` reads, or none if no draw needs it."""
    if not (packed.bias_tokens or packed.masks or packed.history):
        return []
    draws = packed.draws
    bias, mask, history = draws["bias"], draws["mask"], draws["history"]
    shares = [  # What is absent gets an empty range.
        *(bias, bias + draws["num_biases"]),
        *(mask, mask + (mask != ABSENT) * mask_bytes(vocab_size)),
        *(history, history + (history != ABSENT) * (draws["position"] + 1)),
        history + draws["num_prompt_tokens"],
    ]
    penalties = [draws["presence"], draws["frequency"], draws["repetition"]]
    joined = packed.bias_tokens, packed.bias_amounts, packed.masks, packed.history
    return [
        np.stack(shares, 1, dtype=np.int32),
        np.stack(penalties, 1, dtype=np.float32),
        *map(np.asarray, joined),
    ]


def _read_scores(scored: Sequence[ScoredRow], results: NDArray[np.int32]) -> dict[int, TokenScore]:
    scores: dict[int, TokenScore] = {}
    if scored:
        tokens, values = results.reshape(2, len(scored), -1)
        for each, ids, logprobs in zip(scored, tokens, values.view(np.float32), strict=True):
            chosen, *top = zip(ids.tolist(), logprobs.tolist(), strict=True)
            top.sort(key=lambda pair: (-pair[1], pair[0]))
            scores[each.row] = [chosen, *top[: each.num_top]]
    return scores
