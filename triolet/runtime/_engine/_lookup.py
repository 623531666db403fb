"""Speculation by prompt lookup: guess that the text goes on as it did before."""

from __future__ import annotations

from array import array

import attrs

from triolet._protocol import Ids

NGRAM_SIZES = (8, 3)  # Longest first. Shorter matches are wrong more often than right.
LOOKBACK = 16384  # Tokens searched, so that a step's cost doesn't grow with the context.
MAX_PAUSE = 32


@attrs.define
class PromptLookup:
    """Proposes more after each right draft, and pauses for longer after each useless one."""

    _length: int = 2
    _pause: int = 0
    _next_pause: int = 1

    def propose(self, tokens: Ids, most: int, *, needs_long_match: bool) -> Ids:
        if self._pause:
            self._pause -= 1
            return array("i")
        sizes = NGRAM_SIZES[:1] if needs_long_match else NGRAM_SIZES
        start = _after_last_match(tokens[-LOOKBACK:], sizes)
        return array("i") if start is None else tokens[start:][: min(most, self._length)]

    def observe(self, num_drafted: int, num_accepted: int) -> None:
        if num_accepted == num_drafted:
            self._length = max(self._length, 2 * num_drafted)
        else:
            self._length = max(2, num_accepted)
        if num_accepted:
            self._next_pause = 1
        else:
            self._pause = self._next_pause
            self._next_pause = min(2 * self._next_pause, MAX_PAUSE)


def _after_last_match(tokens: Ids, sizes: tuple[int, ...]) -> int | None:
    """The negative index of what followed the latest earlier occurrence of the last tokens."""
    data, width = tokens.tobytes(), tokens.itemsize
    for size in sizes:
        found = data.rfind(data[-size * width :], 0, len(data) - width)
        if found >= 0 and found % width == 0:
            return found // width + size - len(tokens)
    return None
