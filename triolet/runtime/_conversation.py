"""A chat that remembers only whole turns."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Unpack

from triolet._errors import ConversationBusyError
from triolet._protocol import Message
from triolet.runtime._checks import check_text
from triolet.runtime._options import Options, given
from triolet.runtime._prompts import read_messages
from triolet.runtime._stream import Stream

if TYPE_CHECKING:
    from triolet.runtime._runtime import Runtime


class Conversation:
    """Made by `Runtime.conversation`. Between turns it holds messages and nothing else."""

    def __init__(
        self, runtime: Runtime, system: str | None, transcript: Sequence[Message], options: Options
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
    def transcript(self) -> list[dict[str, str]]:
        """A copy of the messages so far, fit for JSON and for `Runtime.conversation`."""
        return [dict(message) for message in self._messages]

    @asynccontextmanager
    async def send(self, text: str, **options: Unpack[Options]) -> AsyncIterator[Stream]:
        """Stream the reply to *text*. Both join the transcript when the last chunk is taken.

        Cancellation:
            As for `Runtime.stream`. Leaving before the last chunk, by any route, leaves the
            transcript as it was.

        Raises:
            ConversationBusyError: If the block of another `send` is still open.
        """
        if self._busy:
            raise ConversationBusyError(
                "this conversation is still replying; leave that `async with` before the next "
                "send, or use one conversation for each task"
            )
        question = {"role": "user", "content": text}

        def remember(reply: str) -> None:
            self._messages += read_messages([question, {"role": "assistant", "content": reply}])

        self._busy = True
        try:
            messages = [*self._messages, question]
            async with self._runtime.stream(messages, **(self._options | options)) as stream:
                stream._on_finish = remember
                yield stream
        finally:
            self._busy = False
