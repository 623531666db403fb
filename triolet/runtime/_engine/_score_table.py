"""A reply's log-probabilities, kept in eight bytes each."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import attrs

from triolet._protocol import TokenScore

LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


@attrs.define(eq=False)
class ScoreTable:
    """Holds the scores of a sequence's tokens from position `start` up to `end`."""

    num_top: int
    start: int
    end: int = attrs.field(default=attrs.Factory(lambda self: self.start, takes_self=True))
    _tokens: array[int] = attrs.field(factory=lambda: array("i"))
    _logprobs: array[float] = attrs.field(factory=lambda: array("f"))

    def extend(self, scores: Iterable[TokenScore]) -> None:
        for score in scores:
            self._tokens.extend(token for token, _ in score)
            self._logprobs.extend(max(LOWEST, logprob) for _, logprob in score)
            self.end += 1

    def at(self, position: int) -> TokenScore:
        width = 1 + self.num_top
        row = slice((position - self.start) * width, (position - self.start + 1) * width)
        return list(zip(self._tokens[row], self._logprobs[row], strict=True))
