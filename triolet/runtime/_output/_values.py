"""The frozen values that callers get."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from triolet.runtime._engine._sequence import FinishReason
from triolet.runtime._observe._statistics import Usage
from triolet.runtime._output._scores import Logprob


@attrs.frozen
class ToolCall:
    """A call. In a chunk, `arguments` is only the next piece of its JSON text."""

    index: int
    id: str
    name: str
    arguments: str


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
