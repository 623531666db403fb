"""Log-probabilities, from the logits before biases, penalties, masks and temperature."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import Score, Scoring, Step
from triolet.model._backends._backend import MAX_STEP_DRAWS
from triolet.model._sampling._sampler import Sampler


class HostSampler:
    """Draws and scores from logits in main memory."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size, self._sampler = vocab_size, Sampler(vocab_size)
        # The most that a `Scorer` holds: a copy of a step's logits, and one row's temporaries.
        self.transient_bytes = 4 * vocab_size * (MAX_STEP_DRAWS + 6)

    def draw(self, step: Step, logits: NDArray[np.float32]) -> list[Sequence[int]]:
        scorer = Scorer(step, logits[:, : self._vocab_size])
        draws = self._sampler.draw(step, logits)
        scorer.finish(draws)
        return draws

    def read(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        return logits[:, : self._vocab_size].copy()


class Scorer:
    """Works in two halves around the sampler, which overwrites the logits."""

    def __init__(self, step: Step, logits: NDArray[np.float32]) -> None:
        self._waiting: list[tuple[int, Scoring, NDArray[np.float32]]] = []
        end = 0
        for index, span in enumerate(step.spans):
            start, end = end, end + span.num_draws
            if scoring := span.scoring:
                for row, token in enumerate(scoring.known, start):
                    if not step.left[index]:
                        scoring.scores.append(_score(logits[row], token, scoring.num_top))
                rest = logits[start + len(scoring.known) : end].copy()
                self._waiting.append((index, scoring, rest))
        self._left = step.left

    def finish(self, draws: Sequence[Sequence[int]]) -> None:
        for index, scoring, rows in self._waiting:
            for row, token in zip(rows, draws[index][len(scoring.known) :], strict=True):
                if not self._left[index]:
                    scoring.scores.append(_score(row, token, scoring.num_top))


def _score(logits: NDArray[np.float32], token: int, num_top: int) -> Score:
    best = int(logits.argmax())
    offset = float(logits[best]) + float(np.log(np.exp(logits - logits[best]).sum()))
    top = [best][:num_top]
    if num_top > 1:
        found = np.argpartition(logits, -min(num_top, len(logits)))[-num_top:]
        top = sorted(found.tolist(), key=lambda each: (-logits[each], each))
    return [(each, float(logits[each]) - offset) for each in (token, *top)]
