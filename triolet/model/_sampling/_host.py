"""The sampler for logits that are in main memory."""

from __future__ import annotations

from array import array

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import SpanResult, Step, TokenScore
from triolet.model._backends._backend import MAX_STEP_DRAWS
from triolet.model._native._jit import compiled
from triolet.model._sampling._draws import draw_all, make_scratch
from triolet.model._sampling._packing import ABSENT, FAILED, pack, scored_rows, unpack


class HostSampler:
    """Draws all of a step's tokens in one call without the GIL, and scores those that ask."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size, self._scratch = vocab_size, make_scratch(vocab_size)
        logits, (packed, _) = np.empty((0, 0), np.float32), pack(Step((), bytearray()), vocab_size)
        self._draw_all = compiled(draw_all, logits, packed, array("i"), *self._scratch)
        # The most that scoring holds: a copy of a step's logits, and one row's temporaries.
        self.transient_bytes = 4 * vocab_size * (MAX_STEP_DRAWS + 6)

    def draw(self, step: Step, logits: NDArray[np.float32]) -> list[SpanResult]:
        """Drawing overwrites the logits, so the rows that are to be scored are copied first."""
        packed, errors = pack(step, self._vocab_size)
        kept = {
            each: logits[each.row, : self._vocab_size].copy()
            for each in scored_rows(step)
            if not step.left[each.span_index]
        }
        tokens = array("i", [0]) * len(packed.draws)
        if tokens:
            self._draw_all(logits, packed, tokens, *self._scratch)
        scores = {}
        for (row, span_index, known, num_top), values in kept.items():
            if tokens[row] != FAILED and not step.left[span_index]:
                scores[row] = _score(values, tokens[row] if known == ABSENT else known, num_top)
        return unpack(step, tokens.tolist(), scores, errors)

    def read(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        return logits[:, : self._vocab_size].copy()


def _score(logits: NDArray[np.float32], token: int, num_top: int) -> TokenScore:
    """Log-probabilities are those before biases, penalties, masks and temperature."""
    best = int(logits.argmax())
    offset = float(logits[best]) + float(np.log(np.exp(logits - logits[best]).sum()))
    top = [best][:num_top]
    if num_top > 1:
        found = np.argpartition(logits, -min(num_top, len(logits)))[-num_top:]
        top = sorted(found.tolist(), key=lambda each: (-logits[each], each))
    return [(each, float(logits[each]) - offset) for each in (token, *top)]
