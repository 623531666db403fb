"""A checkpoint's chat template, and how a chat is fitted to what it accepts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import attrs
import jinja2
import jinja2.ext
import jinja2.parser

from triolet._errors import InvalidRequestError, RequestTooLargeError, StartupError
from triolet._protocol import UNLIMITED, Allowance, Chat, Message
from triolet.model._text._calls import HERMES, PROBE, find_format, fit_calls, spell_out_tools
from triolet.model._text.templates._efforts import learn_efforts
from triolet.model._text.templates._sandbox import compile_template, render

_END = "\ud801"  # A surrogate, which is in no valid text.


class ChatTemplate:
    """Learns at start-up how a template treats tools and system messages, by probing it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        try:
            self._template = compile_template(source, special_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template has an error in line {error.lineno}: {error.message}"
            ) from None
        self._efforts = learn_efforts(source, self._accepts)
        native = find_format(self._render)
        self._has_tools = native is not None
        self.call_format = native or HERMES
        # Mistral's puts it before the last message, and only if that is the user's.
        self._has_system = self._shows_system(PROBE.messages[:1])
        self._has_system_always = self._shows_system(
            PROBE.messages if native else PROBE.messages[:1]
        )
        self.thinks = "</think>" in source

    def render(self, chat: Chat, allowance: Allowance = UNLIMITED) -> str:
        chat = fit_calls(chat, self.call_format) if self._has_tools else spell_out_tools(chat)
        try:
            return self._render_fitted(chat, allowance)
        except RequestTooLargeError:
            raise
        except InvalidRequestError:  # Many insist that roles alternate.
            return self._render_fitted(_with_runs_joined(chat), allowance)

    def _render_fitted(self, chat: Chat, allowance: Allowance) -> str:
        ends_with_user = chat.messages[-1]["role"] == "user"
        if not (self._has_system if ends_with_user else self._has_system_always):
            chat = _without_system(chat)
        if not chat.continues:
            return self._render(chat, allowance)
        *earlier, last = chat.messages
        last = {**last, "content": last["content"] + _END}
        rendered = self._render(attrs.evolve(chat, messages=[*earlier, last]), allowance)
        text, found, _ = rendered.partition(_END)
        if not found:
            raise InvalidRequestError("the chat template drops the message to continue", "messages")
        return text

    def _accepts(self, variables: Mapping[str, object]) -> bool:
        try:
            return bool(self._render(Chat(messages=PROBE.messages[:1], variables=variables)))
        except InvalidRequestError:
            return False

    def _shows_system(self, rest: Sequence[Message]) -> bool:
        messages = [{"role": "system", "content": "A probe."}, *rest]
        try:
            return "A probe." in self._render(Chat(messages=messages))
        except InvalidRequestError:
            return False

    def _render(self, chat: Chat, allowance: Allowance = UNLIMITED) -> str:
        variables = {
            **(self._efforts[chat.reasoning_effort] if chat.reasoning_effort else {}),
            **chat.variables,
            "messages": chat.messages,
            "tools": chat.tools or None,
            "add_generation_prompt": not chat.continues,
        }
        try:
            return render(self._template, variables, allowance)
        except RequestTooLargeError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            message = f"the model's chat template refused the messages: {error}"
            raise InvalidRequestError(message, "messages") from None


def _with_runs_joined(chat: Chat) -> Chat:
    messages: list[Message] = []
    for role, run in itertools.groupby(chat.messages, lambda message: message["role"]):
        first, *rest = run
        if role == "tool" or any("tool_calls" in each for each in (first, *rest)):
            messages += first, *rest
        else:
            content = "\n\n".join(each["content"] for each in (first, *rest))
            messages.append({**first, "content": content})
    return attrs.evolve(chat, messages=messages)


def _without_system(chat: Chat) -> Chat:
    """For a template that refuses or drops it, the system message opens the user's first."""
    first, *rest = chat.messages
    if first["role"] != "system" or not rest or rest[0]["role"] != "user":
        return chat
    joined = {**rest[0], "content": f"{first['content']}\n\n{rest[0]['content']}"}
    return attrs.evolve(chat, messages=[joined, *rest[1:]])
