"""Reads the options that say what a reply may be: a schema, a pattern, a grammar or tool calls."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import attrs

from triolet._checks import (
    check_json,
    check_list,
    check_object,
    check_switch,
    check_text,
    describe,
)
from triolet._errors import InvalidRequestError
from triolet._protocol import Constraint, Opening

MAX_TOOLS = 512
MAX_CALLS = 64  # In one reply.
MAX_ALTERNATIVES = 10_000
MAX_CONSTRAINT_SIZE = 256 * 1024
MAX_GRAMMAR_SIZE = 64 * 1024  # GBNF is read by Python code, which holds the GIL.

_TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@attrs.frozen
class ToolUse:
    """Says which tools a reply may call, whether it must call one, and how often it may."""

    callable: list[dict[str, Any]]  # Functions, of those that the prompt describes.
    must_call: bool
    max_calls: int


def read_tools(options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each tool's function, with no field missing that a template might need."""
    functions = {}
    for index, tool in enumerate(check_list("tools", options.get("tools", ()), MAX_TOOLS)):
        field = f"tools[{index}]"
        if (kind := check_object(field, tool).get("type", "function")) != "function":
            message = f"{field} has type {describe(kind)}; only functions are supported"
            raise InvalidRequestError(message, field)
        given = check_object(f"{field}.function", tool.get("function"))
        name = given.get("name")
        if not (isinstance(name, str) and _TOOL_NAME.fullmatch(name)) or name in functions:
            message = f"{field} needs a name of its own, of letters, digits and _.:-"
            raise InvalidRequestError(f"{message}, not {describe(name)}", field)
        parameters = given.get("parameters") or {"type": "object", "properties": {}}
        functions[name] = {
            "name": name,
            "description": check_text(f"{field}.description", given.get("description") or ""),
            "parameters": check_object(f"{field}.parameters", parameters),
            "strict": given.get("strict") is True,
        }
    return list(functions.values())


def read_tool_use(options: Mapping[str, Any]) -> ToolUse:
    functions, choice = read_tools(options), options.get("tool_choice", "auto")
    is_parallel = check_switch("parallel_tool_calls", options.get("parallel_tool_calls", True))
    max_calls = MAX_CALLS if is_parallel else 1
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = check_object("tool_choice.allowed_tools", choice.get("allowed_tools"))
        listed = check_list("tool_choice.allowed_tools.tools", allowed.get("tools"), MAX_TOOLS)
        named = (check_object("tool_choice", each).get("function", each) for each in listed)
        names = [check_object("tool_choice", each).get("name") for each in named]
        functions, choice = (
            [each for each in functions if each["name"] in names],
            allowed.get("mode"),
        )
    if choice in ("auto", "none"):
        return ToolUse(functions if choice == "auto" else [], False, max_calls)
    if choice != "required":
        function = choice.get("function") if isinstance(choice, Mapping) else None
        if not isinstance(function, Mapping):
            message = "tool_choice must be auto, none, required or an object that names a function"
            raise InvalidRequestError(f"{message}, not {describe(choice)}", "tool_choice")
        functions, max_calls = (
            [each for each in functions if each["name"] == function.get("name")],
            1,
        )
    if not functions:
        raise InvalidRequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return ToolUse(functions, True, max_calls)


def read_constraint(options: Mapping[str, Any], tools: ToolUse) -> Constraint | None:
    kinds = [name for name in ("json_schema", "regex", "grammar", "choice") if name in options]
    if len(kinds) > 1:
        raise InvalidRequestError(f"{kinds[1]} can't be used together with {kinds[0]}", kinds[1])
    if not (kinds or tools.must_call or any(each["strict"] for each in tools.callable)):
        return None
    schema, choices = options.get("json_schema"), options.get("choice")
    if choices is not None and not check_list("choice", choices, MAX_ALTERNATIVES):
        raise InvalidRequestError("choice must have at least one string", "choice")
    if re.search(r"(?<!\\)(\\\\)*\\\Z", str(options.get("regex", ""))[-64:]):
        raise InvalidRequestError("regex ends in a lone backslash", "regex")
    constraint = Constraint(
        schema=None
        if schema is None
        else check_json("json_schema", check_object("json_schema", schema)),
        regex=check_text("regex", options["regex"]) if "regex" in options else None,
        grammar=_read_grammar(options["grammar"]) if "grammar" in options else None,
        choices=tuple(check_text("choice", each) for each in choices or ()),
        tools=tuple(
            (each["name"], _arguments_schema(each, tools.must_call)) for each in tools.callable
        ),
        must_call=tools.must_call,
        max_calls=tools.max_calls,
    )
    if (size := constraint_size(constraint)) > MAX_CONSTRAINT_SIZE:
        param = constraint_param(constraint)
        message = f"{param} has {size} characters, and the limit is {MAX_CONSTRAINT_SIZE}"
        raise InvalidRequestError(message, param)
    return constraint


def after_opening(
    constraint: Constraint, opening: Opening, options: Mapping[str, Any]
) -> Constraint:
    """Return the constraint for a reply to a prompt that leaves off at *opening*.

    A model may think before it calls a tool. But a constrained answer is often given few tokens, so
    there it starts a thought only if the request has asked for reasoning.
    """
    is_about_tools = constraint_param(constraint) == "tools"
    wants_thought = options.get("reasoning_effort", "none") != "none"
    if opening is Opening.BEFORE_THOUGHT and not (is_about_tools or wants_thought):
        opening = Opening.BEFORE_ANSWER
    return attrs.evolve(constraint, opening=opening)


def constraint_size(constraint: Constraint | None) -> int:
    if constraint is None:
        return 0
    texts = [constraint.schema, constraint.regex, constraint.grammar, *constraint.choices]
    texts += sum(constraint.tools, ())
    return sum(4 + len(text) for text in texts if text)


def constraint_param(constraint: Constraint) -> str:
    """The option to blame for it."""
    if constraint.must_call:
        return "tools"
    if constraint.schema is not None:
        return "json_schema"
    if constraint.grammar is not None:
        return "grammar"
    return "regex" if constraint.regex is not None else "choice" if constraint.choices else "tools"


def _read_grammar(given: object) -> str:
    grammar = check_text("grammar", given, MAX_GRAMMAR_SIZE)
    if not re.search(r"(?m)^[ \t]*(root[ \t]*::=|[?!]?start\b)", grammar):
        message = "grammar needs a rule to start from: `root ::=` in GBNF, or `start:` in Lark"
        raise InvalidRequestError(message, "grammar")
    return grammar


def _arguments_schema(function: dict[str, Any], must_call: bool) -> str:
    """Arguments are an object, and a function has no use for ones that it didn't list."""
    if not (function["strict"] or must_call):
        return '{"type": "object"}'
    schema = {"type": "object", **function["parameters"]}
    if not function["strict"]:  # Then a keyword that can't be enforced is passed over.
        schema["x-guidance"] = {"lenient": True}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_listed = isinstance(listed, Mapping) and isinstance(required, list)
    if is_listed and all(
        isinstance(name, str) and name in schema["properties"] for name in required
    ):
        schema.setdefault("additionalProperties", False)
    return check_json("tools", schema)
