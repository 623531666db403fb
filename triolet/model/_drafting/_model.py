"""Presents the served model and a draft model together as one `Model`."""

from __future__ import annotations

import logging
import math
import time
from array import array
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from triolet._protocol import (
    BLOCK_TOKENS,
    Ids,
    Model,
    Sampling,
    ScoreRequest,
    Span,
    SpanResult,
    Step,
)
from triolet.model._drafting._policy import Draft, DraftPolicy
from triolet.model._drafting._progress import DraftProgress
from triolet.model._drafting._states import MAX_REPLIES, DraftStates, count_state_blocks

_logger = logging.getLogger("triolet")

# The draft model catches up by at most this many tokens in a step, which takes it about as long as
# that step takes a model ten times its size. It is more than a reply grows between two trials.
CATCH_UP_ROWS = 64

_CONFIDENCE = ScoreRequest(num_top=0, known=())
_EMPTY_SPAN = Span(array("i"), 0, array("i"), 0, 0, Sampling())


@attrs.frozen(kw_only=True)
class DraftLimits:
    """Says which tokens the two models can exchange."""

    max_context: int  # The draft model's.
    vocab_size: int  # The smaller of the two, which differ only by padding.


class DraftedModel:
    """Adds drafts to the spans that have room for one, and has the served model check them.

    The two models have pools with the same block ids, so whoever holds a block holds it in both.
    The draft model computes nothing until a span has room for a draft. It then catches up with that
    reply, by a bounded piece in each step. Tiers store only the served model's blocks.

    The draft model sees no image. It reads the tokens that stand for one as if they were text.

    Every token and score in a result is the served model's own, so nothing that the draft model
    does can change a reply.
    """

    has_draft_model = True

    def __init__(
        self,
        served: Model,
        draft_model: Model,
        limits: DraftLimits,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        assert draft_model.num_blocks == served.num_blocks + count_state_blocks(draft_model)
        self.num_blocks, self.block_bytes = served.num_blocks, served.block_bytes
        self.max_step_tokens, self.max_step_draws = served.max_step_tokens, served.max_step_draws
        self.blocks_per_state = served.blocks_per_state
        self.attention_break_even = served.attention_break_even
        self._served = served
        self._draft_model = draft_model
        self._limits = limits
        self._clock = clock
        self._progress = DraftProgress(served.num_blocks)
        self._states = None
        if draft_model.blocks_per_state:
            self._states = DraftStates(
                served.num_blocks, draft_model.blocks_per_state, self._progress
            )
        self._policy = DraftPolicy()
        self._has_warned = False

    def run(self, step: Step) -> Sequence[SpanResult]:
        drafts = {}  # Each leads to the index of its span.
        for index, span in enumerate(step.spans):
            self._progress.forget(span.blocks, span.start, len(span.tokens))
            room = self._limits.max_context - len(span.tokens) + 1
            if (asked := span.drafting) and room > 0:
                most = min(asked.max_tokens, room)
                drafts[self._policy.new_draft(most, asked.hit_rate, span.sampling)] = index
        if not drafts or (self._states and len(drafts) > MAX_REPLIES):
            return self._served.run(step)
        self._fill(step, drafts)
        return self._check(step, drafts)

    def trim(self, blocks: Sequence[int]) -> None:
        self._served.trim(blocks)
        self._draft_model.trim(blocks)
        if self._states:
            self._draft_model.trim(self._states.release(blocks))

    def read_block(self, block: int, into: memoryview) -> None:
        self._served.read_block(block, into)

    def write_block(self, block: int, data: memoryview) -> None:
        self._progress.forget_block(block)
        self._served.write_block(block, data)

    def _fill(self, step: Step, drafts: Mapping[Draft, int]) -> None:
        """Run steps of the draft model for as long as another guess is worth its time."""
        num_rows = _count_rows(step)
        chosen = self._policy.begin(list(drafts), num_rows)
        spans = self._first_spans({draft: step.spans[drafts[draft]] for draft in chosen})
        while spans:
            results = self._guess(step, {drafts[draft]: span for draft, span in spans.items()})
            growing = []
            for draft in spans:
                if not step.left[drafts[draft]] and (guess := self._usable(results[drafts[draft]])):
                    draft.add(*guess)
                    growing.append(draft)
            if not (growing or any(step.left)) and any(span.num_draws for span in spans.values()):
                self._policy.rest()  # It made no guess at all, as when its logits are NaN.
            num_rows += len(growing)
            spans = {
                draft: _followed_by(spans[draft], draft.tokens[-1])
                for draft in self._policy.worth_extending(growing, num_rows)
            }

    def _usable(self, result: SpanResult) -> tuple[int, float] | None:
        """Return the token that the draft model drew and its probability, unless either is bad."""
        if not result.tokens:
            return None
        [(token, logprob)] = result.scores[0]
        is_usable = token < self._limits.vocab_size and not math.isnan(logprob)
        return (token, math.exp(logprob)) if is_usable else None

    def _first_spans(self, wanted: Mapping[Draft, Span]) -> dict[Draft, Span]:
        """Share one step among the replies, nearest first. Those that it reaches get a guess."""
        starts = {draft: self._find_start(span) for draft, span in wanted.items()}
        room = min(CATCH_UP_ROWS, self._draft_model.max_step_tokens)
        spans: dict[Draft, Span] = {}
        for draft in sorted(wanted, key=lambda draft: wanted[draft].start - starts[draft]):
            span, start = wanted[draft], starts[draft]
            end = self._states.find_end(span, start, room) if self._states else start + room
            tokens = span.tokens[:end]
            if end == start:
                continue
            if any(_would_collide(span.blocks, start, other) for other in spans.values()):
                continue
            room -= len(tokens) - start
            spans[draft] = Span(
                tokens=tokens,
                start=start,
                blocks=span.blocks,
                num_prompt_tokens=span.num_prompt_tokens,
                num_draws=int(len(tokens) == len(span.tokens)),
                sampling=span.sampling,
                scoring=_CONFIDENCE,
            )
        return spans

    def _find_start(self, span: Span) -> int:
        """Return the position from which the draft model must compute, to reach the span's end."""
        num_known = min(self._progress.first_missing(span.blocks), span.start)
        return self._states.find_start(span.tokens, num_known) if self._states else num_known

    def _guess(self, step: Step, spans: Mapping[int, Span]) -> Sequence[SpanResult]:
        """Run one step of the draft model, with these spans in the places of those of *step*.

        The other places are filled with empty spans, so that the two steps can share their flags.
        """
        if self._states:
            spans = self._states.assign(spans)
        readable = (self._readable(spans.get(i, _EMPTY_SPAN)) for i in range(len(step.spans)))
        own = Step(tuple(readable), step.left)
        for span in spans.values():  # If it is cut short, it may leave anything there.
            self._progress.forget(span.blocks, span.start, len(span.tokens))
        started = self._clock()
        try:
            results = self._draft_model.run(own)
        except Exception:
            if not self._has_warned:
                _logger.warning("the draft model failed; replies go on without it", exc_info=True)
            self._has_warned = True
            self._policy.rest()
            return [SpanResult()] * len(step.spans)
        seconds = self._clock() - started
        for index, span in spans.items():
            if not step.left[index]:
                self._progress.record(span.blocks, span.start, len(span.tokens))
                if self._states and results[index].error is None:
                    is_guess = len(span.tokens) > len(step.spans[index].tokens)
                    self._states.record(span, is_guess=is_guess)
        # A reply has two rows after a draft that was all right. With more, it is catching up.
        if not any(step.left) and (num_rows := _count_rows(own)) <= 2 * len(spans):
            self._policy.guessing.observe(num_rows, seconds)
        return results

    def _readable(self, span: Span) -> Span:
        """Put token 0 in place of those that the draft model lacks, such as an image's."""
        tokens = np.frombuffer(span.tokens, np.int32)
        if (is_known := tokens < self._limits.vocab_size).all():
            return span
        return attrs.evolve(span, tokens=array("i", (tokens * is_known).tobytes()))

    def _check(self, step: Step, drafts: Mapping[Draft, int]) -> list[SpanResult]:
        """Run the served model over the spans and their drafts, and learn from what it draws."""
        spans = list(step.spans)
        for draft, index in drafts.items():
            span, guesses = spans[index], array("i", draft.tokens)
            spans[index] = attrs.evolve(
                span,
                tokens=span.tokens + guesses,
                num_draws=span.num_draws + len(guesses),
                num_drafted=span.num_drafted + len(guesses),
            )
            if guesses:  # The draft model has computed all but the last.
                end = len(spans[index].tokens)
                self._progress.forget(span.blocks, end - 1, end)
        whole, started = Step(tuple(spans), step.left), self._clock()
        results = list(self._served.run(whole))
        if not any(step.left):
            self._policy.checking.observe(_count_rows(whole), self._clock() - started)
        for draft, index in drafts.items():
            if not step.left[index]:
                draft.learn(results[index].tokens)
            results[index] = results[index]._replace(draft=draft.tokens)
        return results


def _count_rows(step: Step) -> int:
    return sum(len(span.tokens) - span.start for span in step.spans)


def _would_collide(blocks: Ids, start: int, other: Span) -> bool:
    """Whether a span from *start* and the other would share a block that one of them writes."""
    index = min(start, other.start) // BLOCK_TOKENS
    return blocks[index] == other.blocks[index]


def _followed_by(span: Span, token: int) -> Span:
    return attrs.evolve(span, tokens=span.tokens + array("i", [token]), start=len(span.tokens))
