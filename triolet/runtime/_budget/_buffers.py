"""Counts the request buffers: the part of the budget that connections and requests hold.

It runs on the Trio thread, and has no clocks or awaits. There are three ways to hold memory:

* A `Reservation` is a front end's, for a connection or a body. It is granted or refused at once.
* An `Account` is a request's. What it holds from the start is also granted or refused at once.
* A `Loan` is what one reply needs later, for its grammar. It is the only one that waits.

A reservation may be a *yielding* one, for what is only worth keeping while there is room. All the
others are granted as if it weren't there, and it shrinks at that moment to let them fit.

No loan waits for something that can never come, because of these rules:

1. A loan gives back all that it has before it waits for more.
2. A loan that could not fit even beside its own account's fixed part is refused at once.
3. No new request is admitted into the room that a blocked account is waiting for.
4. If every account that still generates is blocked, the youngest must give up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import attrs

from triolet._errors import InvalidRequestError, OverloadedError
from triolet._units import format_size
from triolet.runtime._budget._division import REQUEST_BYTES


@attrs.define(eq=False)
class Buffers:
    """Knows how much of the buffers is in use, and decides who may have more.

    Invariants:
        1. ``used`` is the sum of all accounts, loans and reservations that don't yield.
        2. ``used + yielding`` is at most ``total``.
        3. No account's first waiting loan could be granted.
    """

    total: int
    used: int = 0
    yielding: int = 0  # The sum of the reservations that yield.
    _yielders: dict[Reservation, Callable[[], None]] = attrs.field(factory=dict)
    _accounts: dict[Account, None] = attrs.field(factory=dict)  # The oldest first.
    _borrowers: dict[Account, None] = attrs.field(factory=dict)  # Those with loans that wait.

    @property
    def most(self) -> int:
        """The most for one holder. The largest body and the largest request fit together."""
        return self.total * 7 // 16

    @contextmanager
    def reserve(
        self, size: int, give_way: Callable[[], None] | None = None
    ) -> Iterator[Reservation]:
        reservation = Reservation(self)
        if give_way is not None:
            self._yielders[reservation] = give_way
        try:
            reservation.resize(size)
            yield reservation
        finally:
            reservation.resize(0)
            self._yielders.pop(reservation, None)

    @contextmanager
    def open_account(self) -> Iterator[Account]:
        """Open one that holds `REQUEST_BYTES`. Its loans must end before it does."""
        self._accounts[account := Account(self)] = None
        try:
            account.hold(REQUEST_BYTES, None)
            yield account
        finally:
            del self._accounts[account]
            self._change(-account.fixed_bytes)

    def _check_possible(self, size: int, param: str | None) -> None:
        if size > self.most:
            raise InvalidRequestError(
                f"the request needs {size:,} bytes of buffers, and the memory budget allows "
                f"one request {self.most:,}; make {param or 'it'} smaller, or raise "
                "--memory-budget",
                param,
            )

    def _overloaded(self) -> OverloadedError:
        return OverloadedError(
            f"the {format_size(self.total)} of the memory budget that is set aside for requests is "
            "in use; retry shortly, or raise --memory-budget"
        )

    def _fits(self, more: int, *, leaving: int) -> bool:
        return self.used + more + leaving <= self.total

    def _usual_spare(self, size: int) -> int:
        """What a holder of *size* must leave free.

        That is as much again, so that large holders are refused before small ones. The last eighth
        is for what is smaller than a request, so that a full server can tell clients to retry.
        """
        return size if size < REQUEST_BYTES else max(size, self.total // 8)

    def _change(self, difference: int) -> None:
        self.used += difference
        while self.used + self.yielding > self.total:
            largest = max(self._yielders, key=lambda each: each._size)
            size_before = largest._size
            self._yielders[largest]()
            if largest._size >= size_before:
                raise RuntimeError("give_way must shrink its reservation")
        if difference <= 0 and self._borrowers:
            self._grant_loans()

    def _grant_loans(self) -> None:
        """Blocked accounts come first. The others' loans only add to what runs at a time."""
        for account in [each for each in self._borrowers if each.is_blocked]:
            spare = 0 if self._all_blocked() else self.total // 8
            if self._fits(account.waiting[0].wanted, leaving=spare):
                account.waiting[0]._grant()
        awaited = self._most_awaited()
        for account in [each for each in self._borrowers if not each.is_blocked]:
            while account.waiting:
                loan = account.waiting[0]
                size = account.fixed_bytes + account.lent_bytes + loan.wanted
                spare = self._usual_spare(size) + awaited
                if size > self.most or not self._fits(loan.wanted, leaving=spare):
                    break
                loan._grant()

    def _most_awaited(self) -> int:
        return max(
            (each.waiting[0].wanted for each in self._borrowers if each.is_blocked), default=0
        )

    def _all_blocked(self) -> bool:
        """A request that has stopped generating doesn't count, as its caller may stay for ever."""
        return all(account.is_blocked or account.is_done for account in self._accounts)


