"""Decides what each step computes. Trio thread only; no tensors, clocks or awaits.

`plan` works in three passes, each from the oldest sequence to the youngest:

1. Sequences that have a seat get the blocks for their next token. If there are none, others are
   preempted: first those without a seat, then the youngest. A preempted sequence loses its lease
   and later computes again whatever the cache no longer has.
2. Free seats go to waiting sequences, for as long as all their tokens fit. A request with
   several replies has a second seat only while no other request waits for its first.
3. Every decoding sequence gets one token. Prompts share what time is left, and if the step is
   still small, drafts fill it.

A sequence that has reached a tile of an image keeps its seat, but is left out of steps until its
generation task has had that tile encoded.

A hybrid's state can't be rewound. So a sequence whose state is spoiled, or has run ahead of its
tokens, is preempted too, and goes on from its deepest snapshot.
"""

from __future__ import annotations

import collections.abc
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager

import attrs

from triolet._protocol import MAX_DRAFT_ROWS, Grammar, Model, Span, SpanResult, Step, count_accepted
from triolet.runtime._cache._state_lease import StateLease
from triolet.runtime._cache._trie import PrefixCache
from triolet.runtime._engine._forks import align_chunk, find_leader, mark_forks, tokens_to_fork
from triolet.runtime._engine._pacer import Pacer
from triolet.runtime._engine._sequence import Sequence
from triolet.runtime._engine._spans import decoding_spans, make_span, state_position
from triolet.runtime._engine._states import FINAL, Event, State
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
        self,
        model: Model,
        cache: PrefixCache,
        *,
        max_running: int,
        speculate: bool,
        end_tokens: frozenset[int],
    ) -> None:
        self.cache = cache
        self.awaiting_tiles: list[Sequence] = []  # Those that the last plan left out for that.
        self._end_tokens = end_tokens
        self._max_running = max_running
        self._max_tokens = model.max_step_tokens
        self._max_draws = model.max_step_draws
        self._max_speculative_rows = (
            min(MAX_DRAFT_ROWS, self._max_tokens, self._max_draws) if speculate else 0
        )
        self._has_draft_model = model.has_draft_model
        self._pacer = Pacer(model.attention_break_even)
        self._sequences: dict[Sequence, None] = {}  # Oldest first.
        # Those of a failed step, which run alone until they are past the start of their spans.
        self._suspects: dict[Sequence, int] = {}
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
            self._suspects.pop(sequence, None)

    def plan(self, now: float) -> Plan | None:
        self.cache.expire(now)
        self._grow_seated()
        running = [each for each in self._fill_seats(now) if each.state is State.RUNNING]
        self.awaiting_tiles = [each for each in running if each.supply and self._lacks_tile(each)]
        if not (running := [each for each in running if each not in self.awaiting_tiles]):
            return None
        if suspect := next((each for each in running if each in self._suspects), None):
            running = [suspect]
        self._num_steps += 1
        return self._share_step(running)

    def commit(
        self, plan: Plan, results: collections.abc.Sequence[SpanResult], seconds: float
    ) -> None:
        for sequence, span, result in zip(plan.sequences, plan.step.spans, results, strict=True):
            # If it has left, the model may have skipped some of its layers.
            if sequence.state is not State.LEFT:
                self._advance(sequence, span, result)
            if sequence in self._suspects and sequence.num_computed > self._suspects[sequence]:
                del self._suspects[sequence]
            if span.state is not None:
                self._settle_state(sequence, state_position(span, result))
        if plan.is_full and not any(plan.step.left):
            self._pacer.observe(sum(map(self._work, plan.step.spans)), seconds)

    def fail(self, plan: Plan, cause: str) -> None:
        """Take note of a step that raised. If it had several spans, each is next tried alone."""
        if len(plan.sequences) == 1:
            self.commit(attrs.evolve(plan, is_full=False), [SpanResult(error=cause)], 0)
            return
        for sequence, span in zip(plan.sequences, plan.step.spans, strict=True):
            self._suspects[sequence] = span.start
            if span.state is not None:
                self._preempt(sequence)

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
                if not self._seat(sequence, seated, now):
                    return seated  # Letting smaller ones pass could starve it.
                seated.append(sequence)
                seats[sequence.owner] += 1
        return seated

    def _seat(self, sequence: Sequence, seated: list[Sequence], now: float) -> bool:
        num_shared = sequence.adopt_prefix()
        while not self._grow_newcomer(sequence, is_alone=not seated):
            victim = self._unseated_holder(besides=sequence)
            self._preempt(victim or sequence)
            if victim is None:
                return False
        sequence.lifecycle.process(Event.GET_SEAT)
        self._skip_to(sequence, num_shared)
        mark_forks(sequence, seated, self._end_tokens)
        if sequence.first_seated_at is None:
            sequence.first_seated_at = now
            self._counts["prompt"] += sequence.num_prompt_tokens
        return True

    def _grow_newcomer(self, sequence: Sequence, *, is_alone: bool) -> bool:
        """Make room for all its tokens, and return whether that worked.

        On a hybrid it also waits for room for one snapshot, or a long queue would keep the pool so
        full of states that every request computed the same system prompt. It does without one if
        there is nobody to wait for, or if that room would be taken from another reply.
        """
        lease, num_tokens = sequence.lease, len(sequence.tokens)
        if isinstance(lease, StateLease) and self._unseated_holder(besides=sequence) is None:
            if is_alone and not lease.grow(num_tokens):
                lease.use_up_snapshot()
            elif not is_alone and lease.would_crowd_out_snapshots(num_tokens):
                return False
        return lease.grow(num_tokens)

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

    def _lacks_tile(self, sequence: Sequence) -> bool:
        """Take what the cache now has of its images, and say whether it needs the tower next."""
        assert sequence.supply is not None
        if sequence.num_computed < sequence.supply.end:
            self._skip_to(sequence, sequence.adopt_prefix())
            sequence.supply.catch_up(sequence.lease, sequence.num_computed)
        return sequence.awaits_tile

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
        by_turns = prefilling  # So that a long prompt neither blocks nor starves.
        if self._num_steps % 2:
            by_turns = sorted(prefilling, key=lambda sequence: sequence.num_missing)
        num_draws = self._max_draws - len(decoding)
        is_full = False
        for turn in by_turns:
            if not num_draws:
                break
            if (sequence := self._use_turn(turn, prefilling, spans)) is None:
                continue
            fitting = max(1, self._pacer.tokens_within(sequence.num_computed, work))
            size = min(num_wanted := tokens_to_fork(sequence), fitting, num_tokens)
            if is_full := size < num_wanted:
                size = align_chunk(sequence, size)
            end = min(sequence.num_computed + size, sequence.first_draw + num_draws)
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

    def _use_turn(
        self, sequence: Sequence, prefilling: list[Sequence], planned: Container[Sequence]
    ) -> Sequence | None:
        """Return who computes in this sequence's turn: itself, or one whose snapshot it awaits."""
        while sequence not in planned:
            # Another sequence with the same prefix may have got ahead.
            self._skip_to(sequence, sequence.adopt_prefix())
            if (leader := find_leader(sequence, prefilling)) is None:
                return sequence
            sequence = leader
        return None

    def _work(self, span: Span) -> float:
        return self._pacer.work(span.start, len(span.tokens) - span.start)

    def _settle_state(self, sequence: Sequence, position: int | None) -> None:
        """Keep a span's new state, which has taken in *position* tokens, only if that is right."""
        assert isinstance(sequence.lease, StateLease)
        is_right = position == sequence.num_computed and sequence.state is not State.LEFT
        if is_right:
            sequence.lease.end_span(sequence.num_computed)
        # One that has ended lets go at once, so that the next plan finds its last snapshot.
        if not is_right or sequence.state in FINAL:
            self._preempt(sequence)

    def _advance(self, sequence: Sequence, span: Span, result: SpanResult) -> None:
        num_before = len(sequence.tokens)
        num_drafted = len(result.draft) or span.num_drafted
        num_accepted = count_accepted(span, result) if num_drafted else 0
        num_known = len(span.scoring.known) if span.scoring else 0
        for index, token in enumerate(result.tokens[num_known:]):
            if ending := sequence.append(token):
                sequence.lifecycle.process(ending)
            # A later draw counts only if it followed what really is the text.
            if ending or index == num_accepted:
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
        sequence.drafter.observe(span, num_drafted, num_new - 1)
        if num_drafted:
            self._counts["drafted"] += num_drafted
            self._counts["accepted"] += num_new - 1
        sequence.num_computed = min(len(sequence.tokens) - 1, len(span.tokens) + len(result.draft))
        sequence.num_reached = max(sequence.num_reached, sequence.num_computed)
        sequence.lease.publish(sequence.tokens, sequence.num_computed)
        if sequence.supply is not None:
            sequence.supply.catch_up(sequence.lease, sequence.num_computed)
