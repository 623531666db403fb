"""Sizes prefill chunks by time, from how long recent steps took."""

from __future__ import annotations

import math

import attrs

SHARED_STEP_SECONDS = 0.042  # While someone is decoding, a step is the gap between their tokens.
LONE_STEP_SECONDS = 0.25  # Otherwise it is only how long a newcomer waits to join.
MIN_SHARED_WORK = 16  # Even where decoding alone takes longer than that, prompts must advance.
MIN_LONE_WORK = 128


@attrs.define
class Pacer:
    """Counts work in tokens at position 0. A later token is more work, for its attention."""

    _break_even: int
    _work_per_second: float = 500.0

    def work(self, start: int, num_tokens: int) -> float:
        return num_tokens * (1 + (start + num_tokens / 2) / self._break_even)

    def tokens_within(self, start: int, work: float) -> int:
        """The inverse of `work`."""
        base = self._break_even + start
        return round(math.sqrt(base * base + 2 * self._break_even * max(work, 0)) - base)

    def prefill_allowance(self, decode_work: float) -> float:
        if not decode_work:
            return max(self._work_per_second * LONE_STEP_SECONDS, MIN_LONE_WORK)
        spare = self._work_per_second * SHARED_STEP_SECONDS - decode_work
        return max(spare, decode_work, MIN_SHARED_WORK)

    def observe(self, work: float, seconds: float) -> None:
        """Learn from a step that was as large as it was allowed to be."""
        if seconds > 0:
            self._work_per_second += (work / seconds - self._work_per_second) / 3
