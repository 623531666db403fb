"""Reads tool calls, and passes them on in pieces that always add up to valid JSON.

A call is *announced* with its first whole argument, and every other argument follows once it is
whole. If the text breaks off before that, there was no call. If it does so later, the call is
closed without the unfinished argument, so that no client ever acts on half a value.
"""

from __future__ import annotations

import json
import random
import re
import string
from collections.abc import Mapping
from contextlib import suppress

import attrs

from triolet._protocol import NAME, CallFormat, Pattern, Slot, fill
from triolet.runtime._output._cursor import Cursor, MismatchError, Reading
from triolet.runtime._output._literals import LiteralReader, as_json, parse_literal
from triolet.runtime._output._parameters import ParameterReader
from triolet.runtime._output._values import ToolCall

MAX_SLOT_LENGTH = 128

_NAME_END = re.compile(r"[^\w.:-]", re.ASCII)
_NOT_BETWEEN_OBJECTS = re.compile(r"[^\s,;\]]")
_ARGUMENTS_KEYS = ("arguments", "parameters")  # Models mix these up.


@attrs.frozen
class CallableTools:
    """Says which tools a reply may call, and how often."""

    names: frozenset[str]
    parameter_types: Mapping[str, Mapping[str, frozenset[str]]]  # By tool, then by parameter.
    max_calls: int


@attrs.define
class CallLog:
    """Counts a reply's calls, and collects their pieces until they are taken."""

    _seed: int
    num_announced: int = 0
    num_whole: int = 0
    open_call: ToolCall | None = None
    _pieces: dict[int, ToolCall] = attrs.field(factory=dict)

    def add_argument(self, name: str, key: str, value: str) -> None:
        self._add(name, f"{', ' if self.open_call else '{'}{as_json(key)}: {value}")

    def close(self, name: str, *, is_whole: bool) -> None:
        self._add(name, "}" if self.open_call else "{}")
        self.open_call = None
        self.num_whole += is_whole

    def take(self) -> tuple[ToolCall, ...]:
        pieces, self._pieces = tuple(self._pieces.values()), {}
        return pieces

    def _add(self, name: str, text: str) -> None:
        if self.open_call is None:
            # Mistral's templates insist on nine letters or digits. A continuation makes the same.
            rng = random.Random(self._seed + self.num_announced)
            call_id = "".join(rng.choices(string.ascii_letters + string.digits, k=9))
            self.open_call = ToolCall(self.num_announced, call_id, name, "")
            self.num_announced += 1
        piece = self._pieces.get(self.open_call.index, self.open_call)
        self._pieces[piece.index] = attrs.evolve(piece, arguments=piece.arguments + text)


