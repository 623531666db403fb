"""Log-probabilities: kept in eight bytes each, and made into objects only when they are read."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import overload

import attrs

from triolet._protocol import TokenScore

LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


@attrs.frozen
class Logprob:
    token_id: int
    token_bytes: bytes  # A token may be part of a character.
    logprob: float | None  # None for a prompt's first token, which follows nothing.
    top: tuple[Logprob, ...] = ()  # The likeliest tokens in its place, in order.


@attrs.define(eq=False)
class ScoreTable:
    """Those of a sequence's tokens from position `start` up to `end`."""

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


@attrs.frozen(eq=False, repr=False)
class Logprobs(Sequence[Logprob]):
    """A view of some positions."""

    _scores: ScoreTable
    _positions: range
    _first_token: int
    _spell: Callable[[int], bytes]

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Logprob: ...
    @overload
    def __getitem__(self, index: slice) -> Logprobs: ...
    def __getitem__(self, index: int | slice) -> Logprob | Logprobs:
        if isinstance(index, slice):
            return attrs.evolve(self, positions=self._positions[index])
        if (position := self._positions[index]) == 0:
            return Logprob(self._first_token, self._spell(self._first_token), None)
        (token, logprob), *top = self._scores.at(position)
        others = tuple(Logprob(each, self._spell(each), value) for each, value in top)
        return Logprob(token, self._spell(token), logprob, others)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
