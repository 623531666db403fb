"""A request as the scheduler sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias

import attrs

from triolet._protocol import Grammar, Ids, Sampling
from triolet.runtime._cache._trie import Lease
from triolet.runtime._engine._drafts import Drafter
from triolet.runtime._output._scores import ScoreTable

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@attrs.define(eq=False, kw_only=True)
class Sequence:
    """Tokens, and how far the model has got with them.

    Invariants:
        1. The lease has the keys and values of ``tokens[:num_computed]``.
        2. ``num_computed < len(tokens)``: prefill and decode both compute what is missing.
    """

    # The same for all the replies of one request.
    owner: int = attrs.field(default=attrs.Factory(id, takes_self=True))
    tokens: Ids
    num_prompt_tokens: int
    max_length: int
    end_tokens: frozenset[int]
    sampling: Sampling
    lease: Lease
    scores: ScoreTable | None = None

    # Set by the request's tasks.
    paused: bool = False
    left: bool = False
    is_restoring: bool = False  # It gets a seat and blocks, for a lower tier to fill, but no step.
    on_seated: Callable[[], None] | None = None
    grammar: Grammar | None = None

    # Set by the scheduler.
    seated: bool = False
    first_seated_at: float | None = None
    num_computed: int = 0
    num_cached: int = 0  # Prompt tokens that it never had to compute.
    num_reached: int = 0  # The most that `num_computed` has been, preemptions aside.
    last_step: int = 0
    drafter: Drafter = attrs.field(factory=Drafter)
    finish_reason: FinishReason | None = None
    failure: str | None = None
    is_stuck: bool = False  # Its grammar has an error. The generation task may bring another.

    @property
    def num_missing(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def wants_to_run(self) -> bool:
        is_over = self.left or self.finish_reason or self.failure
        return not (is_over or self.paused or self.is_stuck)

    def reusable_tokens(self) -> Ids:
        """The cache has no logits, so it is no use for tokens that are still to be scored."""
        return self.tokens[: None if self.scores is None else self.scores.end]

    def adopt_prefix(self) -> int:
        return self.lease.adopt(self.reusable_tokens())

    def append(self, token: int) -> bool:
        """Add a drawn token, unless the reply has no room or the grammar has failed."""
        if len(self.tokens) < self.max_length:
            if self.grammar is not None and not self.grammar.accept(token):
                self.is_stuck = True
                return False
            self.tokens.append(token)
            if token in self.end_tokens or (self.grammar is not None and self.grammar.is_complete):
                self.finish_reason = "stop"
            elif len(self.tokens) == self.max_length:
                self.finish_reason = "length"
            return True
        self.finish_reason = "length"
        return False
