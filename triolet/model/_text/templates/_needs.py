"""Learns what a template needs, by trying the chats that templates are known to refuse or damage.

For each kind of chat there is a remedy, which is a field of `Needs`. A remedy is adopted if the
template keeps more of those chats with it than without.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from triolet._errors import InvalidRequestError
from triolet._protocol import Chat, Message, image_mark
from triolet.model._text.formats._atoms import split_at
from triolet.model._text.formats._probes import IDS, KEYS, THOUGHT, TOOLS, calling, says
from triolet.model._text.templates._fitting import THOUGHT_PARTS, Needs

_SYSTEM, _SYSTEM_2 = says("system", "Zsystema"), says("system", "Zsystemb")
_USER, _USER_2 = says("user", "Zusera"), says("user", "Zuserb")
_ANSWER, _ANSWER_2 = says("assistant", "Zanswera"), says("assistant", "Zanswerb")
_RESULT = says("tool", "Zresulta", tool_call_id=IDS[0])
_RESULT_2 = says("tool", "Zresultb", tool_call_id=IDS[1])
_CALL = calling({KEYS[0]: "Zvaluea"})
_TWO_CALLS = calling({KEYS[0]: "Zvaluea"}, {KEYS[0]: "Zvalueb"})
_PRINTED_PART = ("'thinking':", '"thinking":')
_ODD_ID = "call_with-a-long-id"
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan", THOUGHT_PARTS)

# Each row has a remedy, and the chats that it is for. Later rows may rely on earlier ones.
_BASICS: list[tuple[str, list[list[Message]]]] = [
    ("content_as_parts", [[_USER]]),
    ("functions_variable", [[_USER]]),
    ("empty_tools", [[_USER]]),
    ("thought_always", [[_USER, _ANSWER, _USER_2]]),
    ("arguments_as_text", [[_USER, _CALL]]),
    ("null_content", [[_USER, _CALL]]),
]
_ORDER: list[tuple[str, list[list[Message]]]] = [
    ("no_runs", [[_USER, _USER_2], [_USER, _ANSWER, _ANSWER_2, _USER_2]]),
    ("named_results", [[_USER, _CALL, _RESULT]]),
    ("results_as_text", [[_USER, _CALL, _RESULT]]),
    (
        "short_ids",
        [[_USER, calling({}, ids=[_ODD_ID]), says("tool", "Zresulta", tool_call_id=_ODD_ID)]],
    ),
    ("no_system", [[_SYSTEM, _USER], [_SYSTEM, _USER, _CALL, _RESULT]]),
    ("one_system", [[_SYSTEM, _SYSTEM_2, _USER]]),
    ("no_later_system", [[_SYSTEM, _USER, _ANSWER, _SYSTEM_2, _USER_2], [_USER, _SYSTEM_2]]),
    ("user_first", [[_ANSWER, _USER], [_SYSTEM, _ANSWER, _USER], [_SYSTEM]]),
    ("no_empty_answers", [[_USER, says("assistant", ""), _USER_2]]),
    ("one_call_a_turn", [[_USER, _TWO_CALLS, _RESULT, _RESULT_2]]),
    ("alternation", [[_USER, _CALL, _RESULT, _USER_2]]),
    (
        "text_apart_from_calls",
        [[_USER, {**_CALL, "content": "Zanswera"}, _RESULT, _ANSWER_2, _USER_2]],
    ),
    ("stray_results_as_text", [[_USER, _ANSWER, _RESULT], [_USER, _RESULT]]),
]


@attrs.frozen
class NeedsLearner:
    """Tries remedies on one template, which *render* runs on a chat that it has fitted."""

    _render: Callable[[Chat, Needs], str]

    def learn_basics(self) -> Needs:
        """Return what it takes for the template to write a question, a thought and a call."""
        needs = self._adopt(Needs(), _BASICS)
        for field in _THOUGHT_FIELDS:
            tried = attrs.evolve(needs, thought_field=field)
            for message in _ANSWER, _CALL:
                messages = [_USER, {**message, "reasoning_content": THOUGHT}]
                text = self._text(Chat(messages=messages, reasoning_effort="high"), tried)
                # A template that knows nothing of parts may print the list of them.
                if THOUGHT in text and not any(each in text for each in _PRINTED_PART):
                    return tried
        return needs

    def learn_order(self, needs: Needs) -> Needs:
        """Add what it takes for the template to keep any history."""
        as_result, as_user = (
            self._text(Chat(messages=[_USER, _CALL, {**_RESULT, "role": role}]), needs)
            for role in ("tool", "user")
        )
        if as_result and as_result == as_user:  # The model couldn't tell them apart.
            needs = attrs.evolve(needs, results_as_text=True)
        return self._adopt(needs, _ORDER)

    def learn_images(self, needs: Needs, placeholder: str) -> Needs:
        """Add how the template is given images, for a model that wants this text for each."""
        needs = attrs.evolve(needs, image_placeholder=placeholder)
        tried = attrs.evolve(needs, images_as_parts=True)
        question = says("user", f"Zusera{image_mark(0)}Zuserb")
        text = self._text(Chat(messages=[question], num_images=1), tried)
        try:
            split_at(text, "Zusera", placeholder, image_mark(0), "Zuserb")
        except ValueError:
            return needs
        return tried

    def writes_space_before_reply(self, needs: Needs) -> bool:
        """If so, the model starts with that space, which would be doubled in a history."""
        prompt = self._text(Chat(messages=[_USER]), needs)
        history = self._text(Chat(messages=[_USER, _ANSWER, _USER_2]), needs)
        return history.startswith(f"{prompt} {_ANSWER['content']}")

    def _adopt(self, needs: Needs, rows: list[tuple[str, list[list[Message]]]]) -> Needs:
        for remedy, histories in rows:
            chats = [
                Chat(messages=each, tools=tools) for each in histories for tools in ((), TOOLS)
            ]
            failed = [chat for chat in chats if not self._keeps(chat, needs)]
            change: dict[str, Any] = {remedy: True}
            tried = attrs.evolve(needs, **change)
            if failed and sum(not self._keeps(chat, tried) for chat in chats) < len(failed):
                needs = tried
        return needs

    def _keeps(self, chat: Chat, needs: Needs) -> bool:
        """Say whether all of the chat's words are in the prompt, and its messages in order."""
        text, messages = self._text(chat, needs), chat.messages
        start = next((i for i, each in enumerate(messages) if each["role"] != "system"), 1)
        try:
            split_at(text, *(each["content"] for each in messages[start:]))
        except ValueError:
            return False
        return all(word in text for each in messages for word in _words(each))

    def _text(self, chat: Chat, needs: Needs) -> str:
        try:
            return self._render(chat, needs)
        except InvalidRequestError:
            return ""


def _words(message: Message) -> Sequence[str]:
    calls: Sequence[Mapping[str, Any]] = message.get("tool_calls", ())
    values = (value for call in calls for value in call["function"]["arguments"].values())
    return [message["content"], *values]
