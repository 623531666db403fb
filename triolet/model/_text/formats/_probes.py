"""The made-up chats that a template is given at start-up, in words that no template has itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import attrs

from triolet._errors import InvalidRequestError
from triolet._protocol import Chat, Message
from triolet.model._text.formats._atoms import MARKER, common_end, common_start

QUESTION, ANSWER, THOUGHT, DESCRIPTION = "Zquestion", "Zanswer", "Zthought", "Zdescription"
NAMES = ("ztoolone", "ztooltwo")
KEYS = ("zkeya", "zkeyb")
IDS = ("zcallidaa", "zcallidbb")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": "A key."} for key in KEYS},
                "required": [],
            },
        },
    }
    for name in NAMES
]

# It returns the prompt for a chat, with the opening of a new reply if its second argument is true.
Render: TypeAlias = Callable[[Chat, bool], str]


def says(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def calling(*arguments: Mapping[str, Any], ids: Sequence[str] = IDS, **fields: Any) -> Message:
    """Return the assistant's message with one call or two."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": each}}
        for call_id, name, each in zip(ids, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


@attrs.define
class ReplyProber:
    """Has a template write the assistant's messages, and cuts out what a model would write.

    Attributes:
        header: What follows the question in every prompt, before the model's part begins.
        ending: What follows an answer's text.
        end_markers: The spellings of the tokens that end a reply, as far as they are known.
    """

    _render: Render
    end_markers: set[str]
    header: str = attrs.field(init=False, default="")
    ending: str = attrs.field(init=False, default="")

    def __attrs_post_init__(self) -> None:
        answer = says("assistant", ANSWER)
        texts = [self._after_question([], "high"), self._after_question([answer], "high")]
        self.ending = texts[1].partition(ANSWER)[2]
        self.header = common_start(*texts)
        # These may show that the header has the opener of a thought in it. But if a template adds a
        # word to the question, as some do with thinking off, nothing can be compared.
        for text in self._after_question([], "none"), self._after_question([calling({})], "high"):
            if MARKER.search(shared := common_start(self.header, text)):
                self.header = shared

    def prompt(self) -> str:
        """Return the whole prompt for a question with tools."""
        with suppress(InvalidRequestError):
            return self._render(self._chat([], None), True)
        return ""

    def opening(self, effort: str) -> str:
        """Return what a prompt has after the header."""
        return self._after_question([], effort).removeprefix(self.header)

    def reply(self, message: Message) -> str:
        """Return the message as it is written, or the empty string if it is refused."""
        efforts = ("high",) if "reasoning_content" in message else ("none", "high")
        texts = (self._after_question([message], effort) for effort in efforts)
        return next((t.removeprefix(self.header) for t in texts if t.startswith(self.header)), "")

    def without_ending(self, text: str) -> str:
        """Remove the end of the turn from the text that follows a message's last call."""
        shared, ending_markers = common_end(text, self.ending), MARKER.findall(self.ending)
        text = text.removesuffix(shared)
        if ending_markers and not MARKER.search(shared) and (markers := MARKER.findall(text)):
            text = text.rstrip().removesuffix(markers[-1])  # Calls have an end token of their own.
        return self.before_end_marker(text, *ending_markers[-1:]).rstrip()

    def before_end_marker(self, text: str, *more: str) -> str:
        for marker in (*self.end_markers, *more):
            text = text.partition(marker)[0]
        return text

    def _after_question(self, reply: list[Message], effort: str) -> str:
        with suppress(InvalidRequestError):
            return self._render(self._chat(reply, effort), not reply).rpartition(QUESTION)[2]
        return ""

    def _chat(self, reply: list[Message], effort: str | None) -> Chat:
        return Chat(messages=[says("user", QUESTION), *reply], tools=TOOLS, reasoning_effort=effort)
