"""Reading a body. Only its shape is checked here; the runtime checks the values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from triolet import InvalidRequestError
from triolet.http._routes._replies import Call

Body = dict[str, Any]

# Options that every dialect takes under the runtime's own names.
_COMMON = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "stop",
    "ignore_eos",
    "cache_salt",
    "timeout",
    "chat_template_kwargs",
)


def start_call(prompt: object, body: Body, names: Mapping[str, str]) -> Call:
    """Take the common options, and *names*: fields, each with the option that it sets."""
    call = Call(
        prompt, {name: body[name] for name in _COMMON if name in body}, switch(body, "stream"), {}
    )
    for field, option in names.items():
        if field in body:
            set_option(call, option, body[field], field)
    return call


def set_option(call: Call, option: str, value: object, field: str) -> None:
    if option == "json_schema" and option in call.options:
        raise InvalidRequestError(
            f"{field} can't be used together with {call.aliases[option]}", field
        )
    call.options[option] = value
    call.aliases[option] = field


def name_sources(call: Call) -> None:
    """Have errors name the client's field that each translated message came from."""
    for index, message in enumerate(call.prompt):
        call.aliases[f"messages[{index}]"] = message["source"]


def set_thinking(call: Call, thinks: bool) -> None:
    """By the variable that Qwen3's and SmolLM3's templates read."""
    variables = an_object(call.options, "chat_template_kwargs")
    call.options["chat_template_kwargs"] = {"enable_thinking": thinks} | variables


def set_format(call: Call, kind: object, schema: object, field: str) -> None:
    if kind == "json_schema" and schema is None:
        raise InvalidRequestError(f"{field} of type json_schema needs a schema", field)
    if kind in ("json_schema", "json_object"):
        set_option(call, "json_schema", {"type": "object"} if schema is None else schema, field)
    elif kind != "text":
        raise InvalidRequestError(f"{field}.type must be text, json_object or json_schema", field)


def refuse(body: Body, unsupported: Mapping[str, tuple[object, ...]]) -> None:
    """Refuse a field that would change the answer, unless it has one of its harmless values."""
    for name in body.keys() & unsupported:
        if body[name] not in unsupported[name]:
            raise InvalidRequestError(f"{name} is not supported; leave it out", name)


def switch(fields: Body, name: str, default: bool = False) -> bool:
    value = fields.get(name)
    if value is not None and not isinstance(value, bool):
        raise InvalidRequestError(f"{name} must be true or false", name)
    return default if value is None else value


def an_object(fields: Body, name: str) -> Body:
    value = fields.get(name)
    if value is not None and not isinstance(value, dict):
        raise InvalidRequestError(f"{name} must be an object", name)
    return {key: each for key, each in (value or {}).items() if each is not None}


def objects(value: object, name: str) -> Iterator[tuple[str, Body]]:
    """Each object of a list, with its name for errors."""
    if not isinstance(value, list):
        raise InvalidRequestError(f"{name} must be a list", name)
    for index, each in enumerate(value):
        if not isinstance(each, dict):
            raise InvalidRequestError(f"{name}[{index}] must be an object", f"{name}[{index}]")
        yield f"{name}[{index}]", each


def text_of(content: object, name: str, kinds: tuple[str, ...]) -> str:
    """Join content that is a string, or a list of parts of these kinds."""
    if isinstance(content, str):
        return content
    texts = []
    for field, part in objects(content, name):
        if part.get("type") not in kinds or not isinstance(part.get("text"), str):
            raise InvalidRequestError(f"{field} is not text, and only text is supported", field)
        texts.append(part["text"])
    return "\n".join(texts)
