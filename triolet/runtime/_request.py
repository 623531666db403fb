"""One request's life: its cancel scope, its two tasks and its one outcome."""

from __future__ import annotations

import math
from array import array
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

import trio

from triolet._errors import DeadlineError, GenerationError, StalledError, TrioletError
from triolet._nurseries import unwrap_lone_exception
from triolet._protocol import Tokenizer
from triolet.runtime._blocks import Lease
from triolet.runtime._engine import Engine
from triolet.runtime._ledger import Entry
from triolet.runtime._options import Terms
from triolet.runtime._sequence import Sequence
from triolet.runtime._stream import Chunk, Continuation, Stream
from triolet.runtime._text import TextDecoder

CHANNEL_CHUNKS = 32  # How far generation may run ahead of the reader.


class Request:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, terms: Terms, entry: Entry) -> None:
        self.sequence: Sequence | None = None
        self._engine = engine
        self._tokenizer = tokenizer
        self._terms = terms
        self._entry = entry
        self._scope = trio.CancelScope(relative_deadline=terms.timeout)
        self._error: TrioletError | None = None
        self._settled = False  # Once the caller has left or has it all, nothing can interrupt.
        self._advanced = trio.Event()
        self._generated = trio.Event()

    def interrupt(self, error: TrioletError) -> None:
        """Cancel the request and the caller's block, which then raises *error*."""
        if not (self._settled or self._entry.is_complete or self._scope.cancel_called):
            self._error = error
            self._scope.cancel()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The deadline and every other interruption reach whatever runs inside."""
        with self._scope:
            yield
        if self._scope.cancel_called and not self._entry.is_complete:
            raise self._interruption()

    @asynccontextmanager
    async def open(self, start: Continuation, capacity: int) -> AsyncIterator[Stream]:
        recipe, num_prompt_tokens = start._recipe, start._num_prompt_tokens
        max_tokens = capacity if recipe.max_tokens is None else recipe.max_tokens
        self.sequence = sequence = Sequence(
            tokens=array("i", start._tokens),
            num_prompt_tokens=num_prompt_tokens,
            max_length=min(num_prompt_tokens + max_tokens, capacity),
            end_tokens=frozenset() if recipe.ignore_eos else self._tokenizer.end_tokens,
            sampling=recipe.sampling,
            lease=Lease(self._engine.scheduler.cache, recipe.namespace),
        )
        decoder = TextDecoder(self._tokenizer.token_bytes, recipe.stop)
        for token in sequence.tokens[num_prompt_tokens:]:
            decoder.feed(token)  # An earlier stream delivered this text, but for what is held back.
        send, receive = trio.open_memory_channel[Chunk](CHANNEL_CHUNKS)
        stream = Stream(self._terms.request_id, sequence, recipe, receive)
        self._entry.admit(sequence, stream)
        with closing(receive), unwrap_lone_exception():
            async with trio.open_nursery() as nursery:
                if len(sequence.tokens) < sequence.max_length:
                    nursery.start_soon(self._generate, sequence)
                    nursery.start_soon(self._relay, sequence, len(sequence.tokens), decoder, send)
                else:
                    send.send_nowait(Chunk("", (), "length"))
                try:
                    yield stream
                finally:
                    self._settled = True
                    self._scope.deadline = math.inf
                    nursery.cancel_scope.cancel()

    async def _generate(self, sequence: Sequence) -> None:
        """Own the seat and the blocks until the reply is generated or the request is cancelled."""
        cancelled_at = None
        try:
            async with self._engine.compute(sequence, self._on_step):
                try:
                    await self._generated.wait()
                except trio.Cancelled:
                    cancelled_at = trio.current_time()
                    raise
                self._scope.deadline = math.inf  # It covers the work, and not the reading.
        finally:
            sequence.lease.empty(trio.current_time())
            if cancelled_at is not None:
                self._entry.released(trio.current_time() - cancelled_at)
            if self._scope.cancel_called:  # The caller may be stuck in a shielded send.
                self._entry.close(self._interruption())

    def _on_step(self) -> None:
        assert self.sequence is not None
        if self.sequence.failure:
            self.interrupt(GenerationError(f"the model failed: {self.sequence.failure}"))
            return
        self._entry.stepped()
        self._advanced.set()
        if self.sequence.finish_reason:
            self._generated.set()

    async def _relay(
        self,
        sequence: Sequence,
        position: int,
        decoder: TextDecoder,
        send: trio.MemorySendChannel[Chunk],
    ) -> None:
        """Turn the tokens from *position* on into chunks. Only a whole reply has a last chunk."""
        sent = position
        while True:
            while position == len(sequence.tokens):
                self._advanced = trio.Event()
                await self._advanced.wait()
            token = sequence.tokens[position]
            position += 1
            reason = sequence.finish_reason if position == len(sequence.tokens) else None
            text = decoder.feed(None if reason == "stop" else token, last=reason is not None)
            if decoder.stopped:
                reason = "stop"
                self._generated.set()
            if text or reason:
                chunk = Chunk(text, tuple(sequence.tokens[sent:position]), reason)
                sent = position
                try:
                    send.send_nowait(chunk)
                except trio.WouldBlock:
                    await self._wait_for_reader(sequence, send, chunk)
            if reason:
                return

    async def _wait_for_reader(
        self, sequence: Sequence, send: trio.MemorySendChannel[Chunk], chunk: Chunk
    ) -> None:
        sequence.paused = True
        patience = self._terms.stall_timeout
        with trio.move_on_after(patience) as waiting:
            await send.send(chunk)
        if waiting.cancelled_caught:
            self.interrupt(StalledError(f"the reader took nothing for {patience:g} s"))
            await trio.sleep_forever()
        sequence.paused = False
        self._engine.wake()

    def _interruption(self) -> TrioletError:
        if self._error is None:
            return DeadlineError(f"the reply was not complete after {self._terms.timeout:g} s")
        # A copy, because a raised error refers to this request through its traceback.
        return type(self._error)(*self._error.args)
