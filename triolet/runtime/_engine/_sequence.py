"""One reply as the scheduler sees it."""

from __future__ import annotations

from typing import Literal, TypeAlias

import attrs

from triolet._protocol import Grammar, Ids, Sampling
from triolet.runtime._cache._lease import Lease
from triolet.runtime._engine._drafts import Drafter
from triolet.runtime._engine._score_table import ScoreTable
from triolet.runtime._engine._states import SEATED, SEEKING_SEAT, Event, Lifecycle, State
from triolet.runtime._images._supply import Supply

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]

_FINISH_REASONS: dict[State, FinishReason] = {State.STOPPED: "stop", State.FULL: "length"}


@attrs.define(eq=False, kw_only=True)
class Sequence:
    """Holds the tokens of a prompt and its reply, and how far the model has got with them.

    Invariants:
        1. The lease has the keys and values of ``tokens[:num_computed]``, and any state after them.
        2. ``num_computed < len(tokens)``, so prefill and decode both compute what is missing.
    """

    # Identifies the request, so that seats are shared fairly when one has several replies.
    owner: int = attrs.field(default=attrs.Factory(id, takes_self=True))
    tokens: Ids
    num_prompt_tokens: int
    max_length: int
    end_tokens: frozenset[int]
    sampling: Sampling
    lease: Lease
    scores: ScoreTable | None = None
    supply: Supply | None = None  # If the prompt has images.
    lifecycle: Lifecycle = attrs.field(factory=Lifecycle)

    # The generation task sets this, and only while no step can include the sequence.
    grammar: Grammar | None = None

    # The scheduler alone sets these.
    first_seated_at: float | None = None
    num_computed: int = 0
    num_cached: int = 0  # Prompt tokens that it never had to compute.
    num_reached: int = 0  # The most that `num_computed` has been, preemptions aside.
    last_step: int = 0
    forks: set[int] = attrs.field(factory=set)  # Where a hybrid's state is to become a snapshot.
    drafter: Drafter = attrs.field(factory=Drafter)
    failure: str = ""  # The cause, once the state is FAILED.

    @property
    def state(self) -> State:
        return self.lifecycle.state

    @property
    def is_seated(self) -> bool:
        return self.lifecycle.state in SEATED

    @property
    def seeks_seat(self) -> bool:
        return self.lifecycle.state in SEEKING_SEAT

    @property
    def finish_reason(self) -> FinishReason | None:
        return _FINISH_REASONS.get(self.lifecycle.state)

    @property
    def num_missing(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_ready(self) -> int:
        """How many of the missing tokens come before the first that lacks its image's embedding."""
        lacking = self.supply.first_lacking(self.num_computed) if self.supply else None
        return self.num_missing if lacking is None else lacking - self.num_computed

    @property
    def awaits_tile(self) -> bool:
        """Whether it could take a step, if the tower had encoded its next position."""
        return self.supply is not None and self.state is State.RUNNING and not self.num_ready

    @property
    def first_draw(self) -> int:
        """The first position whose logits are needed."""
        return (len(self.tokens) if self.scores is None else self.scores.end) - 1

    def reusable_tokens(self) -> Ids:
        """The cache has no logits, so it is no use for tokens that are still to be scored."""
        return self.tokens[: None if self.scores is None else self.scores.end]

    def adopt_prefix(self) -> int:
        return self.lease.adopt(self.reusable_tokens())

    def append(self, token: int) -> Event | None:
        """Add a drawn token if it may follow. If no more can follow, return the event for that."""
        if len(self.tokens) == self.max_length:
            return Event.REACH_LIMIT
        if self.grammar is not None and not self.grammar.accept(token):
            return Event.GRAMMAR_FAILS
        self.tokens.append(token)
        if token in self.end_tokens or (self.grammar is not None and self.grammar.is_complete):
            return Event.STOP
        return Event.REACH_LIMIT if len(self.tokens) == self.max_length else None
