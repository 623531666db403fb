"""Sorts a reply's text into thought, answer and tool calls, as it arrives.

It reads one character at a time, so the result can't depend on where the text was cut. What looks
like a call, but is not one of a declared tool, stays text.
"""

from __future__ import annotations

import json
import random
import string
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import attrs

from triolet._protocol import THOUGHT_CLOSER, THOUGHT_OPENER, CallFormat
from triolet.runtime._output._values import ToolCall

_ARGUMENTS_KEYS = ("arguments", "parameters")
_AROUND_CALLS = frozenset(" \t\r\n,;[]")


class Parsed(NamedTuple):
    """What some more of a reply has added to its answer, its thought and its calls."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class MarkupParser:
    """Gives each character to one ``_in_*`` method. Text that is still undecided is ``_held``."""

    def __init__(
        self,
        call_format: CallFormat,
        tool_names: frozenset[str],
        *,
        max_calls: int,
        may_think: bool,
        in_thought: bool,
        seed: int,
    ) -> None:
        self._format = call_format
        self._tool_names = tool_names
        self._max_calls = max_calls
        self._may_think = may_think
        self._seed = seed
        # Not a bound method, which would be a reference cycle.
        self._state: Callable[[MarkupParser, str], None] = (
            MarkupParser._in_thought if in_thought else MarkupParser._in_opening
        )
        self._held = ""
        self._trims = in_thought  # Whether white space here only pads some markup.
        self._object = _CallObject()
        self._call: ToolCall | None = None
        self._num_begun = self._num_whole = 0
        self._text = self._reasoning = ""
        self._pieces: dict[int, ToolCall] = {}

    @property
    def has_whole_calls(self) -> bool:
        return 0 < self._num_whole == self._num_begun

    @property
    def has_all_calls(self) -> bool:
        return self._num_whole == self._max_calls

    def feed(self, text: str, *, last: bool = False) -> Parsed:
        for character in text:
            if not self.has_all_calls:
                self._state(self, character)
        if last:
            self._flush()
        parsed = Parsed(self._text, self._reasoning, tuple(self._pieces.values()))
        self._text, self._reasoning, self._pieces = "", "", {}
        return parsed

    def _in_opening(self, character: str) -> None:
        self._held += character
        seen = self._held.lstrip()
        if self._may_think and seen == THOUGHT_OPENER:
            self._held, self._trims, self._state = "", True, MarkupParser._in_thought
        elif self._tool_names and self._format.is_bare and seen == "{":
            self._begin_object()
        elif seen and not (self._may_think and THOUGHT_OPENER.startswith(seen)):
            held, self._held, self._state = self._held, "", MarkupParser._in_text
            for each in held:
                self._state(self, each)

    def _in_thought(self, character: str) -> None:
        self._reasoning += self._release(character, THOUGHT_CLOSER)
        if self._held.endswith(THOUGHT_CLOSER):
            self._held, self._trims, self._may_think = "", True, False
            self._state = MarkupParser._in_opening

    def _in_text(self, character: str) -> None:
        opener = self._format.opener if self._tool_names else None
        self._text += self._release(character, opener)
        if opener and self._held.endswith(opener):
            self._state = MarkupParser._in_calls

    def _in_calls(self, character: str) -> None:
        """After an opener or a call. Markup is held until it turns out to be around a call."""
        closer, follows_call = self._format.closer, self._call is not None
        self._held += character
        rest = self._held.lstrip("".join(_AROUND_CALLS))
        if character == "{" and (rest == "{" or not follows_call):
            self._begin_object()
        elif follows_call and closer and closer.startswith(rest) and rest:
            if rest == closer:
                self._held, self._call, self._trims = "", None, True
                self._state = MarkupParser._in_text
        elif follows_call and rest:
            self._held, self._call, self._trims = "", None, True
            self._state = MarkupParser._in_text
            for each in rest:
                self._state(self, each)
        elif character not in _AROUND_CALLS:
            self._give_up()

    def _in_object(self, character: str) -> None:
        found = self._object
        found.feed(character)
        if self._call is None:
            self._held += character
            if found.name in self._tool_names and found.has_arguments:
                self._held, self._call = "", self._new_call(found.name)
                self._add_arguments("")
            elif found.is_over or not (found.name is None or found.name in self._tool_names):
                self._give_up()
                return
        if self._call is not None:
            if piece := found.take_arguments():
                self._add_arguments(piece)
            if found.is_over:
                self._num_whole += 1
                self._state = MarkupParser._in_calls
                if character != "}":
                    self._in_calls(character)

    def _begin_object(self) -> None:
        self._object, self._call, self._state = _CallObject(), None, MarkupParser._in_object

    def _new_call(self, name: str) -> ToolCall:
        # Mistral's templates insist on nine letters or digits. A continuation makes the same id.
        rng = random.Random(self._seed + self._num_begun)
        self._num_begun += 1
        call_id = "".join(rng.choices(string.ascii_letters + string.digits, k=9))
        return ToolCall(self._num_begun - 1, call_id, name, "")

    def _add_arguments(self, text: str) -> None:
        assert self._call is not None
        piece = self._pieces.get(self._call.index, self._call)
        self._pieces[piece.index] = attrs.evolve(piece, arguments=piece.arguments + text)

    def _release(self, character: str, marker: str | None) -> str:
        """Take a character; return all but the start of *marker* and the space before it."""
        if self._trims and character.isspace():
            return ""
        self._trims = False
        text = self._held + character
        end = len(text)
        if marker is not None:
            starts = range(max(0, len(text) - len(marker)), len(text) + 1)
            end = len(text[: next(i for i in starts if marker.startswith(text[i:]))].rstrip())
        self._held = text[end:]
        return text[:end]

    def _give_up(self) -> None:
        self._text += self._held.lstrip() if self._trims else self._held
        self._held, self._trims, self._state = "", False, MarkupParser._in_text

    def _flush(self) -> None:
        if self._state is MarkupParser._in_thought:
            self._reasoning += self._held.rstrip()
        elif self._call is None:
            self._give_up()


class _CallObject:
    """Follows a JSON object from after its brace, far enough to find its name and arguments."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.has_arguments = self.is_over = False
        self._depth = 1
        self._in_string = self._is_escaped = self._in_arguments = self._has_other_keys = False
        self._token = ""  # The key or value so far, unless it is the arguments' object.
        self._key: object = None
        self._arguments = ""

    def take_arguments(self) -> str:
        piece, self._arguments = self._arguments, ""
        return piece

    def feed(self, character: str) -> None:
        is_inside = self._depth > 1
        if self._in_string:
            self._in_string = self._is_escaped or character != '"'
            self._is_escaped = not self._is_escaped and character == "\\"
        elif character == '"':
            self._in_string = True
        elif character == "<":  # The closer, after too few braces.
            self.is_over = True
            return
        elif self._depth == 1 and character in ":,}":
            self._end_token(character)
            return
        else:
            self._depth += (character in "{[") - (is_inside and character in "}]")
        if self._in_arguments and (is_inside or self._depth > 1):
            self._arguments += character
            self.has_arguments = True
        else:
            self._token += character

    def _end_token(self, separator: str) -> None:
        value = None
        with suppress(ValueError, RecursionError):
            value = json.loads(self._token)
        if separator == ":":
            self._has_other_keys |= value not in ("name", "type", "id", *_ARGUMENTS_KEYS)
        elif self._key == "name" and self.name is None and isinstance(value, str):
            self.name = value
        elif self._in_arguments and value and isinstance(value, str):  # JSON inside a string.
            self._arguments, self.has_arguments = value.encode(errors="replace").decode(), True
        self._key, self._token = value if separator == ":" else None, ""
        self._in_arguments = self._key in _ARGUMENTS_KEYS and not self.has_arguments
        self.is_over = separator == "}"
        if self.is_over and not (self.has_arguments or self._has_other_keys):
            self._arguments, self.has_arguments = "{}", True
