"""Text, token ids or messages, checked and turned into tokens."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import TypeAlias, cast

import attrs
import trio

from triolet._errors import InvalidRequestError, RequestTooLargeError
from triolet._protocol import Ids, Message, Tokenizer
from triolet.runtime._checks import check_integer, check_text, describe

Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]

MAX_MESSAGES = 10_000
_ROLES = ("system", "developer", "user", "assistant", "tool")


@attrs.frozen
class PromptReader:
    """Holds the one capacity formula: a prompt and its reply have at most `capacity` tokens."""

    _tokenizer: Tokenizer
    _max_context: int
    _pool_tokens: int
    # The budget's headroom covers this many tokenizations at once.
    _limiter: trio.CapacityLimiter = attrs.field(factory=lambda: trio.CapacityLimiter(2))

    @property
    def capacity(self) -> int:
        return min(self._max_context, self._pool_tokens)

    async def read(self, prompt: Prompt) -> Ids:
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            message = f"the prompt must be text, token ids or messages, not {describe(prompt)}"
            raise InvalidRequestError(message, "prompt")
        is_chat = bool(prompt) and isinstance(prompt[0], Mapping)
        param = "messages" if is_chat else "prompt"
        if is_chat or isinstance(prompt, str):
            tokens = await trio.to_thread.run_sync(self._encode, prompt, limiter=self._limiter)
            self.check_length(None if tokens is None else len(tokens), param)
            return array("i", tokens or ())
        self.check_length(len(prompt), param)
        last = self._tokenizer.vocab_size - 1
        ids = cast(Sequence[int], prompt)
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= last:
            return array("i", ids)
        what = "a token id in the prompt"
        return array("i", (check_integer(param, token, 0, last, what=what) for token in prompt))

    def check_length(self, num_tokens: int | None, param: str) -> None:
        if num_tokens == 0:
            raise InvalidRequestError("the prompt is empty: it has no tokens", param)
        if num_tokens is not None and num_tokens < self.capacity:
            return
        size = f"the prompt has {num_tokens or f'more than {self.capacity}'} tokens"
        if self._pool_tokens < self._max_context:
            raise RequestTooLargeError(
                f"{size}, but the memory budget leaves KV room for {self._pool_tokens}, reply "
                "included; shorten the prompt or raise --memory-budget (memory_budget= in Python)",
                param,
            )
        raise RequestTooLargeError(
            f"{size}, but the model's maximum context length is {self._max_context} tokens, reply "
            "included; shorten the prompt",
            param,
        )

    def _encode(self, prompt: Prompt) -> Sequence[int] | None:
        checked = check_text("prompt", prompt) if isinstance(prompt, str) else read_messages(prompt)
        return self._tokenizer.encode(checked, self.capacity)


def read_messages(messages: Sequence[object]) -> list[dict[str, str]]:
    """Bring messages as clients send them to the plain form that chat templates expect."""
    if len(messages) > MAX_MESSAGES:
        message = f"there are {len(messages)} messages, and the limit is {MAX_MESSAGES}"
        raise InvalidRequestError(message, "messages")
    return [_read_message(f"messages[{index}]", each) for index, each in enumerate(messages)]


def _read_message(name: str, message: object) -> dict[str, str]:
    if not isinstance(message, Mapping):
        raise InvalidRequestError(f"{name} must be an object with a role and content", name)
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        complaint = f"{name}.role must be one of {', '.join(_ROLES)}, not {describe(role)}"
        raise InvalidRequestError(complaint, f"{name}.role")
    for field in ("tool_calls", "function_call", "audio"):
        if message.get(field):
            raise InvalidRequestError(f"{name}.{field} is not supported", f"{name}.{field}")
    if content is None and role == "assistant":
        content = ""
    elif isinstance(content, list | tuple):
        parts = (_read_part(f"{name}.content[{index}]", part) for index, part in enumerate(content))
        content = "\n".join(parts)
    plain = {
        "role": "system" if role == "developer" else role,
        "content": check_text(f"{name}.content", content),
    }
    if message.get("name") is not None:
        plain["name"] = check_text(f"{name}.name", message["name"])
    return plain


def _read_part(name: str, part: object) -> str:
    if not isinstance(part, Mapping):
        return check_text(name, part)
    kind = part.get("type", "text")
    if kind not in ("text", "refusal"):
        raise InvalidRequestError(f"{name} has type {describe(kind)}; only text is supported", name)
    return check_text(f"{name}.{kind}", part.get(kind))
