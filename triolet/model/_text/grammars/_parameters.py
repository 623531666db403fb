"""Turns a tool's schema into a grammar, for formats in which arguments are not one JSON object.

The library enforces any value that is written as JSON. What is left to do here is the row of
arguments, strings that have no quotes, and the lists and objects of a format with its own quotes.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from triolet._checks import describe
from triolet._errors import InvalidRequestError
from triolet._protocol import JSON_TYPES, KEY, ParameterFormat, fill, follow_reference
from triolet.model._text.grammars._lark import (
    ANY,
    GrammarWriter,
    either,
    is_lenient,
    literal,
    regex,
    written,
)

Schema = Mapping[str, Any]

MAX_BRANCHES = 256  # Of one schema, since references can lead in a circle.

_UNSUPPORTED = frozenset(
    {"allOf", "not", "if", "patternProperties", "propertyNames", "dependentRequired"}
    | {"dependentSchemas", "minProperties", "maxProperties", "prefixItems", "contains"}
    | {"uniqueItems", "unevaluatedProperties", "unevaluatedItems"}
)
_STRING_KEYWORDS = frozenset({"minLength", "maxLength", "pattern", "format"})
_PYTHON_VALUES = {
    "string": r"/'([^'\\]|\\.)*'/",
    "boolean": '("True" | "False")',
    "null": '"None"',
}
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P(([0-9]+[YMWD])+(T([0-9]+[HMS])+)?|T([0-9]+[HMS])+)",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "ipv6": "([0-9a-fA-F]{1,4}:){7}[0-9a-fA-F]{1,4}",
    "uri": "[a-zA-Z][a-zA-Z0-9+.-]*:[!#-;=?-Z_a-z~]*",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class ParameterGrammar:
    """Writes the grammar of one tool's arguments."""

    def __init__(
        self, writer: GrammarWriter, form: ParameterFormat, name: str, root: Schema
    ) -> None:
        self._writer = writer
        self._format = form
        self._name = name
        self._root = root
        self._is_lenient = is_lenient(root)
        self._value_rules: dict[str, str] = {}

    def arguments(self) -> str:
        """Raises `InvalidRequestError` if the tool is strict, and its schema can't be enforced."""
        try:
            objects = [each for each in self._branches(self._root) if each["type"] == "object"]
            return either(self._members(each, self._argument) for each in objects or [{}])
        except InvalidRequestError:
            raise
        except (TypeError, ValueError, AttributeError, KeyError, RecursionError):
            self._pass_over("a schema that is malformed, too deep or has too many alternatives")
        return ParameterGrammar(self._writer, self._format, self._name, {}).arguments()

    def _pass_over(self, what: str) -> None:
        if not self._is_lenient:
            raise InvalidRequestError(
                f"the strict tool {self._name} has {what}, which can't be enforced in this "
                "model's format of calls; remove that, or set strict to false",
                "tools",
            )

    def _branches(self, schema: object) -> Iterator[Schema]:
        """Yield schemas that each have one ``type``, and that together allow what *schema* does."""
        waiting = [schema]
        for each in waiting:  # The list grows meanwhile.
            if each is False:
                continue
            rest = dict(each) if isinstance(each, Mapping) else {}
            if "$ref" in rest:
                if (target := follow_reference(rest.pop("$ref"), self._root)) is None:
                    self._pass_over("a $ref that leads nowhere")
                options = [target]
            elif len(rest.get("allOf", ())) == 1:
                options = rest.pop("allOf")
            elif "anyOf" in rest or "oneOf" in rest:
                options = rest.pop("anyOf" if "anyOf" in rest else "oneOf")
            else:
                for branch in _by_type(rest):
                    self._writer.charge(json.dumps(branch))
                    yield branch
                continue
            if len(waiting) + len(options) > MAX_BRANCHES:
                raise ValueError("too many branches")
            waiting += (_merged(rest, option) for option in options)

    def _members(self, schema: Schema, member: Callable[[str | None, object], str]) -> str:
        """Return the grammar of an object's members, each of which *member* writes."""
        for keyword in sorted(schema.keys() & _UNSUPPORTED):
            self._pass_over(keyword)
        writer, separator = self._writer, literal(self._format.separator)
        required = set(schema.get("required", ()))
        properties = dict.fromkeys(sorted(required), True) | dict(schema.get("properties", {}))
        order = dict.fromkeys([*schema.get("properties", ()), *properties])
        if not properties and schema.get("additionalProperties") is not False:
            any_member = writer.rule(member(None, schema.get("additionalProperties")))
            return writer.rule(f"({any_member} ({separator} {any_member})*)?")
        # From the last key backwards: the rest of the row if it has begun, and if it has not.
        begun = not_begun = '""'
        for key in reversed(sorted(order, key=str.lower) if self._format.sorts_keys else order):
            if properties[key] is False and key not in required:
                continue
            this, is_optional = writer.rule(member(key, properties[key])), key not in required
            not_begun = writer.rule(f"{this} {begun}" + f" | {not_begun}" * is_optional)
            begun = writer.rule(f"({separator} {this}){'?' * is_optional} {begun}")
        return not_begun

    def _argument(self, key: str | None, schema: object) -> str:
        form = self._format
        closer = written(form.value_closer, key)
        if form.quote:
            opener = written((form.key_opener, KEY, form.key_closers["string"]), key)
            return f"{opener} {self._quoted_value(schema)} {closer}"
        alternatives = []
        for branch in self._branches(schema):
            kind = "number" if branch["type"] == "integer" else branch["type"]
            opener = written((form.key_opener, KEY, form.key_closers[kind]), key)
            self._writer.charge(opener + closer)
            if kind != "string":
                alternatives.append(f"{opener} {self._json(branch)} {closer}")
            elif key is not None or KEY not in form.value_closer:
                string = self._string(branch, fill(form.value_closer, key or ""))
                alternatives.append(f"{opener} {string}")
            else:  # The closer repeats a key that is not known here.
                start = form.value_closer.index(KEY)
                string = self._string(branch, fill(form.value_closer[:start], ""))
                alternatives.append(f"{opener} {string} {written(form.value_closer[start:])}")
        return either(alternatives)

    def _quoted_value(self, schema: object) -> str:
        if self._format.quote in "\"'":
            return either(self._python_values(schema))
        key = json.dumps(schema) if isinstance(schema, Mapping) else "{}"
        if key not in self._value_rules:
            self._value_rules[key] = name = self._writer.new_name()
            body = '""'  # The rule must exist, even if an error leaves it unused.
            try:
                body = either(map(self._own_notation, self._branches(schema)))
            finally:
                self._writer.define(name, body)
        return self._value_rules[key]

    def _python_values(self, schema: object) -> Iterator[str]:
        """JSON is understood anywhere, and Python's own spellings are allowed for simple values."""
        for branch in self._branches(schema):
            yield self._json(branch)
            if "enum" in branch:
                simple = (each for each in branch["enum"] if not isinstance(each, list | dict))
                yield from (literal(repr(each)) for each in simple if "\\" not in repr(each))
            elif branch["type"] in _PYTHON_VALUES and not branch.keys() & _STRING_KEYWORDS:
                yield _PYTHON_VALUES[branch["type"]]

    def _own_notation(self, schema: Schema) -> str:
        """Return a value in a notation like JSON's, but with its own quotes and with bare keys."""
        quote, comma = self._format.quote, literal(self._format.separator)
        if "enum" in schema:
            return either(literal(self._write(value)) for value in schema["enum"])
        if schema["type"] == "string":
            return f"{literal(quote)} {self._string(schema, quote)}"
        if schema["type"] == "object":
            return f'"{{" {self._members(schema, self._argument)} "}}"'
        if schema["type"] != "array":
            return self._json(schema)
        for keyword in sorted(schema.keys() & _UNSUPPORTED):
            self._pass_over(keyword)
        item = self._quoted_value(schema.get("items"))
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        counts = f"{max(0, least - 1)},{'' if most is None else int(most) - 1}"
        return f'"[" ({item} ({comma} {item}){{{counts}}}){"?" * (least == 0)} "]"'

    def _write(self, value: object) -> str:
        form = self._format
        if isinstance(value, str):
            return form.quote + value + form.quote
        if isinstance(value, list):
            return f"[{form.separator.join(map(self._write, value))}]"
        if isinstance(value, dict):
            members = (k + form.key_closers["string"] + self._write(v) for k, v in value.items())
            return f"{{{form.separator.join(members)}}}"
        return json.dumps(value)

    def _string(self, schema: Schema, closer: str) -> str:
        """Return a string with nothing escaped in it, and the *closer* that ends it."""
        if "enum" in schema:
            return either(literal(value + closer) for value in schema["enum"])
        marker, patterns = closer.strip(), list(self._patterns(schema))
        if not patterns:
            return f"{self._writer.through(marker)} {literal(closer.partition(marker)[2])}"
        free = f"({ANY} & ~({ANY} {literal(marker)} {ANY}))"

        def grammar(*patterns: str) -> dict[str, str]:
            text = " & ".join([*patterns, free])
            return {"lark_grammar": f"start: TEXT\nTEXT: ({text}) {literal(closer)}"}

        or_else = {"or_else": grammar()} if self._is_lenient else {}
        return self._writer.part(**grammar(*patterns), **or_else)

    def _patterns(self, schema: Schema) -> Iterator[str]:
        if "minLength" in schema or "maxLength" in schema:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            yield f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/"
        if pattern := schema.get("pattern"):  # It may match anywhere, unless it is anchored.
            start, end = pattern.startswith("^"), pattern.endswith("$") and pattern[-2:] != r"\$"
            body = regex(pattern[start : len(pattern) - end] or "()")
            yield f"({'' if start else ANY} {body} {'' if end else ANY})"
        if (name := schema.get("format")) in _FORMATS:
            yield regex(_FORMATS[name])
        elif name is not None:
            self._pass_over(f"the format {describe(name)}")

    def _json(self, schema: Schema) -> str:
        """Return a value as JSON. Its references need the root, which becomes a definition."""
        if '"$ref"' in json.dumps(schema):
            text = json.dumps({"value": schema, "root": self._root})
            self._writer.charge(text)
            definitions = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
            schema = {"$ref": "#/$defs/value", "$defs": definitions}
        return self._writer.json(schema, is_lenient=self._is_lenient)


def _merged(schema: dict[str, Any], other: object) -> object:
    """Combine a schema with one that it refers to, or with one of its alternatives."""
    if not isinstance(other, Mapping):
        return other is not False and schema
    merged = {**schema, **other}
    if "properties" in schema and "properties" in other:
        merged["properties"] = {**schema["properties"], **other["properties"]}
    if "required" in schema and "required" in other:
        merged["required"] = [*schema["required"], *other["required"]]
    return merged


def _by_type(schema: dict[str, Any]) -> Iterator[Schema]:
    """Split a schema that allows several types. A ``const`` becomes an ``enum`` of one."""
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    given = schema.get("type", dict.fromkeys(JSON_TYPES.values()))
    for kind in [given] if isinstance(given, str) else given:
        broad = "number" if kind == "integer" else kind
        if broad not in JSON_TYPES.values():
            raise ValueError("not a type")
        branch = {**schema, "type": kind}
        if "enum" in schema:
            branch["enum"] = [v for v in schema["enum"] if JSON_TYPES[type(v)] == broad]
        if branch.get("enum", True):
            yield branch
