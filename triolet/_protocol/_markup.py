"""How a model marks up the thoughts and calls in a reply.

The model's side learns a `ReplyFormat` from the chat template and makes grammars of it, and the
runtime parses replies by it. Its strings are exactly what the model was trained to write, and a
control token in them is spelled out.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import attrs


@attrs.frozen
class Slot:
    """A place in the markup where the text differs from call to call."""

    regex: str  # What a grammar allows there.
    example: str


NAME = Slot(r"[\w.:-]+", "NAME")  # Of the tool.
KEY = Slot(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}", "KEY")  # Of the argument.
CALL_ID = Slot("[A-Za-z0-9_-]{1,40}", "a1b2c3d4e")
COUNTER = Slot("[0-9]{1,4}", "0")

Pattern: TypeAlias = tuple[str | Slot, ...]


def fill(pattern: Pattern, word: str) -> str:
    """Write out a pattern, with *word* as its name or key."""
    return "".join(
        piece if isinstance(piece, str) else word if piece in (NAME, KEY) else piece.example
        for piece in pattern
    )


@attrs.frozen(kw_only=True)
class ParameterFormat:
    """Describes arguments that are written one by one, as in ``<arg=city>Oslo</arg>``.

    Attributes:
        key_closers: For each of JSON's types, the text between a key and a value of that type.
        quote: What encloses a string. If it is empty, only the tool's schema tells "1" from 1.
        item_key: If objects and lists are written as arguments are, the key of a list's items.
        has_cdata: Whether a string may be in XML's ``<![CDATA[...]]>``.
    """

    key_opener: str = ""
    key_closers: Mapping[str, str]
    value_closer: Pattern = ()
    separator: str = ""
    quote: str = ""
    sorts_keys: bool = False
    item_key: str = ""
    has_cdata: bool = False


@attrs.frozen(kw_only=True)
class CallFormat:
    """Describes calls. Two of them are written in this order::

        before  head ARGUMENTS tail closer  between  head ARGUMENTS tail closer  after

    Attributes:
        before: If it is empty, a call can only be at the start of an answer.
        other_befores: Whatever else a model may write in its place.
        joiner: What comes between an answer's text and `before`, if that is not white space.
        between: None if a reply has only one call.
        parameters: None if the arguments are a JSON object.
        object_keys: If the head, arguments and tail make one JSON object, whose members may then
            come in any order: the key of the name, and the key of the arguments.
    """

    before: str = ""
    other_befores: tuple[str, ...] = ()
    joiner: str = ""
    head: Pattern
    tail: Pattern = ()
    closer: str = ""
    between: str | None = None
    after: str = ""
    parameters: ParameterFormat | None = None
    object_keys: tuple[str, str] | None = None

    @property
    def needs_types(self) -> bool:
        """Whether arguments can be read only with the types that the tool's schema gives them."""
        return self.parameters is not None and not self.parameters.quote


@attrs.frozen
class ThoughtFormat:
    """Describes a thought. The *gap* comes between its closer and the answer or call."""

    opener: str
    closer: str
    gap: str = ""


class Opening(enum.Enum):
    """Where a prompt leaves off, which decides what its reply must begin with."""

    BEFORE_THOUGHT = enum.auto()  # It may think, or answer at once.
    IN_THOUGHT = enum.auto()
    BEFORE_ANSWER = enum.auto()
    IN_ANSWER = enum.auto()  # Also after a prompt that is not a chat.


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """Describes all of a model's markup. Most models have none around an answer's text."""

    calls: CallFormat
    thought: ThoughtFormat | None = None
    answer_openers: tuple[str, ...] = ()
    needs_answer_opener: bool = False  # Whether the first of them is always written.
    answer_closers: tuple[str, ...] = ()

    def opening_after(self, prompt_end: str, *, is_new_message: bool) -> Opening:
        """Say where a chat's prompt leaves off, given the text at its end."""

        def ends_with(*markers: str) -> bool:
            return "".join(prompt_end.split()).endswith("".join("".join(markers).split()))

        thought = self.thought
        if thought and ends_with(thought.opener):
            return Opening.IN_THOUGHT
        if not is_new_message or any(map(ends_with, self.answer_openers)):
            return Opening.IN_ANSWER
        if not thought or ends_with(thought.opener, thought.closer, thought.gap):
            return Opening.BEFORE_ANSWER
        # A closer alone shows that thinking is off, unless the user's message ends with it too.
        is_closed = "think" in thought.closer.lower() and ends_with(thought.closer)
        return Opening.BEFORE_ANSWER if is_closed else Opening.BEFORE_THOUGHT

    def markup(self) -> Iterator[str]:
        """Yield all of its strings."""
        waiting: list[object] = [attrs.asdict(self)]
        while waiting:
            if isinstance(part := waiting.pop(), str):
                yield part
            elif isinstance(part, dict | list | tuple):
                waiting += part.values() if isinstance(part, dict) else part
