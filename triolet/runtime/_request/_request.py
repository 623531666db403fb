"""One request's life: its cancel scope, two tasks for each of its replies, and its one outcome."""

from __future__ import annotations

import copy
import math
import sys
from array import array
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial

import attrs
import trio

from triolet._errors import (
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    StalledError,
    TrioletError,
)
from triolet._nurseries import forget_frames, unwrap_lone_exception
from triolet._protocol import Tokenizer
from triolet.runtime._budget._buffers import Account
from triolet.runtime._cache._lease import BlockKeys
from triolet.runtime._cache._state_lease import make_lease
from triolet.runtime._cache.tiers._tiers import Tiers
from triolet.runtime._engine._engine import Engine
from triolet.runtime._engine._score_table import ScoreTable
from triolet.runtime._engine._sequence import Sequence
from triolet.runtime._engine._states import NEEDING_GRAMMAR, Event, State
from triolet.runtime._images._feeding import ImageFeeder
from triolet.runtime._images._placing import mark_blocks
from triolet.runtime._images._supply import Supply
from triolet.runtime._input._continuation import Continuation, TokenizedPrompt
from triolet.runtime._input._grammars import Grammars, GrammarSlot
from triolet.runtime._input._options import ReplyOptions, StreamOptions
from triolet.runtime._observe._ledger import LedgerEntry
from triolet.runtime._output._relay import Relay
from triolet.runtime._output._values import Chunk
from triolet.runtime._request._stream import Stream

CHANNEL_CHUNKS = 32  # How far generation may run ahead of the reader.
SEED_STRIDE = 0x9E3779B97F4A7C15  # Between replies, so that seeds 1 and 2 share none of them.


@attrs.define(eq=False)
class _Branch:
    """Holds what one reply's generation task and relay task share."""

    sequence: Sequence
    relay: Relay
    held: ExitStack  # Its grammar's memory, which its generation task gives back early.
    length: int  # After the last step.
    prompt_ready: trio.Event  # Shared by all replies to a prompt, and set by the first.
    is_first: bool
    slot: GrammarSlot | None = None
    generating: trio.CancelScope = attrs.field(factory=trio.CancelScope)
    advanced_at: float | None = None
    advanced: trio.Event = attrs.field(factory=trio.Event)  # Wakes the relay task.
    stuck: trio.Event = attrs.field(factory=trio.Event)  # Wakes the generation task.


