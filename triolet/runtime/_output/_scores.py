"""Log-probabilities as callers see them. They become objects only when they are read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import overload

import attrs

from triolet.runtime._engine._score_table import ScoreTable


@attrs.frozen
class Logprob:
    """A token with the log-probability that the model gave it."""

    token_id: int
    token_bytes: bytes  # A token may be part of a character.
    logprob: float | None  # None for a prompt's first token, which follows nothing.
    top: tuple[Logprob, ...] = ()  # The likeliest tokens in its place, in order.


@attrs.frozen(eq=False, repr=False)
class Logprobs(Sequence[Logprob]):
    """Shows some positions of a `ScoreTable` as a sequence of `Logprob`."""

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
