"""Brings messages as clients send them to the plain form that chat templates expect."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from triolet._checks import (
    check_json,
    check_list,
    check_object,
    check_switch,
    check_text,
    describe,
)
from triolet._errors import InvalidRequestError
from triolet._protocol import Chat
from triolet.runtime._input._constraints import MAX_TOOLS, read_tools

MAX_MESSAGES = 10_000
MAX_ARGUMENT_VALUES = 65_536  # In all of a chat's calls, since parsing multiplies their size.
CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message")

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_chat(prompt: object, options: Mapping[str, Any]) -> Chat:
    messages = read_messages(prompt)
    functions = [call["function"] for each in messages for call in each.get("tool_calls", ())]
    num_values = sum(each["arguments"].count(mark) for each in functions for mark in "[{,")
    if num_values > MAX_ARGUMENT_VALUES:
        complaint = f"the tool calls in messages have more than {MAX_ARGUMENT_VALUES} values"
        raise InvalidRequestError(complaint, "messages")
    for function in functions:
        with suppress(ValueError, RecursionError):  # A call that was cut short stays text.
            check_json("arguments", arguments := json.loads(function["arguments"] or "{}"))
            function["arguments"] = arguments

    tools = [
        {"type": "function", "function": {k: v for k, v in each.items() if k != "strict"}}
        for each in read_tools(options)
    ]
    variables = check_object("chat_template_kwargs", options.get("chat_template_kwargs", {}))
    check_json("tools", tools)
    check_json("chat_template_kwargs", variables)
    continues = check_switch("continue_final_message", options.get("continue_final_message", False))
    return Chat(messages=messages, tools=tools, variables=variables, continues=continues)


def read_messages(messages: object) -> list[dict[str, Any]]:
    checked = check_list("messages", messages, MAX_MESSAGES)
    return [_read_message(f"messages[{index}]", each) for index, each in enumerate(checked)]


def _read_message(name: str, given: object) -> dict[str, Any]:
    message = check_object(name, given)
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        complaint = f"{name}.role must be one of {', '.join(_ROLES)}, not {describe(role)}"
        raise InvalidRequestError(complaint, f"{name}.role")
    for field in ("function_call", "audio"):
        if message.get(field):
            raise InvalidRequestError(f"{name}.{field} is not supported", f"{name}.{field}")
    if content is None and role in ("assistant", "tool"):
        content = ""
    elif isinstance(content, list | tuple):
        parts = (_read_part(f"{name}.content[{index}]", part) for index, part in enumerate(content))
        content = "\n".join(parts)
    plain: dict[str, Any] = {
        "role": "system" if role == "developer" else role,
        "content": check_text(f"{name}.content", content),
    }
    for field in ("name", "tool_call_id", "reasoning_content"):
        if message.get(field) is not None:
            plain[field] = check_text(f"{name}.{field}", message[field])
    if message.get("tool_calls"):
        plain["tool_calls"] = _read_calls(f"{name}.tool_calls", message["tool_calls"])
    return plain


def _read_part(name: str, part: object) -> str:
    if not isinstance(part, Mapping):
        return check_text(name, part)
    kind = part.get("type", "text")
    if kind not in ("text", "refusal"):
        raise InvalidRequestError(f"{name} has type {describe(kind)}; only text is supported", name)
    return check_text(f"{name}.{kind}", part.get(kind))


def _read_calls(name: str, calls: object) -> Sequence[dict[str, Any]]:
    plain = []
    for index, call in enumerate(check_list(name, calls, MAX_TOOLS)):
        field = f"{name}[{index}]"
        function = check_object(f"{field}.function", check_object(field, call).get("function"))
        arguments = function.get("arguments") or ""
        check = check_text if isinstance(arguments, str) else check_json
        checked = {
            "name": check_text(f"{field}.function.name", function.get("name")),
            "arguments": check(f"{field}.function.arguments", arguments),
        }
        call_id = check_text(f"{field}.id", call.get("id") or "")
        plain.append({"id": call_id, "type": "function", "function": checked})
    return plain
