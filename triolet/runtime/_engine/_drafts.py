"""Chooses where a reply's next draft comes from: a lookup in its own text, or a draft model."""

from __future__ import annotations

import attrs

from triolet._protocol import DraftRequest, Ids, Span
from triolet.runtime._engine._lookup import PromptLookup

FIRST_HIT_RATE = 0.7
HIT_RATE_MEMORY = 24  # The hit rate mostly reflects this many of the latest guesses.


@attrs.define
class Drafter:
    """Remembers how both kinds of draft have fared in one reply."""

    _lookup: PromptLookup = attrs.field(factory=PromptLookup)
    _hit_rate: float = FIRST_HIT_RATE
    _is_model_drafting: bool = True  # Whether the draft model used the room that it last had.

    def propose(self, tokens: Ids, most: int, model_most: int) -> tuple[Ids, DraftRequest | None]:
        """Return what a lookup found, or else ask the draft model for up to *model_most* tokens.

        A draft model guesses better than a short match, so it gives way only to a long one.
        """
        needs_long_match = model_most > 0 and self._is_model_drafting
        found = self._lookup.propose(tokens, most, needs_long_match=needs_long_match)
        if found or not model_most:
            return found, None
        return found, DraftRequest(model_most, self._hit_rate)

    def observe(self, span: Span, num_drafted: int, num_accepted: int) -> None:
        if span.drafting is not None:
            self._is_model_drafting = num_drafted > 0
            # The guesses after a wrong one were never put to the test.
            for index in range(min(num_drafted, num_accepted + 1)):
                self._hit_rate += ((index < num_accepted) - self._hit_rate) / HIT_RATE_MEMORY
        elif num_drafted:
            self._lookup.observe(num_drafted, num_accepted)
