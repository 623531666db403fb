"""Reading a body. Only its shape is checked here; the runtime checks the values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, cast

import attrs

from triolet import InvalidRequestError
from triolet._checks import EFFORTS, check_list, check_object, check_switch, describe
from triolet.http._dialects.dialect import TranslatedRequest

Body = dict[str, Any]

_NO_LIMIT = 2**31 - 1  # More tokens than any context holds.
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


@attrs.frozen
class Unsupported:
    """Describes a field that would change the answer, and is refused unless it is harmless."""

    remedy: str = "leave it out"
    harmless: tuple[object, ...] = ()

    def error(self, name: str, value: object) -> InvalidRequestError:
        message = f"{name} is {describe(value)}, which Triolet does not support; {self.remedy}"
        return InvalidRequestError(message, name)


@attrs.frozen(kw_only=True)
class FieldTable:
    """Declares the fields of a route's body. A field that is not in it is ignored.

    ``/openapi.json`` describes the body from this table too.

    Attributes:
        options: Fields whose value goes to the runtime as it is, each with its option's name. If
            two that set one option are sent, the one that is listed later wins.
        translated: Fields that the dialect's own code reads, each with its possible JSON types.
        refused: Fields that are not supported.
        required: Fields that must be sent.
    """

    options: Mapping[str, str] = attrs.field(factory=dict)
    translated: Mapping[str, tuple[type, ...]] = attrs.field(factory=dict)
    refused: Mapping[str, Unsupported] = attrs.field(factory=dict)
    required: tuple[str, ...] = ()

    def __or__(self, other: FieldTable) -> FieldTable:
        return FieldTable(
            options={**self.options, **other.options},
            translated={**self.translated, **other.translated},
            refused={**self.refused, **other.refused},
            required=self.required + other.required,
        )

    def check(self, body: Body) -> None:
        for name, unsupported in self.refused.items():
            if name in body and body[name] not in unsupported.harmless:
                raise unsupported.error(name, body[name])
        for name, types in self.translated.items():
            if name in body and type(body[name]) not in types:
                expected = " or ".join(_TYPE_NAMES[each] for each in types)
                message = f"{name} must be {expected}, not {describe(body[name])}"
                raise InvalidRequestError(message, name)
        for name in self.required:
            if name not in body:
                raise InvalidRequestError(f"{name} is required", name)

    def translate(self, prompt: object, body: Body) -> TranslatedRequest:
        """Begin a request with the options of a body that has been checked."""
        request = TranslatedRequest(prompt, {}, body.get("stream", False), {})
        for field, option in self.options.items():
            if field in body:
                set_option(request, option, body[field], field)
        return request


def own_names(*options: str) -> dict[str, str]:
    """For `FieldTable.options`: fields that are named as the runtime's options are."""
    return {option: option for option in options}


# What every dialect takes.
COMMON = FieldTable(
    options=own_names(
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "seed",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "logit_bias",
        "min_tokens",
        "stop",
        "stop_token_ids",
        "include_stop_str_in_output",
        "ignore_eos",
        "skip_special_tokens",
        "truncate_prompt_tokens",
        "cache_salt",
        "timeout",
        "chat_template_kwargs",
    ),
    translated={"stream": (bool,)},
)


def set_option(request: TranslatedRequest, option: str, value: object, field: str) -> None:
    if option == "json_schema" and option in request.options:
        raise InvalidRequestError(
            f"{field} can't be used together with {request.aliases[option]}", field
        )
    if option == "max_tokens" and value == -1:  # As in LM Studio, llama.cpp and Ollama.
        value = _NO_LIMIT
    if option in ("grammar", "suffix") and value == "":  # Some clients always send them.
        return
    request.options[option] = value
    request.aliases[option] = field


def set_thinking(request: TranslatedRequest, effort: object, field: str) -> None:
    """*effort* is a level, or a switch. Any other word means on, and once off it stays off."""
    if effort is True or (isinstance(effort, str) and effort not in EFFORTS):
        effort = "medium"
    if effort is not None and request.options.get("reasoning_effort") != "none":
        set_option(request, "reasoning_effort", "none" if effort is False else effort, field)


def set_format(request: TranslatedRequest, wanted: Body, field: str) -> None:
    """*wanted* has the format's ``type``, and perhaps a ``schema`` and ``strict``."""
    kind, schema = wanted.get("type"), wanted.get("schema")
    if kind == "json_schema" and schema is None:
        raise InvalidRequestError(f"{field} of type json_schema needs a schema", field)
    if wanted.get("strict") is False and isinstance(schema, dict):
        schema = schema | {"x-guidance": {"lenient": True}}  # Pass over what can't be enforced.
    if kind in ("json_schema", "json_object"):
        set_option(request, "json_schema", {"type": "object"} if schema is None else schema, field)
    elif kind != "text":
        message = f"{field}.type must be text, json_object or json_schema, not {describe(kind)}"
        raise InvalidRequestError(message, field)


def switch(fields: Body, name: str) -> bool:
    """Read an optional field that is true or false."""
    return fields.get(name) is not None and check_switch(name, fields[name])


def an_object(fields: Body, name: str) -> Body:
    """Read an optional field that is an object, and leave out its own fields that are null."""
    value = {} if fields.get(name) is None else check_object(name, fields[name])
    return {key: each for key, each in value.items() if each is not None}


def objects(value: object, name: str) -> Iterator[tuple[str, Body]]:
    """Yield each object of a list, with its name for errors."""
    for index, each in enumerate(check_list(name, value)):
        yield f"{name}[{index}]", cast(Body, check_object(f"{name}[{index}]", each))
