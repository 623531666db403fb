"""Chooses the items of an encoder's next pass. It has no I/O, clocks or awaits.

A *job* is all that one request wants from one encoder. Each batch is built around one job, its
*lead*. The oldest job and the one with the least left to do lead by turns, so that a large job
neither blocks a small one nor starves.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import attrs

from triolet._protocol import Encoder, Floats

SMALL_TOKENS = 128  # A job with no more than this left may run in the pauses of another's pass.
MAX_PADDING = 48  # In one batch. On a CPU, this costs about as much as starting another pass.
MAX_STRETCH = 8  # How much longer than the lead's longest item another job's may be.


def small_tokens(encoder: Encoder[Any]) -> int:
    """Return how many tokens a small pass may have. A tower has none, as its tiles take long."""
    return min(SMALL_TOKENS, encoder.batch_tokens)


class Job:
    """The items that one request wants encoded, and what has come of them."""

    def __init__(self, encoder: Encoder[Any], items: Sequence[Sized]) -> None:
        self.encoder = encoder
        self.items = items
        self.results: dict[int, Floats] = {}  # By the index of their item.
        self.failure: str | None = None
        self.has_left = False  # The model's thread reads this too.
        self._lengths = list(map(len, items))
        self._waiting = sorted(range(len(items)), key=self._lengths.__getitem__)
        self.waiting_tokens = sum(self._lengths)

    @property
    def has_started(self) -> bool:
        return len(self._waiting) < len(self.items)

    @property
    def is_over(self) -> bool:
        """Whether there is nothing more to compute for it."""
        return self.has_left or self.failure is not None or len(self.results) == len(self.items)

    @property
    def longest_waiting(self) -> int:
        return self._lengths[self._waiting[-1]]

    def take(self, least: int, most: int) -> Row | None:
        """Remove the longest waiting item whose length is within these bounds, if there is one."""
        place = bisect.bisect_right(self._waiting, most, key=self._lengths.__getitem__) - 1
        if place < 0 or self._lengths[self._waiting[place]] < least:
            return None
        number = self._waiting.pop(place)
        self.waiting_tokens -= self._lengths[number]
        return Row(self, number)


class Row(NamedTuple):
    """One item of a batch."""

    job: Job
    number: int  # Its index among the job's items.

    @property
    def item(self) -> Sized:
        return self.job.items[self.number]


@attrs.define(eq=False)
class Batcher:
    """Knows the open jobs, and hands out each of their items once."""

    jobs: list[Job] = attrs.field(factory=list)  # The oldest first.
    _is_oldests_turn: bool = False

    def next_batch(self) -> list[Row]:
        """Return the rows of the next pass, or none if no item is waiting."""
        if not (jobs := self._ready()):
            return []
        self._is_oldests_turn = not self._is_oldests_turn
        lead = jobs[0] if self._is_oldests_turn else min(jobs, key=lambda job: job.waiting_tokens)
        room = lead.encoder.batch_tokens
        # A large job fills its own batches, and its items would only hold up a small lead.
        others = [job for job in jobs if job.waiting_tokens <= max(lead.waiting_tokens, room)]
        return _fill(lead, others, room)

    def next_small_batch(self) -> list[Row]:
        """Return rows of small jobs only, with at most `SMALL_TOKENS` in all."""
        jobs = [job for job in self._ready() if job.waiting_tokens <= small_tokens(job.encoder)]
        return _fill(jobs[0], jobs, small_tokens(jobs[0].encoder)) if jobs else []

    def _ready(self) -> list[Job]:
        return [job for job in self.jobs if job.waiting_tokens and not job.is_over]


def _fill(lead: Job, others: Sequence[Job], room: int) -> list[Row]:
    """Take the lead's longest item, and then as many of about its length as fit in *room*."""
    others = [job for job in others if job.encoder is lead.encoder]
    longest = min(lead.longest_waiting + MAX_STRETCH, room // 2)
    near = (job.longest_waiting for job in others if job.longest_waiting <= longest)
    length, padding = max([lead.longest_waiting, *near]), 0
    num_rows = max(1, room // length)
    rows: list[Row] = []
    for job in lead, *others:
        while len(rows) < num_rows and (row := job.take(length + padding - MAX_PADDING, length)):
            rows.append(row)
            padding += length - len(row.item)
    return rows
