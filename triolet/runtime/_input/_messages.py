"""Brings messages as clients send them to the plain form that chat templates expect."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from triolet._checks import (
    EFFORTS,
    check_json,
    check_list,
    check_object,
    check_switch,
    check_text,
    describe,
)
from triolet._errors import InvalidRequestError
from triolet._protocol import MAX_IMAGES, UNLIMITED, Allowance, Chat, image_mark
from triolet.runtime._images._parts import ImagePart, find_image
from triolet.runtime._input._constraints import MAX_TOOLS, read_tools

MAX_MESSAGES = 10_000
MAX_ARGUMENT_VALUES = 65_536  # In all of a chat's calls, since parsing multiplies their size.
VALUE_BYTES = 128  # About what a parsed JSON value takes, apart from its text.
VALUE_CHARACTERS = 20  # Checking and rendering a value takes as long as this much text.
MAX_GUESSED_VALUES = 2000  # A prompt with more is long, whatever they hold.
CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort")

Part: TypeAlias = object
"""A text, an image as bytes, a path or a PIL image, or an object with a ``type``."""

_ROLES = ("system", "developer", "user", "assistant", "tool")


def rough_length(prompt: object, options: Mapping[str, Any]) -> int:
    """Guess the characters of a prompt that has not been checked, from its first values."""
    length, values = 0, [prompt, *map(options.get, ("tools", "chat_template_kwargs", "suffix"))]
    for value in values:  # The list grows meanwhile.
        if isinstance(value, str):
            length += len(value)
        elif isinstance(value, dict) and value.get("type") in ("image", "image_url"):
            length += VALUE_CHARACTERS  # Its data is left to a chore of its own.
        elif isinstance(value, dict | list | tuple):
            length += VALUE_CHARACTERS * len(value)
            members = value.values() if isinstance(value, dict) else value
            values += itertools.islice(members, MAX_GUESSED_VALUES - len(values))
    return length


def read_chat(
    prompt: object, options: Mapping[str, Any], allowance: Allowance = UNLIMITED
) -> tuple[Chat, list[ImagePart]]:
    """Return the chat, and the images that the marks in its text stand for."""
    messages = read_messages(prompt, allowance)
    images = _take_images(messages)
    functions = [call["function"] for each in messages for call in each.get("tool_calls", ())]
    num_values = sum(each["arguments"].count(mark) for each in functions for mark in "[{,")
    if num_values > MAX_ARGUMENT_VALUES:
        complaint = f"the tool calls in messages have more than {MAX_ARGUMENT_VALUES} values"
        raise InvalidRequestError(complaint, "messages")
    allowance.reserve(VALUE_BYTES * num_values)
    for function in functions:
        allowance.pause()
        allowance.reserve(4 * len(function["arguments"]))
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
    if (effort := options.get("reasoning_effort")) not in (None, *EFFORTS):
        complaint = f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {describe(effort)}"
        raise InvalidRequestError(complaint, "reasoning_effort")
    chat = Chat(
        messages=messages,
        tools=tools,
        variables=variables,
        continues=continues,
        reasoning_effort=effort,
        num_images=len(images),
    )
    return chat, images


def read_messages(messages: object, allowance: Allowance = UNLIMITED) -> list[dict[str, Any]]:
    """A message's content becomes one text, or with images a list of texts and `ImagePart`."""
    checked = enumerate(check_list("messages", messages, MAX_MESSAGES))
    return [_read_message(f"messages[{index}]", each, allowance) for index, each in checked]


def _take_images(messages: list[dict[str, Any]]) -> list[ImagePart]:
    """Make every content one text, with a mark in the place of each image."""
    images: list[ImagePart] = []

    def as_text(part: str | ImagePart) -> str:
        if isinstance(part, str):
            return part
        if len(images) == MAX_IMAGES:
            raise InvalidRequestError(f"messages has more than {MAX_IMAGES} images", "messages")
        images.append(part)
        return image_mark(len(images) - 1)

    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = "".join(map(as_text, message["content"]))
    return images


def _read_message(name: str, given: object, allowance: Allowance) -> dict[str, Any]:
    allowance.pause()
    allowance.reserve(VALUE_BYTES * 2)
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
    plain: dict[str, Any] = {
        "role": "system" if role == "developer" else role,
        "content": _read_content(f"{name}.content", content, allowance),
    }
    for field in ("name", "tool_call_id", "reasoning_content"):
        if message.get(field) is not None:
            plain[field] = check_text(f"{name}.{field}", message[field])
    if message.get("tool_calls"):
        plain["tool_calls"] = _read_calls(f"{name}.tool_calls", message["tool_calls"], allowance)
    return plain


def _read_content(name: str, content: object, allowance: Allowance) -> str | list[str | ImagePart]:
    """Texts that follow each other become lines of one. Nothing is put beside an image."""
    if not isinstance(content, list | tuple):
        return check_text(name, content)
    parts = []
    for index, part in enumerate(content):
        allowance.pause()
        parts.append(_read_part(f"{name}[{index}]", part))
    if len(parts) > 1:  # Joining a single one makes no copy.
        allowance.reserve(4 * sum(len(part) + 3 for part in parts if isinstance(part, str)))
    joined: list[Any] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        listed: list[Any] = list(run)
        joined += ["\n".join(listed)] if is_text else listed
    return joined if any(isinstance(part, ImagePart) for part in joined) else "".join(joined)


def _read_part(name: str, part: object) -> str | ImagePart:
    if image := find_image(name, part):
        return image
    if not isinstance(part, Mapping):
        return check_text(name, part)
    kind = part.get("type", "text")
    if kind not in ("text", "refusal"):
        complaint = f"{name} has type {describe(kind)}; only text and images are supported"
        raise InvalidRequestError(complaint, name)
    return check_text(f"{name}.{kind}", part.get(kind))


def _read_calls(name: str, calls: object, allowance: Allowance) -> Sequence[dict[str, Any]]:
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
        allowance.reserve(VALUE_BYTES * 4)
        call_id = check_text(f"{field}.id", call.get("id") or "")
        plain.append({"id": call_id, "type": "function", "function": checked})
    return plain
