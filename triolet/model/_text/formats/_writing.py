"""Writes calls in a format, for a template that would not write them itself."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from triolet._protocol import CallFormat, ParameterFormat, fill


def write_calls(form: CallFormat, functions: Iterable[Mapping[str, Any]]) -> str:
    """Each function has a ``name``, and its ``arguments`` as an object."""
    calls = [
        _call(form, each["name"], _arguments(form.parameters, each["arguments"]))
        for each in functions
    ]
    return form.before + (form.between or "").join(calls) + form.after


def write_outline(form: CallFormat) -> str:
    """Show the form of a call. It is not a valid one, since small models copy an example."""
    arguments = "<arguments as a JSON object>"
    if form.parameters:
        arguments = _arguments(form.parameters, {"<parameter name>": "<value>"})
    return form.before + _call(form, "<tool name>", arguments) + form.after


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call(form: CallFormat, name: str, arguments: str) -> str:
    return fill(form.head, name) + arguments + fill(form.tail, name) + form.closer


def _arguments(form: ParameterFormat | None, arguments: Mapping[str, Any]) -> str:
    if form is None:
        return dump(arguments)
    written = []
    for key, value in arguments.items():
        is_string = isinstance(value, str)
        text = form.quote + value + form.quote if is_string and form.quote != '"' else dump(value)
        key_closer = form.key_closers["string" if is_string else "object"]
        written.append(form.key_opener + key + key_closer + text + fill(form.value_closer, key))
    return form.separator.join(written)
