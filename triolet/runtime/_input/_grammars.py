"""Compiles a request's constraint off the Trio thread, and inside the memory budget.

A new constraint first gets a trial in a process of its own, which leaving kills.

A grammar builds states as it goes, and nothing tells how many it will need. So it starts with room
for few. One that runs out is compiled again with more, and brought back to where it was.
"""

from __future__ import annotations

import hashlib
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import attrs
import trio

from triolet._errors import InvalidRequestError, OverloadedError
from triolet._protocol import Constraint, Grammar, Tokenizer
from triolet.runtime._budget._division import Reservation
from triolet.runtime._input._constraints import constraint_param, constraint_size

FIRST_STATES = 1024
STATE_GROWTH = 2
MAX_STATES = 262_144
STATE_BYTES = 1024
BYTES_PER_CHARACTER = 200  # Of the constraint's source.
TRIAL_BYTES = 16 * 2**20  # What compiling may briefly take beyond that, out of the headroom.
TRIALS_REMEMBERED = 4096


@attrs.frozen
class Grammars:
    _tokenizer: Tokenizer
    _reserve: Callable[[int], AbstractContextManager[Reservation]]
    _passed: dict[bytes, None] = attrs.field(factory=dict)
    _trials: trio.Lock = attrs.field(factory=trio.Lock)
    _threads: trio.CapacityLimiter = attrs.field(factory=lambda: trio.CapacityLimiter(1))

    @contextmanager
    def open(self, constraint: Constraint | None) -> Iterator[GrammarSlot]:
        with self._reserve(0) as reservation:
            yield GrammarSlot(self, constraint, reservation)

    async def try_out(self, constraint: Constraint, max_bytes: int) -> None:
        key = hashlib.sha256(repr(constraint).encode()).digest()
        if key in self._passed:
            return
        async with self._trials:
            if key in self._passed:
                return
            command, job = self._tokenizer.trial(constraint, max_bytes + TRIAL_BYTES)
            quiet = subprocess.DEVNULL
            trial = await trio.run_process(command, stdin=job, stderr=quiet, check=False)
        if trial.returncode:
            raise _unusable(constraint, "it is too deep or too complex to compile; simplify it")
        self._passed[key] = None
        if len(self._passed) > TRIALS_REMEMBERED:
            del self._passed[next(iter(self._passed))]

    async def compile(
        self, constraint: Constraint, max_states: int, reply: Sequence[int]
    ) -> Grammar:
        def work() -> Grammar:
            grammar = self._tokenizer.compile(constraint, max_states)
            if all(map(grammar.accept, reply)):
                grammar.mask()  # Some faults show only now, and the first mask is the slowest.
            return grammar

        # An abandoned thread keeps its turn until it ends, so the headroom covers it.
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)


@attrs.define
class GrammarSlot:
    """The memory of one reply's grammar."""

    _grammars: Grammars
    _constraint: Constraint | None
    _reservation: Reservation
    _max_states: int = attrs.field(factory=lambda: FIRST_STATES)
    _compiled_at: int = 0  # The reply's length then.

    async def compile(self, reply: Sequence[int]) -> Grammar | None:
        """Return a grammar that has accepted *reply*.

        Raises:
            InvalidRequestError: If the constraint is wrong, unsupported or too complex.
            OverloadedError: If there is no memory for it now.
        """
        if (constraint := self._constraint) is None:
            return None
        self._reservation.check_possible(self._size(self._max_states), constraint_param(constraint))
        self._reservation.resize(self._size(self._max_states))
        await self._grammars.try_out(constraint, self._size(self._max_states))
        while True:
            self._reservation.resize(self._size(self._max_states))
            grammar = await self._grammars.compile(constraint, self._max_states, reply)
            if not grammar.error:
                self._compiled_at = len(reply)
                return grammar
            if not (grammar.needs_more_states and self._grow()):
                raise _unusable(constraint, grammar.error)

    async def recover(
        self, reply: Sequence[int], error: str, needs_more_states: bool
    ) -> Grammar | None:
        """Replace a grammar that has failed in mid-reply, and wait for memory if need be."""
        assert self._constraint is not None
        # At the limit, a fresh one may still do: it lacks the states of the roads not taken.
        if not (needs_more_states and (self._grow() or len(reply) > self._compiled_at)):
            raise _unusable(self._constraint, error)
        while True:
            try:
                return await self.compile(reply)
            except OverloadedError:
                self._reservation.resize(0)
            await trio.sleep(0.25)

    def _grow(self) -> bool:
        more = int(self._max_states * STATE_GROWTH)
        can_grow = more <= MAX_STATES and self._size(more) <= self._reservation.most
        self._max_states = more if can_grow else self._max_states
        return can_grow

    def _size(self, max_states: int) -> int:
        return BYTES_PER_CHARACTER * constraint_size(self._constraint) + STATE_BYTES * max_states


def _unusable(constraint: Constraint, cause: str) -> InvalidRequestError:
    param = constraint_param(constraint)
    return InvalidRequestError(f"{param} can't be used: {cause}", param)
