"""What a reply may be, as a caller states it and as the model's side enforces it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol
from urllib.parse import unquote

import attrs

from triolet._protocol._markup import Opening

JSON_TYPES: Mapping[type, str] = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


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
    opening: Opening = Opening.IN_ANSWER


def follow_reference(reference: object, root: object) -> object:
    """Return the part of the schema *root* that a ``$ref`` names, or None if there is none."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = {str(index): each for index, each in enumerate(root)}
        if not isinstance(root, Mapping):
            return None
        root = root.get(step.replace("~1", "/").replace("~0", "~"))
    return root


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
