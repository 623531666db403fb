"""What a reply may be, as a caller states it and as the model's side enforces it."""

from __future__ import annotations

from typing import Protocol

import attrs


@attrs.frozen(kw_only=True)
class Constraint:
    """Says what a reply may be: calls of these tools, or text that fits one of the first fields."""

    schema: str | None = None  # A JSON schema, as text.
    regex: str | None = None
    grammar: str | None = None  # In GBNF or in Lark's notation.
    choices: tuple[str, ...] = ()
    tools: tuple[tuple[str, str], ...] = ()  # Each name, and the schema of its arguments.
    must_call: bool = False
    max_calls: int = 1
    in_thought: bool = False  # Whether the prompt has opened a thought, which comes first.


class Grammar(Protocol):
    """A compiled constraint, which follows one reply and knows which tokens may come next."""

    @property
    def error(self) -> str:
        """Why it can't go on, or the empty string."""

    @property
    def needs_more_states(self) -> bool:
        """Whether the error is only that it has run out of room."""

    @property
    def is_complete(self) -> bool: ...

    def mask(self) -> bytes:
        """Return a `Span.mask`. After an error it allows some token, which `accept` refuses."""

    def accept(self, token: int) -> bool:
        """Move on by a token that the mask allowed. Return False if there is an error."""
