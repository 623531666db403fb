"""The frozen values that callers get."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from triolet._errors import ParseError
from triolet.runtime._engine._sequence import FinishReason
from triolet.runtime._input._schemas import arguments_type, parse
from triolet.runtime._observe._statistics import Usage
from triolet.runtime._output._scores import Logprob


@attrs.frozen
class ToolCall:
    """A call. In a chunk, `arguments` is only the next piece of its JSON text."""

    index: int
    id: str
    name: str
    arguments: str
    _function: Callable[..., Any] | None = attrs.field(
        default=None, alias="_function", eq=False, repr=False
    )

    @functools.cached_property
    def parsed(self) -> dict[str, Any]:
        """The arguments by name. If the tool is a function, they have its parameters' types.

        Raises:
            ParseError: If they don't fit.
        """
        kind = arguments_type(self._function) if self._function else object
        try:
            arguments: dict[str, Any] = parse(kind, self.arguments)
        except ValueError as error:
            raise ParseError(f"the arguments of {self.name} are wrong: {error}") from error
        return arguments


@attrs.frozen(kw_only=True)
class Chunk:
    """Some more of one reply. Only its last chunk has a finish reason."""

    text: str = ""
    token_ids: tuple[int, ...] = ()
    finish_reason: FinishReason | None = None
    index: int = 0  # Which reply, where there are several.
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: Sequence[Logprob] = ()  # One for each token, if they were asked for.


@attrs.frozen(kw_only=True)
class Choice:
    """One reply, or as much of it as has been taken."""

    text: str
    token_ids: tuple[int, ...]
    finish_reason: FinishReason | None
    stop_string: str | None
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    logprobs: Sequence[Logprob]
    prompt_token_ids: Sequence[int] = attrs.field(repr=False)
    prompt_logprobs: Sequence[Logprob] = attrs.field(repr=False)
    _type: Any = attrs.field(default=None, alias="_type", eq=False, repr=False)

    @functools.cached_property
    def parsed(self) -> Any:
        """The text as a value of ``json_schema``, or None with no schema or with tool calls.

        Raises:
            ParseError: If the reply was cut short, or the type's own validation refuses it.
        """
        if self._type is None or self.tool_calls:
            return None
        if self.finish_reason is None:
            raise ParseError("the reply is not whole, since its last chunk has not been taken")
        try:
            return parse(self._type, self.text)
        except ValueError as error:
            if self.finish_reason == "length":
                message = f"the reply was cut off after {len(self.token_ids)} tokens"
                raise ParseError(f"{message}; raise max_tokens, or limit its fields") from error
            raise ParseError(f"the reply does not fit json_schema: {error}") from error

    def as_message(self) -> dict[str, Any]:
        """The reply as a plain message for a later prompt."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


@attrs.frozen(kw_only=True)
class Reply(Choice):
    """The first reply, with all of them in `choices`."""

    usage: Usage
    choices: tuple[Choice, ...] = attrs.field(repr=False)
