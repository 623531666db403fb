"""Hands a grammar to llguidance, first rewriting the parts that it would not take.

All of this works on what a client wrote, so the trial's process runs it before ours does. That is
why it imports nothing of Triolet's.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

import llguidance
from llguidance import gbnf_to_lark

Part = dict[str, Any]

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_VALUES = ("items", "additionalProperties")
_SHAPE_KEYWORDS = frozenset(
    {"type", "enum", "const", "required", "$ref", "x-guidance"}
    | {"properties", "$defs", "definitions", "anyOf", "items", "additionalProperties"}
)


class GbnfError(Exception):
    """A grammar in GBNF can't be read."""


def build_matcher(
    vocabulary: llguidance.LLTokenizer, parts: list[Part], limits: llguidance.LLParserLimits
) -> llguidance.LLMatcher:
    """Compile a grammar. Each of its *parts* is one of the library's grammars, or has ``gbnf``.

    A part may also have ``or_else``, which makes it lenient: if it can't be compiled, it is
    loosened until it can. The value is its loosest form.

    Raises:
        GbnfError: Any other fault in the grammar becomes the matcher's error.
    """

    def build() -> llguidance.LLMatcher:
        source = _source(parts)
        return llguidance.LLMatcher(vocabulary, source, log_level=0, limits=limits)

    parts = [_from_gbnf(part) if "gbnf" in part else part for part in parts]
    matcher = build()
    is_lenient = any("or_else" in part for part in parts)
    if is_lenient and matcher.is_error() and not lacks_states(matcher):
        parts = [_loosened(part) if "or_else" in part else part for part in parts]
        matcher = build()
    return matcher


def lacks_states(matcher: llguidance.LLMatcher) -> bool:
    return "too many states" in matcher.get_error().lower()


def _source(parts: list[Part]) -> str:
    known = [{key: value for key, value in part.items() if key != "or_else"} for part in parts]
    return json.dumps({"grammars": known})


def _compiles(part: Part) -> bool:
    return not llguidance.LLMatcher.validate_grammar_with_warnings(_source([part]))[0]


def _loosened(part: Part) -> Part:
    """Return the strictest form of a lenient part that compiles."""
    if _compiles(part):
        return part
    if "json_schema" in part:
        part = copy.deepcopy(part)
        for loosen in _drop_bad_patterns, _keep_only_shape:
            for schema in _subschemas(part["json_schema"]):
                loosen(schema)
            if _compiles(part):
                return part
    return {"name": part["name"], **part["or_else"]}


def _subschemas(root: object) -> Iterator[dict[str, Any]]:
    """Yield a schema and all those inside it. Each is searched only after it has been yielded."""
    waiting = [root]
    while waiting:
        if isinstance(schema := waiting.pop(), dict):
            yield schema
            for keyword, value in schema.items():
                if keyword in _SCHEMA_MAPS and isinstance(value, dict):
                    waiting += value.values()
                elif keyword in _SCHEMA_LISTS + _SCHEMA_VALUES:
                    waiting += value if isinstance(value, list) else [value]


def _drop_bad_patterns(schema: dict[str, Any]) -> None:
    if "pattern" in schema:
        alone = {"type": "string", "pattern": schema["pattern"]}
        if not _compiles({"json_schema": alone}):
            del schema["pattern"]


def _keep_only_shape(schema: dict[str, Any]) -> None:
    if "oneOf" in schema:
        schema.setdefault("anyOf", schema["oneOf"])
    for keyword in schema.keys() - _SHAPE_KEYWORDS:
        del schema[keyword]
    if not isinstance(schema.get("required", []), list):  # In old drafts it is a switch.
        del schema["required"]


def _from_gbnf(part: Part) -> Part:
    rules: dict[str, gbnf_to_lark.RuleNode] = {}
    try:
        rules = gbnf_to_lark.GrammarParser().parse(part["gbnf"] + "\n")
        gbnf_to_lark.resolve(rules)
        start = rules["start"]
        # The library makes a token of each rule that is not recursive, and a token takes all that
        # it can. If the whole grammar is one token, `[a-z]+ "s"` still means what it says.
        lines = []
        if start.alternatives.is_terminal():
            start.name = "WHOLE_GRAMMAR"
            lines.append(f"start: {start.name}")
        lines += (f"{rule.name}: {rule.alternatives.top_str()}" for rule in rules.values())
    except MemoryError:
        raise
    except Exception as error:  # The library raises nothing more specific.
        raise GbnfError(re.sub(r"\s+", " ", str(error))[:500]) from None
    finally:
        for rule in rules.values():
            del rule.alternatives  # Recursive rules would be a reference cycle.
    return {"name": part["name"], "lark_grammar": "\n".join(lines)}
