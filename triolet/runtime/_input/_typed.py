"""Reads a type that is given as ``json_schema``, and functions that are given as ``tools``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs

from triolet._checks import check_list, describe
from triolet._errors import InvalidRequestError
from triolet._protocol import Allowance
from triolet.runtime._budget._workspace import Workspace
from triolet.runtime._input._constraints import MAX_TOOLS
from triolet.runtime._input._schemas import function_schema, is_type, type_schema

SECONDS_TO_DESCRIBE = 0.005  # Roughly.


@attrs.frozen
class ReplyTypes:
    """Says what a reply's text and the arguments of its calls are parsed into."""

    text: Any = None  # It is `object` for a schema that came as plain data, and None for no schema.
    functions: Mapping[str, Callable[..., Any]] = attrs.field(factory=dict, hash=False)


async def read_types(
    options: Mapping[str, Any], workspace: Workspace
) -> tuple[Mapping[str, Any], ReplyTypes]:
    """Return the options with schemas in place of types and functions, and what was replaced."""
    tools = check_list("tools", options.get("tools", ()), MAX_TOOLS)
    if is_type(options.get("json_schema")) or any(map(callable, tools)):
        return await workspace.run(partial(_replace, options), "tools", SECONDS_TO_DESCRIBE)
    return options, ReplyTypes(object if "json_schema" in options else None)


def _replace(
    options: Mapping[str, Any], allowance: Allowance
) -> tuple[Mapping[str, Any], ReplyTypes]:
    plain, functions = dict(options), {}
    text_type: Any = object if "json_schema" in options else None
    if is_type(options.get("json_schema")):
        text_type = options["json_schema"]
        # What a grammar can't enforce, such as that a set has no repeats, is left to parsing.
        lenient = {"x-guidance": {"lenient": True}}
        plain["json_schema"] = _describe("json_schema", type_schema, text_type) | lenient
    if "tools" in options:
        plain["tools"] = tools = list(options["tools"])
        for index, tool in enumerate(tools):
            if callable(tool):
                allowance.pause()
                tools[index] = _describe(f"tools[{index}]", function_schema, tool)
                functions[tools[index]["function"]["name"]] = tool
    return plain, ReplyTypes(text_type, functions)


def _describe(param: str, make: Callable[[Any], dict[str, Any]], value: object) -> dict[str, Any]:
    try:
        return make(value)
    except Exception as error:  # Evaluating the caller's annotations can raise anything.
        name = getattr(value, "__name__", None) or describe(value)
        message = f"{param} is {name}, for which no JSON schema can be made: {error}"
        raise InvalidRequestError(message, param) from error
