"""Runs chores: the work for a request that is not a step, such as tokenizing or compiling.

A chore runs in a thread, from its request's own task, so leaving cancels it. It reserves memory
from the *workspace*, a part of the budget that only chores use, before it takes any.

One chore computes at a time, for a few milliseconds. Turns go to the oldest and to the shortest
alternately, so that a long chore neither blocks a short one nor starves. Passing a turn takes a
round of the event loop, so a few chores that should need less than one may start out of turn.

The oldest may have two thirds of the workspace, or more if the largest image needs that, and the
others share the rest. So the oldest can always finish, and one that has to wait for memory gets it
at the latest when it is the oldest.
The longer a chore is, the more of the shared part it must leave free for shorter ones.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar, cast

import attrs
import trio

from triolet._errors import RequestTooLargeError
from triolet._protocol import Allowance
from triolet._units import format_size

T = TypeVar("T")

TURN_SECONDS = 0.003
MAX_OUT_OF_TURN = 4
FIRST_BYTES = 128 * 1024  # For its thread, and so that a small chore never has to ask for more.
MIDDLING_SECONDS = 0.05  # A chore this long must leave half of the shared part free.


@attrs.define(eq=False)
class _Chore:
    """The `Allowance` of one chore, and what the workspace knows of it."""

    _workspace: Workspace
    _param: str
    seconds: float  # How long it was expected to take, plus how long it has computed.
    wanted: int  # What it must be granted before its next turn.
    granted: int = 0
    turn: trio.Event | None = None  # Set while it waits for one.
    _reserved: int = 0
    turn_began: float = 0.0

    def reserve(self, size: int) -> None:
        self._reserved += size
        if self._reserved > self.granted:
            self.check_possible(self._reserved)
            # An eighth more, so that many small reservations make few trips to the Trio thread.
            self.wanted = min(self._reserved * 9 // 8, self._workspace.most)
            self.wait_in_thread()

    def pause(self) -> None:
        if time.monotonic() - self.turn_began > TURN_SECONDS:
            self.wait_in_thread()

    def check_possible(self, size: int) -> None:
        if size > self._workspace.most:
            raise RequestTooLargeError(
                f"preparing {self._param} would take more than the limit of "
                f"{format_size(self._workspace.most)} of working memory; make it smaller",
                self._param,
            )

    def begin_turn(self) -> None:
        assert self.turn is not None
        self.turn.set()
        self.turn, self.granted = None, self.wanted

    def wait_in_thread(self) -> None:
        self.seconds += time.monotonic() - self.turn_began
        trio.from_thread.run(self.wait_for_turn)
        self.turn_began = time.monotonic()

    async def wait_for_turn(self) -> None:
        self.turn = turn = trio.Event()
        self._workspace._end_turn(self)
        await turn.wait()

    # Trio calls these two as it would a limiter's. The second comes when the thread has ended.

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        self._workspace._chores.append(self)
        try:
            await self.wait_for_turn()
        except BaseException:
            self.release_on_behalf_of(borrower)
            raise

    def release_on_behalf_of(self, borrower: object) -> None:
        self._workspace._chores.remove(self)
        self._workspace._end_turn(self)


class Workspace:
    """Shares memory and turns among the chores of all requests."""

    def __init__(self, total: int, largest_chore: int = 0) -> None:
        self.most = max(total * 2 // 3, largest_chore)
        self._shared = total - self.most
        self._chores: list[_Chore] = []  # The oldest first.
        self._computing: _Chore | None = None
        self._out_of_turn: set[_Chore] = set()
        self._is_oldests_turn = False

    @property
    def used(self) -> int:
        return sum(chore.granted for chore in self._chores)

    async def run(self, work: Callable[[Allowance], T], param: str, seconds: float) -> T:
        """Run a chore that works in pieces, and is expected to take about that many seconds.

        Cancellation:
            It stops at the end of a piece, and has given its memory back when this returns.

        Raises:
            RequestTooLargeError: If it needs too much memory. The error blames *param*.
        """
        chore = _Chore(self, param, seconds, FIRST_BYTES)
        return await _in_thread(lambda: work(chore), chore, abandon_on_cancel=False)

    async def run_whole(self, work: Callable[[], T], param: str, size: int) -> T:
        """Run a library's call, which can't be cut into pieces but doesn't hold the GIL.

        It waits for *size* bytes and for a turn to start, and then runs beside the other chores.

        Cancellation:
            The call is abandoned. Its memory stays reserved until it has ended.
        """
        chore = _Chore(self, param, 0, FIRST_BYTES + size)
        chore.check_possible(chore.wanted)
        token = trio.lowlevel.current_trio_token()

        def run() -> T:
            token.run_sync_soon(self._end_turn, chore)
            return work()

        return await _in_thread(run, chore, abandon_on_cancel=True)

    def _end_turn(self, chore: _Chore) -> None:
        """Note that this chore is not computing, and let whichever may go on."""
        self._out_of_turn.discard(chore)
        if self._computing is chore:
            self._computing = None
        while self._computing is None or len(self._out_of_turn) < MAX_OUT_OF_TURN:
            spare = self._shared - sum(other.granted for other in self._chores[1:])
            ready = [it for it in self._chores if it.turn is not None and self._fits(it, spare)]
            if not ready:
                return
            chosen = min(ready, key=lambda each: each.seconds)
            if self._computing is None:
                self._is_oldests_turn = not self._is_oldests_turn
                self._computing = chosen = ready[0] if self._is_oldests_turn else chosen
            elif chosen.seconds < TURN_SECONDS and not chosen.granted:
                self._out_of_turn.add(chosen)
            else:
                return
            chosen.begin_turn()

    def _fits(self, chore: _Chore, spare: int) -> bool:
        """One that grows in the shared part must leave room for smaller and shorter ones."""
        more = chore.wanted - chore.granted
        if chore is self._chores[0] or not more:
            return True
        for_shorter = self._shared * chore.seconds / (chore.seconds + MIDDLING_SECONDS)
        return more + max(chore.wanted, for_shorter) <= spare


async def _in_thread(work: Callable[[], T], chore: _Chore, *, abandon_on_cancel: bool) -> T:
    """An error is carried back by hand, since Trio would keep it and its frames in a cycle."""
    results: list[T] = []
    errors: list[BaseException] = []
    is_awaited = True

    def run() -> None:
        chore.turn_began = time.monotonic()
        try:
            results.append(work())
        except BaseException as error:
            if is_awaited:
                errors.append(error)

    try:
        limiter = cast(trio.CapacityLimiter, chore)
        await trio.to_thread.run_sync(run, abandon_on_cancel=abandon_on_cancel, limiter=limiter)
    finally:
        is_awaited = False
    if errors:
        raise errors.pop()
    return results.pop()
