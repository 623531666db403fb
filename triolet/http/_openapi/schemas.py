"""Short ways to write JSON Schema."""

from __future__ import annotations

from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]

BOOLEAN: Schema = {"type": "boolean"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
STRING: Schema = {"type": "string"}
OBJECT: Schema = {"type": "object"}


def between(kind: Schema, low: float, high: float) -> Schema:
    return kind | {"minimum": low, "maximum": high}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def or_null(schema: Schema) -> Schema:
    return schema | {"type": [schema["type"], "null"]}


def word(*words: str) -> Schema:
    return STRING | {"enum": list(words)}


def record(optional: Schema | None = None, /, **required: Schema) -> Schema:
    """An object that has the *required* properties, and may have the *optional* ones and others."""
    return OBJECT | {"properties": required | (optional or {}), "required": list(required)}