class Request:
    """Owns all that one call of `Runtime.stream` starts, and ends it when the caller leaves."""

    def __init__(
        self,
        engine: Engine,
        tiers: Tiers,
        tokenizer: Tokenizer,
        grammars: Grammars,
        images: ImageFeeder,
        stream_options: StreamOptions,
        entry: LedgerEntry,
    ) -> None:
        self._engine = engine
        self._tiers = tiers
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._images = images
        self._stream_options = stream_options
        self._entry = entry
        self._scope = trio.CancelScope(relative_deadline=stream_options.timeout)
        self._branches: list[_Branch] = []
        self._num_generating = 0
        self._error: TrioletError | None = None
        self._has_left = False

    @property
    def state(self) -> str:
        """It has one until its outcome is counted, so that the statistics always add up."""
        sequences = [branch.sequence for branch in self._branches]
        if self._entry.is_closed:
            return "ended"
        if any(sequence.is_seated for sequence in sequences):
            return "running"
        is_waiting = not sequences or any(each.seeks_seat for each in sequences)
        return "waiting" if is_waiting else "paused"

    def interrupt(self, error: TrioletError) -> None:
        """Cancel the request and the caller's ``async with``, which then raises *error*."""
        if not (self._has_left or self._entry.is_complete or self._scope.cancel_called):
            self._error = copy.copy(error)  # Without a traceback, which could lead back here.
            self._scope.cancel()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The deadline and every other interruption reach whatever runs inside."""
        try:
            with self._scope:
                yield
        except GeneratorExit:
            # The caller is a generator, whose consumer got our cancellation and now closes it.
            if not self._scope.cancel_called:
                raise
            raise self._interruption() from None
        is_cut = self._scope.cancel_called and not self._entry.is_complete
        if is_cut or self._scope.cancelled_caught:
            forget_frames(sys.exception())
            raise self._interruption()

    @asynccontextmanager
    async def open(
        self, point: Continuation, capacity: int, account: Account
    ) -> AsyncIterator[Stream]:
        send, receive = trio.open_memory_channel[Chunk](CHANNEL_CHUNKS)
        options = point._options
        self._branches = []  # A request that waits for room may have been refused here before.
        with closing(receive), ExitStack() as held, unwrap_lone_exception():
            constraint = options.constraint
            maker = await self._grammars.accept(constraint, account) if constraint else None
            for prompt in point._prompts:
                for number in range(options.num_choices):
                    branch = self._add_branch(prompt, options, number, capacity)
                    held.enter_context(branch.held)
                    branch.slot = branch.held.enter_context(maker.open_slot()) if maker else None
                await trio.lowlevel.checkpoint()
            await self._renew_grammar(self._branches[0])  # So that a bad one is refused on entry.
            relays = [branch.relay for branch in self._branches]
            stream = Stream(self._stream_options.request_id, options, relays, receive)
            self._entry.admit(stream)
            self._num_generating = len(relays)
            async with trio.open_nursery() as nursery:
                for branch in self._branches:
                    nursery.start_soon(self._generate, branch, account)
                    nursery.start_soon(self._relay, branch, send)
                try:
                    yield stream
                finally:
                    self._has_left = True
                    self._scope.deadline = math.inf
                    nursery.cancel_scope.cancel()

    def _add_branch(
        self, prompt: TokenizedPrompt, options: ReplyOptions, number: int, capacity: int
    ) -> _Branch:
        """Add the reply that has this number among those to its prompt."""
        tokens, first = array("i", prompt.tokens), self._branches[-number] if number else None
        max_tokens = capacity if options.max_tokens is None else options.max_tokens
        seed = (options.sampling.seed + number * SEED_STRIDE) % 2**64
        ignores_end = options.ignore_eos and options.constraint is None
        end_tokens = options.stop_tokens | (set() if ignores_end else self._tokenizer.end_tokens)
        cache, keys = self._engine.scheduler.cache, BlockKeys(mark_blocks(prompt.images))
        sequence = Sequence(
            owner=id(self),
            tokens=tokens,
            num_prompt_tokens=prompt.num_prompt_tokens,
            max_length=min(prompt.num_prompt_tokens + max_tokens, capacity),
            end_tokens=end_tokens,
            sampling=attrs.evolve(options.sampling, seed=seed, end_tokens=end_tokens),
            lease=make_lease(cache, options.namespace, trio.current_time, keys),
            supply=Supply(prompt.images) if prompt.images else None,
        )
        if options.num_top_logprobs is not None:
            first_scored = 1 if options.scores_prompt and first is None else len(tokens)
            sequence.scores = ScoreTable(options.num_top_logprobs, first_scored)
        leader = sequence if first is None else first.sequence
        relay = Relay(len(self._branches), prompt, options, self._tokenizer, sequence, leader)
        prompt_ready = trio.Event() if first is None else first.prompt_ready
        branch = _Branch(sequence, relay, ExitStack(), len(tokens), prompt_ready, first is None)
        self._branches.append(branch)
        return branch

    async def _generate(self, branch: _Branch, account: Account) -> None:
        """Own a grammar, a seat and blocks until the reply is whole or the request is cancelled."""
        sequence = branch.sequence
        try:
            with branch.generating, branch.held, sequence.lease:
                if not branch.is_first:
                    await branch.prompt_ready.wait()  # Then the prompt's blocks are in the cache.
                await self._renew_grammar(branch)
                await self._compute(branch)
        except (InvalidRequestError, OverloadedError, GenerationError) as error:
            self.interrupt(error)  # It can't have its grammar, or one of its images.
        finally:
            sequence.grammar = None
            if branch is self._branches[0] and sequence.first_seated_at is not None:
                self._entry.seated(sequence.first_seated_at)
            self._num_generating -= 1
            if self._num_generating == 0:
                account.finish()
                if self._scope.cancel_called:
                    self._entry.close(self._interruption())  # The caller may be stuck in a send.

    async def _compute(self, branch: _Branch) -> None:
        """Keep the reply in the engine's queue, and get it unstuck, until it is cancelled."""
        sequence, cancelled_at = branch.sequence, None
        try:
            async with self._engine.compute(sequence, partial(self._on_step, branch)):
                try:
                    await self._tiers.restore(sequence)
                    while True:
                        await branch.stuck.wait()
                        branch.stuck = trio.Event()
                        await self._unstick(branch)
                except trio.Cancelled:
                    cancelled_at = trio.current_time()
                    raise
        finally:
            if cancelled_at is not None and not branch.generating.cancel_called:
                self._entry.released(trio.current_time() - cancelled_at)

    async def _unstick(self, branch: _Branch) -> None:
        """Get the reply what it needs for its next step: a new grammar, or an encoded image."""
        sequence = branch.sequence
        if sequence.state in NEEDING_GRAMMAR:
            await self._renew_grammar(branch)
            sequence.lifecycle.process(Event.GRAMMAR_REPLACED)
        elif sequence.awaits_tile:
            await self._images.feed(sequence)
        self._engine.wake()

    async def _renew_grammar(self, branch: _Branch) -> None:
        """Give a constrained reply a grammar, unless it has one that works."""
        sequence, slot = branch.sequence, branch.slot
        if slot is None:
            return
        reply = sequence.tokens[sequence.num_prompt_tokens :]
        if sequence.grammar is None:
            sequence.grammar = await slot.compile(reply)
        elif sequence.state in NEEDING_GRAMMAR:
            fault = sequence.grammar.error, sequence.grammar.needs_more_states
            sequence.grammar = None
            sequence.grammar = await slot.recover(reply, *fault)

    def _end_generation(self, branch: _Branch) -> None:
        branch.generating.cancel()
        if all(each.generating.cancel_called for each in self._branches):
            self._scope.deadline = math.inf  # It covers the work, and not the reading.

    def _on_step(self, branch: _Branch) -> None:
        sequence = branch.sequence
        if sequence.state is State.FAILED:
            self.interrupt(GenerationError(f"the model failed: {sequence.failure}"))
        elif len(sequence.tokens) > branch.length or sequence.finish_reason:
            branch.length = len(sequence.tokens)
            branch.advanced_at = self._entry.advanced(branch.advanced_at)
            branch.prompt_ready.set()
            branch.advanced.set()
        if sequence.finish_reason:
            self._end_generation(branch)
        elif sequence.state in NEEDING_GRAMMAR or sequence.awaits_tile:
            branch.stuck.set()

    async def _relay(self, branch: _Branch, send: trio.MemorySendChannel[Chunk]) -> None:
        while True:
            while (chunk := branch.relay.next_chunk()) is None:
                branch.advanced = trio.Event()
                await branch.advanced.wait()
            if chunk.finish_reason:  # Perhaps at a stop string, which the engine knows nothing of.
                self._end_generation(branch)
            try:
                send.send_nowait(chunk)
            except trio.WouldBlock:
                await self._wait_for_reader(branch.sequence, send, chunk)
            if chunk.finish_reason:
                return

    async def _wait_for_reader(
        self, sequence: Sequence, send: trio.MemorySendChannel[Chunk], chunk: Chunk
    ) -> None:
        sequence.lifecycle.process(Event.PAUSE)
        # Replies take turns at the channel, so each may wait for as many reads as there are.
        patience = self._stream_options.stall_timeout * (1 + send.statistics().tasks_waiting_send)
        with trio.move_on_after(patience) as waiting:
            await send.send(chunk)
        if waiting.cancelled_caught:
            self.interrupt(StalledError(f"the reader took nothing for {patience:g} s"))
            await trio.sleep_forever()
        sequence.lifecycle.process(Event.RESUME)
        self._engine.wake()

    def _interruption(self) -> TrioletError:
        if self._error is None:
            return DeadlineError(
                f"the reply was not complete after {self._stream_options.timeout:g} s"
            )
        return copy.copy(self._error)