class CallReader:
    """Reads calls at a cursor. Whatever it passes on, it takes from the cursor."""

    def __init__(
        self, cursor: Cursor, form: CallFormat, tools: CallableTools, log: CallLog
    ) -> None:
        self._cursor = cursor
        self._format = form
        self._tools = tools
        self._log = log
        self._literals = LiteralReader(cursor)

    def calls(self) -> Reading[bool]:
        """Read all the calls that follow an opener, and return whether there was one.

        If not, the cursor stays where the text turned out to be something else.
        """
        cursor, form, log = self._cursor, self._format, self._log
        if form.object_keys:
            yield from cursor.accept("[")
        num_before = log.num_announced
        while (yield from self._call()):
            yield from cursor.accept(form.closer, may_be_cut=True)
            cursor.take()
            if form.after.strip() and (yield from cursor.accept(form.after, may_be_cut=True)):
                cursor.take()
                break
            if form.between is not None and (yield from cursor.accept(form.between)):
                continue
            if not form.object_keys:
                break
            yield from cursor.read_until(_NOT_BETWEEN_OBJECTS)
            cursor.take()
        if log.num_announced == num_before:
            return False
        cursor.position = 0  # What follows the last argument that was passed on is text.
        return True

    def _call(self) -> Reading[bool]:
        """Return whether a whole call came next."""
        if self._log.num_whole == self._tools.max_calls:
            return False
        try:
            yield from self._as_object() if self._format.object_keys else self._in_order()
        except MismatchError:
            if self._log.open_call:
                self._log.close(self._log.open_call.name, is_whole=False)
            return False
        return True

    def _in_order(self) -> Reading[None]:
        form = self._format
        name = yield from self._pattern(form.head)
        if form.parameters is None:
            yield from self._json_arguments(name)
            self._log.close(name, is_whole=True)
            with suppress(MismatchError):
                yield from self._pattern(form.tail)
            return
        yield from ParameterReader(self._cursor, form.parameters).arguments(
            fill(form.tail, name),
            self._tools.parameter_types.get(name, {}),
            lambda key, value: self._add_argument(name, key, value),
        )
        self._log.close(name, is_whole=True)

    def _as_object(self) -> Reading[None]:
        """Read a call that is one JSON object, with its name before or after its arguments."""
        assert self._format.object_keys
        name_key, arguments_key = self._format.object_keys
        known_keys = {"type", "id", *re.findall(r'"(\w+)"', fill(self._format.head, ""))}
        name = early_arguments = ""
        has_arguments = has_other_keys = False

        def read_member(key: str) -> Reading[None]:
            nonlocal name, early_arguments, has_arguments, has_other_keys
            is_arguments = key in (arguments_key, *_ARGUMENTS_KEYS) and not has_arguments
            if is_arguments and name:
                yield from self._json_arguments(name)
                has_arguments = True
                return
            value = yield from self._literals.value()
            if is_arguments:
                early_arguments, has_arguments = _as_object(value), True
            elif key == name_key and not name:
                name = self._declared(json.loads(value))
            else:
                has_other_keys |= key not in known_keys

        try:
            yield from self._literals.members(read_member)
        except MismatchError:
            if not (name and has_arguments):  # Models often forget the last brace.
                raise
        if not name or (has_other_keys and not has_arguments):
            raise MismatchError
        self._add_all(name, early_arguments or "{}")
        self._log.close(name, is_whole=True)

    def _json_arguments(self, name: str) -> Reading[None]:
        def read_argument(key: str) -> Reading[None]:
            self._add_argument(name, key, (yield from self._literals.value()))

        if (yield from self._cursor.skip_space()) == "{":
            yield from self._literals.members(read_argument)
        else:
            self._add_all(name, _as_object((yield from self._literals.value())))

    def _add_all(self, name: str, arguments: str) -> None:
        for key, value in json.loads(arguments).items():
            self._add_argument(name, key, json.dumps(value, ensure_ascii=False))

    def _add_argument(self, name: str, key: str, value: str) -> None:
        self._log.add_argument(name, key, value)
        self._cursor.take()

    def _pattern(self, pattern: Pattern) -> Reading[str]:
        """Read a pattern, and return the tool's name if it has one."""
        cursor, name, is_after_slot = self._cursor, "", False
        for index, piece in enumerate(pattern):
            if piece == NAME:
                name = yield from self._name(fill(pattern[index + 1 :], ""))
            elif isinstance(piece, str):
                last = cursor.position + MAX_SLOT_LENGTH * is_after_slot
                while not (yield from cursor.accept(piece)):
                    if cursor.position >= last or not (yield from cursor.peek()):
                        raise MismatchError
                    cursor.position += 1
            is_after_slot = isinstance(piece, Slot) and piece != NAME
        return name

    def _name(self, following: str) -> Reading[str]:
        cursor = self._cursor
        yield from cursor.skip_space()
        start = cursor.position
        name = yield from cursor.read_until(_NAME_END)
        if following.startswith(":"):  # A name may have colons of its own.
            name = name.rpartition(":")[0]
        cursor.position = start + len(name)
        return self._declared(name)

    def _declared(self, name: object) -> str:
        if not (isinstance(name, str) and name in self._tools.names):
            raise MismatchError
        return name


def _as_object(value: str) -> str:
    """Return arguments as a JSON object. Models also write null, or JSON inside a string."""
    if value.startswith('"'):
        value = parse_literal(json.loads(value).strip() or "{}") or value
    if value != "null" and not value.startswith("{"):
        raise MismatchError
    return "{}" if value == "null" else value
