"""Constraints, compiled by llguidance into masks on the vocabulary."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import llguidance

from triolet._errors import InvalidRequestError
from triolet._protocol import THOUGHT_CLOSER, CallFormat, Constraint
from triolet.model._text.grammars._building import GbnfError, build_matcher, lacks_states

# Fixed spacing, since a small model that may write white space sometimes never stops.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 10_000,
    "max_grammar_size": 100_000,
    "verbose_errors": False,
}
# Or it would work out all the text that must come next, which a{1000}{1000}{1000} makes a gigabyte.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_ANY = r"/(?s:.*)/"


@attrs.frozen
class _Vocabulary:
    """Has the attributes that `llguidance.TokenizerWrapper` reads."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("only forcing tokenizes, and it is off")


class GrammarCompiler:
    """Holds the library's index of one vocabulary, and compiles constraints against it."""

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        end_tokens: frozenset[int],
        call_format: CallFormat,
    ) -> None:
        # A leading 0xFF tells the library that a token is not text. The space in its name keeps
        # a client's grammar from naming it, which the trial could not follow.
        tokens = [
            data if data and index not in end_tokens else b"\xff<token %d>" % index
            for index, data in enumerate(token_bytes)
        ]
        ends = sorted(token for token in end_tokens if token < len(tokens)) or [0]
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokens, ends[0]))
        self._vocabulary = llguidance.LLTokenizer(vocabulary, eos_token=ends)
        tokens.clear()  # It has its own copy.
        self._call_format = call_format

    def trial(self, constraint: Constraint, max_bytes: int) -> tuple[Sequence[str], bytes]:
        # A grammar may give a token by its id, which must then exist in the trial too.
        names_ids = "<[" in (constraint.grammar or "")
        job = {
            "parts": _grammars(constraint, self._call_format),
            "vocab_size": self._vocabulary.vocab_size if names_ids else 0,
            "limits": _LIMITS,
            "max_bytes": max_bytes,
            "path": sys.path,
        }
        program = str(Path(__file__).with_name("_trial.py"))
        return [sys.executable, "-IS", program], json.dumps(job).encode()

    def compile(self, constraint: Constraint, max_states: int) -> Matcher:
        limits = llguidance.LLParserLimits(max_lexer_states=max_states, **_LIMITS)
        parts = _grammars(constraint, self._call_format)
        try:
            return Matcher(build_matcher(self._vocabulary, parts, limits))
        except GbnfError as error:
            raise InvalidRequestError(f"grammar is not valid GBNF: {error}", "grammar") from None


@attrs.frozen
class Matcher:
    """The `Grammar` of one reply."""

    _inner: llguidance.LLMatcher

    @property
    def error(self) -> str:
        if "NoExtensionBias" in self._inner.get_error():
            return "the model has no token that it allows next"
        # What follows the cause is a listing of the grammar.
        cause = re.split(
            r"\n\s*(?:\d+ \||<non-verbose/>)|; following special", self._inner.get_error()
        )[0]
        return " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())[:500]

    @property
    def needs_more_states(self) -> bool:
        return lacks_states(self._inner)

    @property
    def is_complete(self) -> bool:
        return self._inner.is_stopped()

    def mask(self) -> bytes:
        mask = self._inner.compute_bitmask()
        return b"\1" if self._inner.is_error() else mask

    def accept(self, token: int) -> bool:
        return self._inner.consume_token(token) and not self._inner.is_error()


def _grammars(constraint: Constraint, call_format: CallFormat) -> list[dict[str, Any]]:
    """The first is in Lark's notation. What a user wrote goes in others, which it calls by name."""
    named: list[dict[str, Any]] = []

    def refer_to(**grammar: object) -> str:
        named.append({"name": f"part{len(named)}", **grammar})
        return f"@{named[-1]['name']}"

    def schema(text: str) -> str:
        value = json.loads(text)
        options = _SPACING | {"lenient": value.get("x-guidance") == {"lenient": True}}
        loosest = {"or_else": {"json_schema": {"type": "object", "x-guidance": options}}}
        lenient = loosest if options["lenient"] else {}
        return refer_to(json_schema=value | {"x-guidance": options}, **lenient)

    rules, replies = [_NO_FORCING], []
    if constraint.schema is not None:
        replies.append(schema(constraint.schema))
    elif constraint.regex is not None:
        pattern = llguidance.regex_to_lark(constraint.regex, "d")
        replies.append(refer_to(lark_grammar=f"start: /{pattern}/"))
    elif constraint.grammar is not None:
        is_gbnf = re.search(r"(?m)^[ \t]*root[ \t]*::=", constraint.grammar)
        replies.append(refer_to(**{"gbnf" if is_gbnf else "lark_grammar": constraint.grammar}))
    elif constraint.choices:
        rules.append(f"CHOICE: {' | '.join(map(_literal, constraint.choices))}")
        replies.append("CHOICE")

    if constraint.tools:
        key = call_format.arguments_key
        calls = [
            _literal(f'{{"name": "{name}", "{key}": ') + f' {schema(arguments)} "}}"'
            for name, arguments in constraint.tools
        ]
        more = f"({_literal(call_format.between)} call){{0,{constraint.max_calls - 1}}}"
        rules.append(f"call: {' | '.join(calls)}")
        rules.append(
            f"calls: call {more * (constraint.max_calls > 1)} {_literal(call_format.after)}"
        )
        at_once = f"{_literal(call_format.before)} calls"
        if constraint.must_call or replies:
            replies = [at_once] if constraint.must_call else [at_once, *replies]
        elif call_format.is_bare:
            replies = [f"{_literal(call_format.opener)}? calls", r"/[^{<](?s:.*)/"]
        else:  # Free text, until it opens a call.
            rules += [f"TEXT: {_ANY}", f"opening[lazy]: TEXT {_literal(call_format.opener)}"]
            rest = _literal(call_format.before.removeprefix(call_format.opener))
            replies = ["TEXT", f"opening {rest} calls"]

    thought = ""
    if constraint.in_thought:
        rules.append(f"thought[lazy]: {_ANY} {_literal(THOUGHT_CLOSER)}")
        thought = r'thought "\n\n"'
    rules.append(f"start: {thought} ({' | '.join(replies)})")
    return [{"lark_grammar": "\n".join(rules)}, *named]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
