"""What a caller gets: the stream and its values."""

from __future__ import annotations

from array import array
from collections.abc import Callable

import attrs
import trio

from triolet.runtime._options import Recipe
from triolet.runtime._sequence import FinishReason, Sequence


@attrs.frozen
class Chunk:
    """Some more of the reply. Only the last chunk has a finish reason, or can have no text."""

    text: str
    token_ids: tuple[int, ...]
    finish_reason: FinishReason | None = None


@attrs.frozen(kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # Of the prompt.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@attrs.frozen(kw_only=True)
class Reply:
    text: str
    token_ids: tuple[int, ...]
    finish_reason: FinishReason
    usage: Usage


@attrs.frozen(repr=False)
class Continuation:
    """A point in a reply. Pass it to `Runtime.stream` as the prompt to carry on from there.

    It holds tokens and options, and nothing of the runtime's.
    """

    _tokens: bytes
    _num_prompt_tokens: int
    _recipe: Recipe

    @property
    def size_bytes(self) -> int:
        """About how much memory it takes."""
        return len(self._tokens) + self._recipe.size_bytes


class Stream:
    """One reply, as an async iterator of chunks.

    Its attributes describe the chunks taken so far, and stay readable after the block.
    """

    def __init__(
        self,
        request_id: str,
        sequence: Sequence,
        recipe: Recipe,
        chunks: trio.MemoryReceiveChannel[Chunk],
    ) -> None:
        self.request_id = request_id
        self.finish_reason: FinishReason | None = None
        self._sequence = sequence
        self._recipe = recipe
        self._chunks = chunks
        self._length = len(sequence.tokens)
        self._text = bytearray()
        self._on_finish: Callable[[str], None] | None = None

    @property
    def text(self) -> str:
        return self._text.decode()

    @property
    def usage(self) -> Usage:
        num_prompt_tokens = self._sequence.num_prompt_tokens
        return Usage(
            prompt_tokens=num_prompt_tokens,
            completion_tokens=self._length - num_prompt_tokens,
            cached_tokens=self._sequence.num_cached,
        )

    def continuation(self) -> Continuation | None:
        """The point after the last chunk taken, or None if that was the end of the reply."""
        if self.finish_reason:
            return None
        tokens: array[int] = self._sequence.tokens[: self._length]
        return Continuation(tokens.tobytes(), self._sequence.num_prompt_tokens, self._recipe)

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> Chunk:
        if self.finish_reason:
            # No cancellation point: a loop that has had the whole reply always ends normally.
            raise StopAsyncIteration
        return self._take(await self._chunks.receive())

    async def receive_ready(self) -> list[Chunk]:
        """Wait for a chunk, and take it with all others that are ready. Empty after the last."""
        if self.finish_reason:
            return []
        chunks = [self._take(await self._chunks.receive())]
        for _ in range(self._chunks.statistics().current_buffer_used):
            chunks.append(self._take(self._chunks.receive_nowait()))
        return chunks

    def _take(self, chunk: Chunk) -> Chunk:
        self._length += len(chunk.token_ids)
        self._text += chunk.text.encode()
        self.finish_reason = chunk.finish_reason
        if chunk.finish_reason and self._on_finish:
            self._on_finish(self.text)
        return chunk
