"""A checkpoint's chat template, with all that was learnt about it at start-up."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import attrs
import jinja2

from triolet._errors import InvalidRequestError, RequestTooLargeError, StartupError
from triolet._protocol import UNLIMITED, Allowance, Chat, ReplyFormat
from triolet.model._text.formats._calls import learn_calls
from triolet.model._text.formats._known import CALLS_BY_HINT, HARMONY, HARMONY_SIGNS, HERMES
from triolet.model._text.formats._probes import DESCRIPTION, QUESTION, ReplyProber, says
from triolet.model._text.formats._thoughts import learn_answer_markers, learn_thought
from triolet.model._text.formats._writing import dump
from triolet.model._text.templates._efforts import learn_efforts
from triolet.model._text.templates._fitting import Needs, fit
from triolet.model._text.templates._needs import NeedsLearner
from triolet.model._text.templates._sandbox import compile_template, render

_END = "\ud801"  # A surrogate, which is in no valid text.


class ChatTemplate:
    """Renders chats, each fitted to what the template accepts.

    Attributes:
        reply_format: How the model writes thoughts and calls.
        is_fall_back: Whether the format of calls is ours, because the template shows none.
        adds_space: Whether it writes a space before a reply in a history, but not in a prompt.
        needs: What is done to a chat.
    """

    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        end_markers: Collection[str] = (),
        is_token: Callable[[str], bool] = lambda text: False,
        image_placeholder: str = "",
    ) -> None:
        """Compile and probe a template, which takes a few dozen milliseconds.

        Args:
            special_tokens: The control tokens that it may use by name, such as ``bos_token``.
            end_markers: The spellings of the tokens that end a reply.
            is_token: Says whether a text is a token of the model's.
            image_placeholder: What the model wants for an image, if it can see.
        """
        try:
            self._template = compile_template(source, special_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template has an error in line {error.lineno}: {error.message}"
            ) from None
        self.reply_format, self.is_fall_back = ReplyFormat(calls=HERMES), False
        self._efforts = learn_efforts(source, self._accepts)
        learner = NeedsLearner(self._render)
        self.needs = learner.learn_basics()
        self._learn_format(source, set(end_markers), is_token)
        self.needs = learner.learn_order(self.needs)
        self.adds_space = learner.writes_space_before_reply(self.needs)
        if image_placeholder:
            self.needs = learner.learn_images(self.needs, image_placeholder)

    def render(self, chat: Chat, allowance: Allowance = UNLIMITED) -> str:
        """Raises `InvalidRequestError` if the template refuses the chat even once it is fitted."""
        if not chat.continues:
            return self._render_with_any_tools(chat, allowance)
        *earlier, last = chat.messages
        last = {**last, "content": last["content"] + _END}
        chat = attrs.evolve(chat, messages=[*earlier, last])
        text, found, _ = self._render_with_any_tools(chat, allowance).partition(_END)
        if not found:
            raise InvalidRequestError("the chat template drops the message to continue", "messages")
        return text

    def _learn_format(
        self, source: str, end_markers: set[str], is_token: Callable[[str], bool]
    ) -> None:
        """Set the reply's format, and the needs that follow from what the template lacks."""
        prober = ReplyProber(
            lambda chat, opens_reply: self._render(
                attrs.evolve(chat, continues=not opens_reply), self.needs
            ),
            end_markers,
        )
        prompt = prober.prompt()
        describes_tools = DESCRIPTION in prompt
        self.needs = attrs.evolve(
            self.needs, tools_as_text=not describes_tools, explained_calls=not describes_tools
        )
        if all(sign in source for sign in HARMONY_SIGNS):
            self.reply_format = HARMONY
            return
        thought = learn_thought(prober, lambda marker: marker in source or is_token(marker))
        if (calls := learn_calls(prober, thought)) is None:
            hinted = (form for hint, form in CALLS_BY_HINT.items() if hint in prompt)
            calls = next(hinted, None) if describes_tools else None
            self.is_fall_back = calls is None
            self.needs = attrs.evolve(
                self.needs,
                explained_calls=self.is_fall_back,
                calls_as_text=True,
                results_as_text=not describes_tools,
            )
        form = ReplyFormat(calls=calls or HERMES, thought=thought)
        self.reply_format = learn_answer_markers(prober, form, source)

    def _accepts(self, variables: Mapping[str, Any]) -> bool:
        with suppress(InvalidRequestError):
            chat = Chat(messages=[says("user", QUESTION)], variables=variables)
            return bool(self._render(chat, Needs()))
        return False

    def _render_with_any_tools(self, chat: Chat, allowance: Allowance) -> str:
        """Many templates fail on a schema that lacks a keyword. Then the tools become text."""
        try:
            return self._render(chat, self.needs, allowance)
        except RequestTooLargeError:
            raise
        except InvalidRequestError:
            if not chat.tools or self.needs.tools_as_text:
                raise
        needs = attrs.evolve(self.needs, tools_as_text=True, explained_calls=True)
        return self._render(chat, needs, allowance)

    def _render(self, chat: Chat, needs: Needs, allowance: Allowance = UNLIMITED) -> str:
        chat = fit(chat, needs, self.reply_format.calls, allowance)
        variables: dict[str, Any] = {}
        if chat.reasoning_effort:
            variables |= self._efforts[chat.reasoning_effort]
        if needs.functions_variable:
            variables["functions"] = dump([tool["function"] for tool in chat.tools])
            variables["datetime"] = f"{datetime.date.today():%b %d %Y}"
        variables |= chat.variables
        variables["messages"] = chat.messages
        variables["tools"] = chat.tools or ([] if needs.empty_tools else None)
        variables["add_generation_prompt"] = not chat.continues
        try:
            return render(self._template, variables, allowance)
        except RequestTooLargeError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            message = f"the model's chat template refused the messages: {error}"
        raise InvalidRequestError(message, "messages")
