"""Collects a grammar: rules in Lark's notation, and the other parts that they refer to."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import llguidance

from triolet._errors import InvalidRequestError
from triolet._protocol import KEY, NAME, Pattern
from triolet.model._text.grammars._building import Part

MAX_SIZE = 2**21
ANY = "/(?s:.*)/"

# Fixed spacing, since a small model that may write white space sometimes never stops.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_TIGHT_SPACING = {"item_separator": ", ?", "key_separator": ": ?"}
# Or it would work out all the text that must come next, which a{1000}{1000}{1000} makes a gigabyte.
_NO_FORCING = '%llguidance {"no_forcing": true}'


class GrammarWriter:
    """Each method returns the name of what it adds, and adds the same thing only once.

    What a client wrote goes into parts of its own or into literals, so it can't add a rule.
    """

    def __init__(self) -> None:
        self._size = 0
        self._rules: list[str] = []
        self._parts: list[Part] = []
        self._names: dict[str, str] = {}
        self._numbers = itertools.count()

    def finish(self, start: str) -> list[Part]:
        rules = "\n".join([_NO_FORCING, f"start: {start}", *self._rules])
        return [{"lark_grammar": rules}, *self._parts]

    def charge(self, text: str) -> None:
        """Count text that comes of following references, which can multiply a schema's size."""
        self._size += len(text)
        if self._size > MAX_SIZE:
            raise InvalidRequestError(
                f"the tools' schemas have over {MAX_SIZE} characters once each $ref is written "
                "out, which this model's format of calls needs; simplify them, or send fewer",
                "tools",
            )

    def new_name(self) -> str:
        """Return the name of a rule that will be given to `define`, and may refer to itself."""
        return f"rule{next(self._numbers)}"

    def define(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        return name

    def rule(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self.define(self.new_name(), body)
        return self._names[body]

    def terminal(self, body: str) -> str:
        """Add what is matched as one token of the grammar, which is much quicker than a rule."""
        return self.define(self.new_name().upper(), body)

    def through(self, marker: str, text: str = ANY) -> str:
        """Add any such *text* up to and including the first *marker*."""
        if (body := f"{text} {literal(marker)}") not in self._names:
            self._names[body] = name = self.new_name()
            self.define(f"{name}[lazy]", body)
        return self._names[body]

    def part(self, **grammar: object) -> str:
        if (key := json.dumps(grammar)) not in self._names:
            self._names[key] = f"@part{len(self._parts)}"
            self._parts.append({"name": f"part{len(self._parts)}", **grammar})
        return self._names[key]

    def json(
        self, schema: Mapping[str, Any], *, is_lenient: bool, may_be_tight: bool = False
    ) -> str:
        """With *may_be_tight*, the space after a comma or a colon may be left out."""
        spacing = _SPACING | (_TIGHT_SPACING if may_be_tight else {})
        options = {"x-guidance": spacing | {"lenient": is_lenient}}
        loosest = {"type": "object"} if schema.get("type") == "object" else {}
        or_else = {"or_else": {"json_schema": loosest | options}} if is_lenient else {}
        return self.part(json_schema={**schema, **options}, **or_else)


def is_lenient(schema: Mapping[str, Any]) -> bool:
    """Say whether a schema asks that whatever can't be enforced be passed over."""
    return bool(schema.get("x-guidance") == {"lenient": True})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/"


def either(alternatives: Iterable[str]) -> str:
    if not (listed := list(dict.fromkeys(alternatives))):
        raise ValueError("nothing is allowed")
    return f"({' | '.join(listed)})"


def written(pattern: Pattern, word: str | None = None) -> str:
    """Return the grammar of some markup. With no *word*, any name or key may be in it."""
    pieces = (word if each in (NAME, KEY) and word is not None else each for each in pattern)
    parts = []
    for is_text, group in itertools.groupby(pieces, lambda each: isinstance(each, str)):
        run = list(group)
        if is_text:  # As one literal, since the library's tokens take all that they can.
            parts.append(literal("".join(map(str, run))))
        else:
            parts += (regex(each.regex) for each in run if not isinstance(each, str))
    return " ".join(parts)
