"""Finds the types of each tool's parameters, for formats in which "1" and 1 look the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from triolet._protocol import JSON_TYPES, Allowance, follow_reference
from triolet.runtime._input._constraints import read_tools

# By tool, and then by parameter. An integer counts as a number.
ParameterTypes: TypeAlias = Mapping[str, Mapping[str, frozenset[str]]]

MAX_BRANCHES = 64  # Looked at for one schema, since references can lead in a circle.
ENTRY_BYTES = 128

_TYPE_NAMES = {name: name for name in JSON_TYPES.values()} | {"integer": "number"}


def read_parameter_types(options: Mapping[str, Any], allowance: Allowance) -> ParameterTypes:
    found: dict[str, dict[str, frozenset[str]]] = {}
    shared: dict[frozenset[str], frozenset[str]] = {}
    for tool in read_tools(options):
        root, types = tool["parameters"], found.setdefault(tool["name"], {})
        for branch in _branches(root, root):
            properties = branch.get("properties")
            for key, schema in properties.items() if isinstance(properties, Mapping) else ():
                allowance.pause()
                allowance.reserve(ENTRY_BYTES)
                kinds = frozenset(kind for each in _branches(schema, root) for kind in _types(each))
                kinds |= types.get(key, frozenset())
                types[key] = shared.setdefault(kinds, kinds)
    return found


def types_size(types: ParameterTypes) -> int:
    return sum(ENTRY_BYTES + 4 * len(str(key)) for each in types.values() for key in each)


def _branches(schema: object, root: object) -> Iterator[Mapping[str, Any]]:
    """Yield a schema, and those that it refers to or is a combination of."""
    waiting = [schema]
    for each in waiting:  # The list grows meanwhile.
        if isinstance(each, Mapping):
            yield each
            more = [follow_reference(each["$ref"], root)] if "$ref" in each else []
            for keyword in ("anyOf", "oneOf", "allOf"):
                more += _listed(each.get(keyword, []))
            waiting += more[: MAX_BRANCHES - len(waiting)]


def _types(schema: Mapping[str, Any]) -> Iterator[str]:
    named = _listed(schema.get("type", []))
    yield from filter(None, (_TYPE_NAMES.get(str(each).lower()) for each in named))
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum", []))
    yield from filter(None, (JSON_TYPES.get(type(each)) for each in values))
    if schema.get("nullable") is True:
        yield "null"


def _listed(value: object) -> list[object]:
    return list(value[:MAX_BRANCHES]) if isinstance(value, list | tuple) else [value]
