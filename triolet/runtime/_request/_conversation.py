"""A chat that remembers only whole turns."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol, TypeAlias, Unpack

from triolet._checks import check_text
from triolet._errors import ConversationBusyError, InvalidRequestError
from triolet._protocol import ImageFile, Message
from triolet.runtime._images._parts import ImagePart, as_json_part
from triolet.runtime._input._continuation import TokenizedPrompt
from triolet.runtime._input._messages import Part, read_messages
from triolet.runtime._input._options import Options, given
from triolet.runtime._output._values import Choice, Reply
from triolet.runtime._request._stream import Stream, read_whole_reply

Turn: TypeAlias = str | Sequence[Part] | Sequence[Message]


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
        self._messages = _with_parts(read_messages(transcript), lambda image: image.given)
        self._busy = False
        if system is not None:
            if self._messages and self._messages[0]["role"] == "system":
                del self._messages[0]
            self._messages.insert(0, {"role": "system", "content": check_text("system", system)})

    @property
    def transcript(self) -> list[dict[str, Any]]:
        """A copy of the messages so far, fit for JSON and for `Runtime.conversation`."""
        messages = copy.deepcopy(self._messages)
        for content in (each["content"] for each in messages if isinstance(each["content"], list)):
            content[:] = map(_for_json, content)
        return messages

    @asynccontextmanager
    async def send(self, message: Turn, **options: Unpack[Options]) -> AsyncIterator[Stream]:
        """Stream the reply to *message*. Both join the transcript when the last chunk is taken.

        The message is the user's text, a list of the user's texts and images, or a list of
        messages, such as the results of tool calls.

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
        messages = read_messages([*self._messages, *_as_messages(message)])
        prompt = _with_parts(messages, lambda image: image.given)

        def remember(reply: Choice, start: TokenizedPrompt) -> None:
            # An image is kept as it was read, since its file may change or go away.
            parts = {image.param: {"type": "image", "image": image.file} for image in start.images}
            kept = _with_parts(messages, lambda image: parts[image.param])
            answer = reply.as_message()
            if options.get("continue_final_message"):
                answer["content"] = _extended(kept.pop()["content"], answer["content"])
            self._messages = [*kept, answer]

        self._busy = True
        try:
            async with self._runtime.stream(prompt, **options) as stream:
                stream._on_finish = remember
                yield stream
        finally:
            self._busy = False

    async def generate(self, message: Turn, **options: Unpack[Options]) -> Reply:
        """Return the whole reply to *message*. Cancellation and errors are as for `send`."""
        return await read_whole_reply(self.send(message, **options))


def _as_messages(turn: object) -> Sequence[object]:
    if isinstance(turn, Mapping):
        return [turn]
    if isinstance(turn, list | tuple) and all(map(_is_message, turn)):
        return turn
    return [{"role": "user", "content": turn}]


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "type" not in value)


def _with_parts(
    messages: list[dict[str, Any]], write_image: Callable[[ImagePart], object]
) -> list[dict[str, Any]]:
    """Turn the contents that have images back into lists of parts."""

    def write(part: str | ImagePart) -> object:
        return {"type": "text", "text": part} if isinstance(part, str) else write_image(part)

    return [
        each
        if isinstance(each["content"], str)
        else {**each, "content": [*map(write, each["content"])]}
        for each in messages
    ]


def _for_json(part: object) -> object:
    """Base64 is made only on demand, since making it holds up every other request."""
    file = part.get("image") if isinstance(part, dict) else None
    return as_json_part(file.data, file.media_type) if isinstance(file, ImageFile) else part


def _extended(content: str | list[Any], more: str) -> str | list[Any]:
    if isinstance(content, str):
        return content + more
    *earlier, last = content
    if last["type"] == "text":
        return [*earlier, {"type": "text", "text": last["text"] + more}]
    return [*content, {"type": "text", "text": more}]
