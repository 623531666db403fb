"""A request as the scheduler sees it."""

from __future__ import annotations

from typing import Literal, TypeAlias

import attrs

from triolet._protocol import Ids, Sampling
from triolet.runtime._blocks import Lease
from triolet.runtime._drafts import Drafter

FinishReason: TypeAlias = Literal["stop", "length"]


@attrs.define(eq=False, kw_only=True)
class Sequence:
    """Tokens, and how far the model has got with them.

    Invariants:
        1. The lease has the keys and values of ``tokens[:num_computed]``.
        2. ``num_computed < len(tokens)``: prefill and decode both compute what is missing.
    """

    tokens: Ids
    num_prompt_tokens: int
    max_length: int
    end_tokens: frozenset[int]
    sampling: Sampling
    lease: Lease

    # Set by the request's tasks.
    paused: bool = False
    left: bool = False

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

    @property
    def num_missing(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def wants_to_run(self) -> bool:
        return not (self.paused or self.left or self.finish_reason or self.failure)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.end_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
