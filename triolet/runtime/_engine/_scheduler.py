"""Decides what each step computes. Trio thread only; no tensors, clocks or awaits.

`plan` works in three passes, each from the oldest sequence to the youngest:

1. Sequences that have a seat get the blocks for their next token. If there are none, others are
   preempted: first those without a seat, then the youngest. A preempted sequence loses its lease
   and later computes again whatever the cache no longer has.
2. Free seats go to waiting sequences, for as long as all their tokens fit. A request with
   several replies has a second seat only while no other request waits for its first.
3. Every decoding sequence gets one token. Prompts share what time is left, and if the step is
   still small, drafts fill it.
"""

from __future__ import annotations

import collections.abc
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import attrs

from triolet._protocol import MAX_DRAFT_ROWS, Grammar, Model, Span, SpanResult, Step
from triolet.runtime._cache._trie import PrefixCache
from triolet.runtime._engine._pacer import Pacer
from triolet.runtime._engine._sequence import Sequence
from triolet.runtime._engine._spans import decoding_spans, first_draw, make_span
from triolet.runtime._engine._states import Event, State
from triolet.runtime._observe._statistics import TokenStatistics


@attrs.frozen(eq=False)
class Plan:
    """A step, with what the scheduler must remember about it until it is committed."""

    sequences: tuple[Sequence, ...]  # One for each of the step's spans.
    step: Step
    grammars: Mapping[int, Grammar]  # By index, for the spans that still need their masks.
    is_full: bool  # Whether a prompt had to be cut, so that the step's time says what fits.