@attrs.define(eq=False)
class Reservation:
    """A part of the memory budget, from `Runtime.reserve`."""

    _buffers: Buffers
    _size: int = 0

    def check_possible(self, size: int, param: str | None) -> None:
        """Raise `InvalidRequestError` for a size that no retry would get."""
        self._buffers._check_possible(size, param)

    def resize(self, size: int) -> None:
        """Hold *size* bytes in all. Shrinking always works.

        Raises:
            OverloadedError: Unless as much again would stay free, so that large holders are
                refused before small ones. One that yields may have all that is free.
        """
        buffers, more = self._buffers, size - self._size
        if self in buffers._yielders:
            if more > 0 and not buffers._fits(more, leaving=buffers.yielding):
                raise buffers._overloaded()
            self._size, buffers.yielding = size, buffers.yielding + more
            return
        if more > 0 and not buffers._fits(more, leaving=buffers._usual_spare(size)):
            raise buffers._overloaded()
        self._size = size
        if more:
            buffers._change(more)


@attrs.define(eq=False)
class Account:
    """Adds up all that one request holds, so that it can never wait for its own memory."""

    _buffers: Buffers
    fixed_bytes: int = 0  # What it holds until it ends.
    lent_bytes: int = 0  # What its loans hold.
    waiting: list[Loan] = attrs.field(factory=list)  # Its loans that wait, in order.
    is_done: bool = False

    @property
    def is_blocked(self) -> bool:
        """Whether none of its replies can go on until it gets a loan."""
        return bool(self.waiting) and not self.lent_bytes

    @property
    def most_to_lend(self) -> int:
        return self._buffers.most - self.fixed_bytes

    def hold(self, size: int, param: str | None) -> None:
        """Raise the fixed part to *size*, before any loan is taken.

        Raises:
            InvalidRequestError: If it could never fit. The error blames *param*.
            OverloadedError: If it doesn't fit now.
        """
        buffers, more = self._buffers, max(0, size - self.fixed_bytes)
        buffers._check_possible(size, param)
        is_alone = len(buffers._accounts) == 1
        spare = 0 if is_alone else buffers._usual_spare(size) + buffers._most_awaited()
        if more and not buffers._fits(more, leaving=spare):
            raise buffers._overloaded()
        self.fixed_bytes += more
        if more:
            buffers._change(more)

    def check_can_lend(self, size: int, param: str | None) -> None:
        """Raise `InvalidRequestError` for a loan that no wait would get."""
        self._buffers._check_possible(self.fixed_bytes + size, param)

    def finish(self) -> None:
        """Note that the request has stopped generating, and now only waits for its caller."""
        self.is_done = True
        self._buffers._grant_loans()

    @contextmanager
    def open_loan(self) -> Iterator[Loan]:
        loan = Loan(self._buffers, self)
        try:
            yield loan
        finally:
            loan._withdraw()
            self._buffers._grant_loans()


@attrs.define(eq=False)
class Loan:
    """Memory that one reply asks for when it needs it, and gives back when it ends."""

    _buffers: Buffers
    account: Account
    size: int = 0
    wanted: int = 0  # Above zero while it waits.
    _on_granted: Callable[[], None] | None = None

    def ask(self, size: int, param: str | None, on_granted: Callable[[], None]) -> None:
        """Give back what it holds, and queue for *size*. It may be granted before this returns.

        Raises:
            InvalidRequestError: If it could never fit. The error blames *param*.
        """
        self.account.check_can_lend(size, param)
        self._withdraw()
        self.wanted, self._on_granted = size, on_granted
        self.account.waiting.append(self)
        self._buffers._borrowers[self.account] = None
        self._buffers._grant_loans()

    @property
    def is_deadlocked(self) -> bool:
        """Whether no request can go on, and this loan's is the one that must give up."""
        if not (self.wanted and self._buffers._all_blocked()):
            return False
        blocked = (each for each in reversed(self._buffers._accounts) if each.is_blocked)
        return next(blocked, None) is self.account

    def give_up_if_deadlocked(self) -> None:
        if self.is_deadlocked:
            raise self._buffers._overloaded()

    def _grant(self) -> None:
        size, on_granted = self.wanted, self._on_granted
        self._withdraw()
        self.size = size
        self.account.lent_bytes += size
        self._buffers._change(size)
        assert on_granted is not None
        on_granted()

    def _withdraw(self) -> None:
        if self.wanted:
            self.account.waiting.remove(self)
            if not self.account.waiting:
                del self._buffers._borrowers[self.account]
        self.account.lent_bytes -= self.size
        self._buffers.used -= self.size
        self.size, self.wanted, self._on_granted = 0, 0, None
