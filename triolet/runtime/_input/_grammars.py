"""Compiles a request's constraint into a grammar for each reply, inside the memory budget.

A grammar builds states as it goes, and nothing tells how many it will need. So it starts with room
for few. One that runs out is compiled again with more, and brought back to where it was.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import attrs
import trio

from triolet._errors import InvalidRequestError
from triolet._protocol import Constraint, Grammar, Tokenizer
from triolet._units import MIB
from triolet.runtime._budget._buffers import Account, Loan
from triolet.runtime._budget._workspace import Workspace
from triolet.runtime._input._constraints import constraint_param, constraint_size
from triolet.runtime._input._trials import Trials

FIRST_STATES = 1024
STATE_GROWTH = 2
MAX_STATES = 262_144
STATE_BYTES = 1024
BYTES_PER_CHARACTER = 200  # Of the constraint's source.
COMPILER_BYTES = 16 * MIB  # The most that compiling may briefly take beyond that.
PATIENCE_SECONDS = 1  # A deadlock counts once it has been seen twice, this far apart.


class Grammars:
    """Holds what the grammars of all requests share."""

    def __init__(self, tokenizer: Tokenizer, workspace: Workspace) -> None:
        self._tokenizer = tokenizer
        self._workspace = workspace
        self._trials = Trials(tokenizer)

    async def accept(self, constraint: Constraint, account: Account) -> GrammarMaker:
        """Raises `InvalidRequestError` if the constraint is too large, or not safe to compile."""
        source_bytes = BYTES_PER_CHARACTER * constraint_size(constraint)
        size = source_bytes + STATE_BYTES * FIRST_STATES
        account.check_can_lend(size, constraint_param(constraint))
        peak = await self._trials.verdict(constraint, size + COMPILER_BYTES)
        if peak is None:
            raise _unusable(constraint, "it is too deep or too complex to compile; simplify it")
        # Even a small one counts for something, which limits how many are compiled at once.
        compiler_bytes = min(max(MIB, peak - size), COMPILER_BYTES)
        return GrammarMaker(
            self._tokenizer, self._workspace, account, constraint, source_bytes, compiler_bytes
        )


@attrs.frozen
class GrammarMaker:
    """Compiles one request's constraint, which has passed its trial, as often as it takes."""

    _tokenizer: Tokenizer
    _workspace: Workspace
    _account: Account
    constraint: Constraint
    _source_bytes: int
    _compiler_bytes: int

    @contextmanager
    def open_slot(self) -> Iterator[GrammarSlot]:
        with self._account.open_loan() as loan:
            yield GrammarSlot(self, loan)

    def size(self, max_states: int) -> int:
        return self._source_bytes + STATE_BYTES * max_states

    async def compile(self, max_states: int, reply: Sequence[int]) -> Grammar:
        def work() -> Grammar:
            grammar = self._tokenizer.compile(self.constraint, max_states)
            for token in reply:
                trio.from_thread.check_cancelled()
                if not grammar.accept(token):
                    return grammar
            trio.from_thread.check_cancelled()
            grammar.mask()  # Some faults show only now, and the first mask is the slowest.
            return grammar

        param = constraint_param(self.constraint)
        return await self._workspace.run_whole(work, param, self._compiler_bytes)


@attrs.define
class GrammarSlot:
    """Holds the memory of one reply's grammar, and replaces the grammar when it runs out."""

    _maker: GrammarMaker
    _loan: Loan
    _max_states: int = attrs.field(factory=lambda: FIRST_STATES)
    _compiled_at: int = 0  # The reply's length then.

    async def compile(self, reply: Sequence[int]) -> Grammar:
        """Wait for memory, and return a grammar that has accepted *reply*.

        Raises:
            InvalidRequestError: If the constraint is wrong, unsupported or too complex.
            OverloadedError: If the memory is held by requests that all wait for more.
        """
        while True:
            await self._borrow(self._maker.size(self._max_states))
            grammar = await self._maker.compile(self._max_states, reply)
            if not grammar.error:
                self._compiled_at = len(reply)
                return grammar
            error, needs_more_states = grammar.error, grammar.needs_more_states
            del grammar  # Its memory is about to be given back.
            if not (needs_more_states and self._grow()):
                raise _unusable(self._maker.constraint, error)

    async def recover(self, reply: Sequence[int], error: str, needs_more_states: bool) -> Grammar:
        """Replace a grammar that has failed in mid-reply, and that the caller has dropped."""
        # At the limit, a fresh one may still do: it lacks the states of the roads not taken.
        if not (needs_more_states and (self._grow() or len(reply) > self._compiled_at)):
            raise _unusable(self._maker.constraint, error)
        return await self.compile(reply)

    async def _borrow(self, size: int) -> None:
        granted, was_deadlocked = trio.Event(), False
        self._loan.ask(size, constraint_param(self._maker.constraint), granted.set)
        while not granted.is_set():
            with trio.move_on_after(PATIENCE_SECONDS):
                await granted.wait()
            if was_deadlocked:
                self._loan.give_up_if_deadlocked()
            was_deadlocked = self._loan.is_deadlocked

    def _grow(self) -> bool:
        more = int(self._max_states * STATE_GROWTH)
        can_grow = more <= MAX_STATES and self._maker.size(more) <= self._loan.account.most_to_lend
        self._max_states = more if can_grow else self._max_states
        return can_grow


def _unusable(constraint: Constraint, cause: str) -> InvalidRequestError:
    param = constraint_param(constraint)
    return InvalidRequestError(f"{param} can't be used: {cause}", param)
