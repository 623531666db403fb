"""Compiles a request's constraint off the Trio thread, and inside the memory budget.

A grammar builds states as it goes, and nothing tells how many it will need. So it starts with room
for few. One that runs out is compiled again with more, and brought back to where it was.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import attrs
import trio

from triolet._errors import InvalidRequestError
from triolet._protocol import Constraint, Grammar, Tokenizer
from triolet.runtime._budget import Reservation
from triolet.runtime._constraints import constraint_param, constraint_size

STATE_LIMITS = (512, 2048, 8192, 32768)
STATE_BYTES = 2048
BYTES_PER_CHARACTER = 200  # Of the constraint's source.


@attrs.frozen
class Grammars:
    tokenizer: Tokenizer
    _reserve: Callable[[int], AbstractContextManager[Reservation]]
    # An abandoned compilation keeps its turn until it ends, so they never pile up.
    limiter: trio.CapacityLimiter = attrs.field(factory=lambda: trio.CapacityLimiter(1))

    @contextmanager
    def open(self, constraint: Constraint | None) -> Iterator[GrammarSlot]:
        with self._reserve(0) as reservation:
            yield GrammarSlot(self, constraint, reservation)


@attrs.define
class GrammarSlot:
    """The memory of one reply's grammar."""

    _grammars: Grammars
    _constraint: Constraint | None
    _reservation: Reservation
    _limits: Iterator[int] = attrs.field(factory=lambda: iter(STATE_LIMITS))

    async def compile(self, reply: Sequence[int], failed: Grammar | None = None) -> Grammar | None:
        """Return a grammar that has accepted *reply*, with more room than the one that *failed*.

        Raises:
            InvalidRequestError: If the constraint is wrong, unsupported or too complex.
            OverloadedError: If there is no memory for it now.
        """
        if (constraint := self._constraint) is None:
            return None
        while failed is None or failed.needs_more_states:
            if (max_states := next(self._limits, None)) is None:
                break
            source_bytes = BYTES_PER_CHARACTER * constraint_size(constraint)
            self._reservation.resize(source_bytes + STATE_BYTES * max_states)
            failed = None  # Frees it.
            grammar = await trio.to_thread.run_sync(
                _compile,
                self._grammars.tokenizer,
                constraint,
                max_states,
                reply,
                abandon_on_cancel=True,
                limiter=self._grammars.limiter,
            )
            if not grammar.error:
                return grammar
            failed = grammar
        assert failed is not None
        param = constraint_param(constraint)
        raise InvalidRequestError(f"{param} can't be used: {failed.error}", param)


def _compile(
    tokenizer: Tokenizer, constraint: Constraint, max_states: int, reply: Sequence[int]
) -> Grammar:
    grammar = tokenizer.compile(constraint, max_states)
    if all(map(grammar.accept, reply)):
        grammar.mask()  # Some faults show only now, and the first mask is the slowest.
    return grammar
