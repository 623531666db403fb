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
from triolet._protocol import Constraint, ReplyFormat
from triolet.model._text.grammars._building import GbnfError, build_matcher, lacks_states
from triolet.model._text.grammars._replies import write_grammar

_LIMITS: dict[str, Any] = {
    "max_items_in_row": 10_000,
    "max_grammar_size": 100_000,
    "verbose_errors": False,
}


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
        reply_format: ReplyFormat,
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
        self._reply_format = reply_format

    def trial(self, constraint: Constraint, max_bytes: int) -> tuple[Sequence[str], bytes]:
        # A grammar may give a token by its id, which must then exist in the trial too.
        names_ids = "<[" in (constraint.grammar or "")
        job = {
            "parts": write_grammar(constraint, self._reply_format),
            "vocab_size": self._vocabulary.vocab_size if names_ids else 0,
            "limits": _LIMITS,
            "max_bytes": max_bytes,
            "path": sys.path,
        }
        program = str(Path(__file__).with_name("_trial.py"))
        return [sys.executable, "-IS", program], json.dumps(job).encode()

    def compile(self, constraint: Constraint, max_states: int) -> Matcher:
        limits = llguidance.LLParserLimits(max_lexer_states=max_states, **_LIMITS)
        parts = write_grammar(constraint, self._reply_format)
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
