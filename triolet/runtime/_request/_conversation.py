"""A chat that remembers only whole turns."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol, Unpack

from triolet._checks import check_text
from triolet._errors import ConversationBusyError, InvalidRequestError
from triolet._protocol import Message
from triolet.runtime._input._messages import read_messages
from triolet.runtime._input._options import Options, given
from triolet.runtime._output._values import Choice, Reply
from triolet.runtime._request._stream import Stream, read_whole_reply


class _StreamSource(Protocol):
    """The one method of a runtime that a conversation uses."""

    def stream(
        self, prompt: Sequence[Message], **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[Stream]: ...


class Conversation:
    """Made by `Runtime.conversation`. Between turns it holds messages and nothing else."""

    def __init__(
        self,
        runtime: _StreamSource,
        system: str | None,
        transcript: Sequence[Message],
        options: Options,
    ) -> None:
        given(options)
        self._runtime = runtime
        self._options = options
        self._messages = read_messages(transcript)
        self._busy = False
        if system is not None:
            if self._messages and self._messages[0]["role"] == "system":
                del self._messages[0]
            self._messages.insert(0, {"role": "system", "content": check_text("system", system)})

    @property
    def transcript(self) -> list[dict[str, Any]]:
        """A copy of the messages so far, fit for JSON and for `Runtime.conversation`."""
        return copy.deepcopy(self._messages)

    @asynccontextmanager
    async def send(
        self, message: str | Sequence[Message], **options: Unpack[Options]
    ) -> AsyncIterator[Stream]:
        """Stream the reply to *message*. Both join the transcript when the last chunk is taken.

        The message is the user's text, or a list of messages, such as the results of tool calls.

        Cancellation:
            As for `Runtime.stream`. Leaving before the last chunk, by any route, leaves the
            transcript as it was.

        Raises:
            ConversationBusyError: If the ``async with`` of another `send` is still open.
        """
        if self._busy:
            raise ConversationBusyError(
                "this conversation is still replying; leave that `async with` before the next "
                "send, or use one conversation for each task"
            )
        options = self._options | options
        if options.get("n") not in (None, 1):
            raise InvalidRequestError("a conversation has one reply a turn, so n must be 1", "n")
        if not isinstance(message, list | tuple):
            message = [
                message if isinstance(message, Mapping) else {"role": "user", "content": message}
            ]
        messages = [*self._messages, *read_messages(message)]

        def remember(reply: Choice) -> None:
            answer = reply.as_message()
            if options.get("continue_final_message"):
                answer["content"] = messages.pop()["content"] + answer["content"]
            self._messages = [*messages, answer]

        self._busy = True
        try:
            async with self._runtime.stream(messages, **options) as stream:
                stream._on_finish = remember
                yield stream
        finally:
            self._busy = False

    async def generate(self, message: str | Sequence[Message], **options: Unpack[Options]) -> Reply:
        """Return the whole reply to *message*. Cancellation and errors are as for `send`."""
        return await read_whole_reply(self.send(message, **options))
