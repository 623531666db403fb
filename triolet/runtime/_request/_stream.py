"""The caller's end of a request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

import attrs
import trio

from triolet.runtime._engine._sequence import FinishReason
from triolet.runtime._input._continuation import Continuation, TokenizedPrompt
from triolet.runtime._input._options import ReplyOptions
from triolet.runtime._input._typed import ReplyTypes
from triolet.runtime._observe._statistics import Usage
from triolet.runtime._output._relay import Relay
from triolet.runtime._output._values import Choice, Chunk, Reply, ToolCall


@attrs.define(eq=False)
class _Taken:
    """Records how much of one reply the caller has taken."""

    relay: Relay
    length: int
    finish_reason: FinishReason | None = None
    num_reasoning_tokens: int = 0
    text: bytearray = attrs.field(factory=bytearray)
    reasoning: bytearray = attrs.field(factory=bytearray)
    calls: dict[int, tuple[ToolCall, bytearray]] = attrs.field(factory=dict)

    def add(self, chunk: Chunk) -> None:
        self.length += len(chunk.token_ids)
        self.num_reasoning_tokens += len(chunk.token_ids) if chunk.reasoning else 0
        self.finish_reason = chunk.finish_reason
        self.text += chunk.text.encode()
        self.reasoning += chunk.reasoning.encode()
        for call in chunk.tool_calls:
            self.calls.setdefault(call.index, (call, bytearray()))[1].extend(
                call.arguments.encode()
            )

    def choice(self, types: ReplyTypes) -> Choice:
        relay, sequence = self.relay, self.relay.sequence
        calls = (
            attrs.evolve(call, arguments=data.decode(), _function=types.functions.get(call.name))
            for call, data in self.calls.values()
        )
        return Choice(
            text=self.text.decode(),
            token_ids=tuple(sequence.tokens[relay.first_position : self.length]),
            finish_reason=self.finish_reason,
            stop_string=relay.stop_string if self.finish_reason else None,
            reasoning=self.reasoning.decode(),
            tool_calls=tuple(calls),
            logprobs=relay.logprobs(relay.first_position, self.length),
            prompt_token_ids=sequence.tokens[: sequence.num_prompt_tokens],
            prompt_logprobs=relay.prompt_logprobs(),
            _type=types.text,
        )


class Stream:
    """A request's replies, usually one, as an async iterator of chunks.

    Its attributes describe the chunks taken so far, and stay readable after the ``async with``.

    Attributes:
        finish_reason: That of the first reply, once all are whole.
    """

    def __init__(
        self,
        request_id: str,
        options: ReplyOptions,
        relays: Sequence[Relay],
        chunks: trio.MemoryReceiveChannel[Chunk],
    ) -> None:
        self.request_id = request_id
        self.finish_reason: FinishReason | None = None
        self._options = options
        self._taken = [_Taken(relay, relay.first_position) for relay in relays]
        self._chunks = chunks
        self._on_finish: Callable[[Choice, TokenizedPrompt], None] | None = None

    @property
    def text(self) -> str:
        return self._taken[0].text.decode()

    @property
    def choices(self) -> tuple[Choice, ...]:
        """Every reply: all those to the first prompt, then those to the second, and so on."""
        return tuple(taken.choice(self._options.types) for taken in self._taken)

    def choice(self, index: int) -> Choice:
        return self._taken[index].choice(self._options.types)

    @property
    def usage(self) -> Usage:
        prompts = [taken.relay.sequence for taken in self._taken[:: self._options.num_choices]]
        return Usage(
            prompt_tokens=sum(sequence.num_prompt_tokens for sequence in prompts),
            completion_tokens=sum(
                taken.length - taken.relay.sequence.num_prompt_tokens for taken in self._taken
            ),
            cached_tokens=sum(sequence.num_cached for sequence in prompts),
            reasoning_tokens=sum(taken.num_reasoning_tokens for taken in self._taken),
        )

    def continuation(self) -> Continuation | None:
        """The point after the last chunk taken, or None if that was the end of the reply.

        Raises:
            ValueError: If there are several replies.
        """
        if len(self._taken) > 1:
            raise ValueError("only a stream with one reply has a continuation")
        if self.finish_reason:
            return None
        [taken] = self._taken
        tokens = taken.relay.sequence.tokens[: taken.length].tobytes()
        return Continuation((attrs.evolve(taken.relay.start, tokens=tokens),), self._options)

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
        self._taken[chunk.index].add(chunk)
        if chunk.finish_reason and all(taken.finish_reason for taken in self._taken):
            self.finish_reason = self._taken[0].finish_reason
            if self._on_finish:
                self._on_finish(self.choice(0), self._taken[0].relay.start)
        return chunk


async def read_whole_reply(request: AbstractAsyncContextManager[Stream]) -> Reply:
    """Enter a request, and take all its chunks."""
    async with request as stream:
        while await stream.receive_ready():
            pass
    choices = stream.choices
    return Reply(**attrs.asdict(choices[0], recurse=False), usage=stream.usage, choices=choices)
