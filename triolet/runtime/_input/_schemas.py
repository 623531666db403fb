"""Turns Python's types and functions into JSON schemas, and JSON text back into their values.

pydantic does the work. msgspec takes what it refuses: attrs classes, and Python 3.11's `TypedDict`.
The libraries are imported when they are first needed, which a server never does.
"""

from __future__ import annotations

import functools
import inspect
import json
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, NotRequired

import attrs

_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


def is_type(value: object) -> bool:
    """Whether it is a class, or an annotation such as ``list[City]``."""
    return isinstance(value, type) or typing.get_origin(value) is not None


def type_schema(kind: Any) -> dict[str, Any]:
    """The schema of a type, in which objects have only the fields that their classes list."""
    schema = _converter(kind).make_schema()
    definitions = schema.pop("$defs", {})
    if reference := schema.pop("$ref", None):  # Templates look for the properties at the top.
        name = reference.removeprefix("#/$defs/")
        is_recursive = json.dumps(reference) in json.dumps(definitions)
        schema |= definitions[name] if is_recursive else definitions.pop(name)
    for part in schema, *definitions.values():
        if "properties" in part:
            part.setdefault("additionalProperties", False)
        for titled in part, *part.get("properties", {}).values():
            titled.pop("title", None)  # It only repeats a name, and a prompt would pay for that.
    return schema | {"$defs": definitions} if definitions else schema


def function_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """A tool in OpenAI's shape, from a function's name, annotations and docstring."""
    import docstring_parser

    named = _without_partial(function)
    docstring = docstring_parser.parse(inspect.getdoc(named) or "")
    parameters = type_schema(arguments_type(function))
    parameters.pop("description", None)
    for each in docstring.params:
        if each.description and each.arg_name in parameters["properties"]:
            parameters["properties"][each.arg_name].setdefault("description", each.description)
    description = (docstring.description or "").strip()
    return {
        "type": "function",
        "function": {"name": named.__name__, "description": description, "parameters": parameters},
    }


def arguments_type(function: Callable[..., Any]) -> Any:
    """A `TypedDict` of a function's parameters, apart from those that `functools.partial` set."""
    from pydantic.fields import FieldInfo
    from typing_extensions import TypedDict  # pydantic refuses the one of Python 3.11.

    settled = function.keywords if isinstance(function, functools.partial) else {}
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in settled:
            continue
        if parameter.kind not in _BY_NAME:
            raise TypeError(f"its parameter {name} is {parameter.kind.description}")
        if parameter.annotation is parameter.empty:
            raise TypeError(f"its parameter {name} has no annotation")
        annotation = _evaluate(parameter.annotation, function)
        is_required = parameter.default is parameter.empty
        if isinstance(field := parameter.default, FieldInfo):  # As in `city: str = Field(...)`.
            annotation, is_required = Annotated[annotation, field], field.is_required()
        fields[name] = annotation if is_required else NotRequired[annotation]
    return TypedDict("Arguments", fields)  # type: ignore[operator]


def parse(kind: Any, text: str) -> Any:
    """The value of this type that the JSON *text* describes. With `object`, it is plain data.

    Raises:
        ValueError: If the text is not JSON, or doesn't fit the type.
    """
    return json.loads(text) if kind is object else _converter(kind).parse(text)


@attrs.frozen
class _Converter:
    """Holds what one library can do for one type."""

    make_schema: Callable[[], dict[str, Any]]
    parse: Callable[[str], Any]


def _converter(kind: Any) -> _Converter:
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(kind)
    except pydantic.PydanticUserError:
        import msgspec

        decoder = msgspec.json.Decoder(kind)
        return _Converter(lambda: msgspec.json.schema(kind), decoder.decode)
    return _Converter(adapter.json_schema, adapter.validate_json)


def _evaluate(annotation: object, function: Callable[..., Any]) -> Any:
    """Evaluate only this annotation. The function's others may exist for type checkers alone."""
    named = inspect.unwrap(_without_partial(function))
    names = getattr(named, "__globals__", None) or vars(sys.modules[named.__module__])
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    return typing.get_type_hints(holder, names, include_extras=True)["it"]


def _without_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, functools.partial) else function
