"""Reads arguments that are written one by one, and gives each the type that its tool declares."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping

from triolet._protocol import ParameterFormat, fill
from triolet.runtime._output._cursor import Cursor, MismatchError, Reading
from triolet.runtime._output._literals import (
    MAX_DEPTH,
    LiteralReader,
    as_json,
    parse_literal,
    scalar,
)

MAX_KEY_LENGTH = 256

_CDATA_OPENER, _CDATA_CLOSER = "<![CDATA[", "]]>"
_TYPES_BY_FIRST_LETTER = {'"': "string", "{": "object", "[": "array", "n": "null"}
_TYPES_BY_FIRST_LETTER |= {"t": "boolean", "f": "boolean"}


class ParameterReader:
    """Reads the arguments of one call at a cursor."""

    def __init__(self, cursor: Cursor, form: ParameterFormat) -> None:
        self._cursor = cursor
        self._format = form
        self._key_closers = sorted(set(form.key_closers.values()), key=len, reverse=True)

    def arguments(
        self,
        end: str,
        types: Mapping[str, frozenset[str]],
        add: Callable[[str, str], None],
        depth: int = 0,
    ) -> Reading[None]:
        """Read through the markup *end*, and *add* each key with its value as JSON."""
        cursor, form = self._cursor, self._format
        while not (yield from cursor.accept(end)):
            yield from cursor.expect(form.key_opener)
            key, key_closer = yield from self._key()
            if form.quote:
                value = yield from LiteralReader(cursor, form.quote).value()
                yield from cursor.expect(fill(form.value_closer, key))
            else:
                allowed = self._allowed_types(types.get(key, frozenset()), key_closer)
                value = yield from self._unquoted(key, key_closer, allowed, end, depth)
            add(key, value)
            yield from cursor.accept(form.separator)

    def _key(self) -> Reading[tuple[str, str]]:
        """Return the key, and which of the closers followed it."""
        cursor = self._cursor
        yield from cursor.skip_space()
        start = cursor.position
        while (yield from cursor.peek()) not in ("", "\n", "<", "(", ")"):
            end = cursor.position = cursor.position + 1
            for closer in self._key_closers:
                if (yield from cursor.accept(closer)):
                    return cursor.text[start:end], closer
            if end - start > MAX_KEY_LENGTH:
                break
        raise MismatchError

    def _allowed_types(self, declared: frozenset[str], key_closer: str) -> frozenset[str]:
        """Some formats state the type too, which decides wherever the schema leaves a choice."""
        if len(self._key_closers) == 1:
            return declared
        stated = {kind for kind, each in self._format.key_closers.items() if each == key_closer}
        return declared & stated or declared or frozenset(stated)

    def _unquoted(
        self, key: str, key_closer: str, allowed: frozenset[str], end: str, depth: int
    ) -> Reading[str]:
        cursor, form = self._cursor, self._format
        closer = fill(form.value_closer, key)
        if (
            form.item_key
            and not (yield from cursor.is_before(closer))
            and (yield from cursor.is_before(form.key_opener))
        ):
            return (yield from self._nested(closer, depth + 1))
        start = cursor.position
        while True:  # A closer that nothing of the call's follows is part of the value.
            yield from cursor.read_through(closer.strip())
            if (yield from cursor.is_before(form.separator + form.key_opener)) or (
                yield from cursor.is_before(end)
            ):
                break
        text = cursor.text[start : cursor.position - len(closer.strip())]
        # The format's own white space is no part of the value, but any more of it is.
        text = text.removeprefix(key_closer[len(key_closer.rstrip()) :])
        text = text.removesuffix(closer[: len(closer) - len(closer.lstrip())])
        if form.has_cdata and text.startswith(_CDATA_OPENER) and text.endswith(_CDATA_CLOSER):
            text = text[len(_CDATA_OPENER) : -len(_CDATA_CLOSER)]
        return _typed(text, allowed)

    def _nested(self, closer: str, depth: int) -> Reading[str]:
        if depth > MAX_DEPTH:
            raise MismatchError
        members: list[tuple[str, str]] = []
        yield from self.arguments(closer, {}, lambda *member: members.append(member), depth)
        if all(key == self._format.item_key for key, _ in members):
            return f"[{', '.join(value for _, value in members)}]"
        return f"{{{', '.join(f'{as_json(key)}: {value}' for key, value in members)}}}"


def _typed(text: str, allowed: frozenset[str]) -> str:
    """Return the JSON for a value that has no quotes. If no type is *allowed*, any is."""
    if allowed == {"string"}:
        return as_json(text)
    if allowed and "string" not in allowed:
        if not text.strip() and allowed & {"array", "object"}:
            return "[]" if "array" in allowed else "{}"
        return parse_literal(text) or as_json(text)
    # It may be a string, so it is something else only if it is exactly that.
    value = scalar(text.strip()) or (parse_literal(text) if _is_json(text) else None)
    kind = _TYPES_BY_FIRST_LETTER.get(value[0], "number") if value else "string"
    is_other = kind != "string" and (not allowed or kind in allowed)
    return value if value and is_other else as_json(text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
