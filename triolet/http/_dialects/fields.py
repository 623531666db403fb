"""Reading a body. Only its shape is checked here; the runtime checks the values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, cast

from triolet import InvalidRequestError
from triolet._checks import check_list, check_object, check_switch
from triolet.http._dialects.dialect import TranslatedRequest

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


def translate_options(prompt: object, body: Body, names: Mapping[str, str]) -> TranslatedRequest:
    """Take the common options, and *names*: fields, each with the option that it sets."""
    request = TranslatedRequest(
        prompt, {name: body[name] for name in _COMMON if name in body}, switch(body, "stream"), {}
    )
    for field, option in names.items():
        if field in body:
            set_option(request, option, body[field], field)
    return request


def set_option(request: TranslatedRequest, option: str, value: object, field: str) -> None:
    if option == "json_schema" and option in request.options:
        raise InvalidRequestError(
            f"{field} can't be used together with {request.aliases[option]}", field
        )
    request.options[option] = value
    request.aliases[option] = field


def name_sources(request: TranslatedRequest) -> None:
    """Have errors name the client's field that each translated message came from."""
    for index, message in enumerate(request.prompt):
        request.aliases[f"messages[{index}]"] = message["source"]


def set_thinking(request: TranslatedRequest, thinks: bool) -> None:
    """By the variable that Qwen3's and SmolLM3's templates read."""
    variables = an_object(request.options, "chat_template_kwargs")
    request.options["chat_template_kwargs"] = {"enable_thinking": thinks} | variables


def set_format(request: TranslatedRequest, kind: object, schema: object, field: str) -> None:
    if kind == "json_schema" and schema is None:
        raise InvalidRequestError(f"{field} of type json_schema needs a schema", field)
    if kind in ("json_schema", "json_object"):
        set_option(request, "json_schema", {"type": "object"} if schema is None else schema, field)
    elif kind != "text":
        raise InvalidRequestError(f"{field}.type must be text, json_object or json_schema", field)


def refuse(body: Body, unsupported: Mapping[str, tuple[object, ...]]) -> None:
    """Refuse a field that would change the answer, unless it has one of its harmless values."""
    for name in body.keys() & unsupported:
        if body[name] not in unsupported[name]:
            raise InvalidRequestError(f"{name} is not supported; leave it out", name)


def switch(fields: Body, name: str, default: bool = False) -> bool:
    """Read an optional field that is true or false."""
    return default if fields.get(name) is None else check_switch(name, fields[name])


def an_object(fields: Body, name: str) -> Body:
    """Read an optional field that is an object, and leave out its own fields that are null."""
    value = {} if fields.get(name) is None else check_object(name, fields[name])
    return {key: each for key, each in value.items() if each is not None}


def objects(value: object, name: str) -> Iterator[tuple[str, Body]]:
    """Yield each object of a list, with its name for errors."""
    for index, each in enumerate(check_list(name, value)):
        yield f"{name}[{index}]", cast(Body, check_object(f"{name}[{index}]", each))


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