class Scheduler:
    """Shares the seats, the blocks and the time of each step among the sequences.

    Invariants (property tests check them after every operation):
        1. At most ``max_running`` sequences are seated.
        2. No two spans of a step write to one block, and none writes to a shared block.
        3. Until `commit`, a step has changed no sequence's tokens and published nothing.
    """

    def __init__(
        self, model: Model, cache: PrefixCache, *, max_running: int, speculate: bool
    ) -> None:
        self.cache = cache
        self._max_running = max_running
        self._max_tokens = model.max_step_tokens
        self._max_draws = model.max_step_draws
        self._max_speculative_rows = (
            min(MAX_DRAFT_ROWS, self._max_tokens, self._max_draws) if speculate else 0
        )
        self._has_draft_model = model.has_draft_model
        self._pacer = Pacer(model.attention_break_even)
        self._sequences: dict[Sequence, None] = {}  # Oldest first.
        self._suspects: set[Sequence] = set()  # Those of a failed step, not yet tried alone.
        self._num_steps = 0
        self._counts = dict.fromkeys(attrs.fields_dict(TokenStatistics), 0)

    @contextmanager
    def queue(self, sequence: Sequence) -> Iterator[None]:
        """Consider *sequence* in every plan. On leaving, it must be in no uncommitted one."""
        self._sequences[sequence] = None
        try:
            yield
        finally:
            del self._sequences[sequence]
            self._suspects.discard(sequence)

    def plan(self, now: float) -> Plan | None:
        self.cache.expire(now)
        self._grow_seated()
        running = [each for each in self._fill_seats(now) if each.state is State.RUNNING]
        if not running:
            return None
        if suspect := next((each for each in running if each in self._suspects), None):
            self._suspects.remove(suspect)
            running = [suspect]
        self._num_steps += 1
        return self._share_step(running)

    def commit(
        self, plan: Plan, results: collections.abc.Sequence[SpanResult], seconds: float
    ) -> None:
        for sequence, span, result in zip(plan.sequences, plan.step.spans, results, strict=True):
            if (
                sequence.state is not State.LEFT
            ):  # Or the model may have skipped some of its layers.
                self._advance(sequence, span, result)
        if plan.is_full and not any(plan.step.left):
            self._pacer.observe(sum(map(self._work, plan.step.spans)), seconds)

    def fail(self, plan: Plan, cause: str) -> None:
        """Take note of a step that raised. If it had several spans, each is next tried alone."""
        if len(plan.sequences) > 1:
            self._suspects.update(plan.sequences)
        else:
            self.commit(attrs.evolve(plan, is_full=False), [SpanResult(error=cause)], 0)

    def token_statistics(self) -> TokenStatistics:
        return TokenStatistics(**self._counts)

    def _grow_seated(self) -> None:
        for sequence in self._sequences:
            while sequence.is_seated and not sequence.lease.grow(len(sequence.tokens)):
                youngest = next(other for other in reversed(self._sequences) if other.is_seated)
                self._preempt(self._unseated_holder(besides=sequence) or youngest)

    def _fill_seats(self, now: float) -> list[Sequence]:
        seated = [sequence for sequence in self._sequences if sequence.is_seated]
        waiting = [sequence for sequence in self._sequences if sequence.seeks_seat]
        if not waiting:
            return seated
        seats = Counter(sequence.owner for sequence in seated)
        for is_extra in (False, True):
            for sequence in waiting:
                if sequence.is_seated or (seats[sequence.owner] and not is_extra):
                    continue
                if len(seated) == self._max_running:
                    [(owner, count)] = seats.most_common(1)
                    if is_extra or count == 1:
                        return seated
                    seated.remove(extra := next(s for s in reversed(seated) if s.owner == owner))
                    extra.lifecycle.process(Event.LOSE_SEAT)
                    seats[owner] -= 1
                if not self._seat(sequence, now):
                    return seated  # Letting smaller ones pass could starve it.
                seated.append(sequence)
                seats[sequence.owner] += 1
        return seated

    def _seat(self, sequence: Sequence, now: float) -> bool:
        num_shared = sequence.adopt_prefix()
        while not sequence.lease.grow(len(sequence.tokens)):
            victim = self._unseated_holder(besides=sequence)
            self._preempt(victim or sequence)
            if victim is None:
                return False
        sequence.lifecycle.process(Event.GET_SEAT)
        self._skip_to(sequence, num_shared)
        if sequence.first_seated_at is None:
            sequence.first_seated_at = now
            self._counts["prompt"] += sequence.num_prompt_tokens
        return True

    def _unseated_holder(self, *, besides: Sequence) -> Sequence | None:
        holders = [
            other
            for other in reversed(self._sequences)
            if other.lease.blocks and not other.is_seated and other is not besides
        ]
        return min(holders, key=lambda other: other.seeks_seat, default=None)

    def _preempt(self, sequence: Sequence) -> None:
        sequence.lease.empty()
        sequence.num_computed = 0
        if sequence.is_seated:
            sequence.lifecycle.process(Event.LOSE_SEAT)

    def _skip_to(self, sequence: Sequence, num_shared: int) -> None:
        num_new = max(0, min(num_shared, sequence.num_prompt_tokens) - sequence.num_reached)
        sequence.num_cached += num_new
        self._counts["cached"] += num_new
        sequence.num_computed = max(sequence.num_computed, num_shared)
        sequence.num_reached = max(sequence.num_reached, num_shared)

    def _share_step(self, seated: list[Sequence]) -> Plan:
        decoding = [sequence for sequence in seated if sequence.num_missing == 1]
        prefilling = [sequence for sequence in seated if sequence.num_missing > 1]
        most_rows = min(self._max_draws, self._max_tokens)
        room = most_rows - min(len(prefilling), most_rows // 4)
        if len(decoding) > room:  # They take turns.
            decoding = sorted(decoding, key=lambda sequence: sequence.last_step)[:room]

        spare_rows = 0 if prefilling else self._max_speculative_rows - len(decoding)
        spans = decoding_spans(decoding, spare_rows, has_draft_model=self._has_draft_model)

        work = self._pacer.prefill_allowance(sum(map(self._work, spans.values())))
        num_tokens = self._max_tokens - len(decoding)
        if self._num_steps % 2:  # By turns, so that a long prompt neither blocks nor starves.
            prefilling.sort(key=lambda sequence: sequence.num_missing)
        num_draws = self._max_draws - len(decoding)
        is_full = False
        for sequence in prefilling:
            if not num_draws:
                break
            # Another sequence with the same prefix may have got ahead.
            self._skip_to(sequence, sequence.adopt_prefix())
            fitting = max(1, self._pacer.tokens_within(sequence.num_computed, work))
            size = min(sequence.num_missing, fitting, num_tokens)
            is_full = size < sequence.num_missing
            end = min(sequence.num_computed + size, first_draw(sequence) + num_draws)
            if size:
                spans[sequence] = span = make_span(sequence, sequence.tokens[:end])
                work -= self._work(span)
                num_tokens -= size
                num_draws -= span.num_draws
            if is_full:
                break

        for sequence in spans:
            sequence.last_step = self._num_steps
        grammars = {
            index: sequence.grammar
            for index, (sequence, span) in enumerate(spans.items())
            if sequence.grammar is not None and span.num_draws
        }
        step = Step(tuple(spans.values()), bytearray(len(spans)))
        return Plan(tuple(spans), step, grammars, is_full)

    def _work(self, span: Span) -> float:
        return self._pacer.work(span.start, len(span.tokens) - span.start)

    def _advance(self, sequence: Sequence, span: Span, result: SpanResult) -> None:
        num_before = len(sequence.tokens)
        draft = result.draft or span.tokens[num_before:]
        num_known = len(span.scoring.known) if span.scoring else 0
        for index, token in enumerate(result.tokens[num_known:]):
            if ending := sequence.append(token):
                sequence.lifecycle.process(ending)
            # A later draw counts only if it followed what really is the text.
            if ending or index == len(draft) or token != draft[index]:
                break
        else:
            if result.error is not None:  # The draw that failed is one that the reply needs.
                sequence.failure = result.error
                sequence.lifecycle.process(Event.FAIL)
                return
        if sequence.scores is not None:
            sequence.scores.extend(result.scores[: len(sequence.tokens) - sequence.scores.end])
        num_new = len(sequence.tokens) - num_before
        self._counts["generated"] += num_new
        sequence.drafter.observe(span, len(draft), num_new - 1)
        if draft:
            self._counts["drafted"] += len(draft)
            self._counts["accepted"] += num_new - 1
        sequence.num_computed = min(len(sequence.tokens) - 1, len(span.tokens) + len(result.draft))
        sequence.num_reached = max(sequence.num_reached, sequence.num_computed)
        sequence.lease.publish(sequence.tokens, sequence.num_computed)
