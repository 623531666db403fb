"""Threads that work through a step's phases together, without the GIL.

A phase is a number of independent items. Each member has a share of them, and takes from the
others' once its own is gone. Members wait for the work, never for each other: whoever finishes
a phase opens the next, and one that the system has not yet woken holds nobody up.

A share is a ticket of 64 bits that packs the phase, the end of the share and its next item, so
one atomic addition claims an item and says what it is. A member touches a step's data only
between claiming an item and reporting it done. A late one therefore does no harm.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

import numpy as np
from numba import types
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet.model._native._jit import inline
from triolet.model._native._memory import address, atomic_add, atomic_load, atomic_store, pause

Board = NDArray[np.int64]  # A row for each member's ticket, then these two.
_UNFINISHED, _STATUS = -2, -1
_IN_STEP, _CLOSED, _READER, _WRITER = range(4)  # The status row's columns.
_ROW_WORDS = 16  # Two cache lines, since CPUs fetch them in pairs.
_BITS = 24
_MASK = (1 << _BITS) - 1
_SPINS, _YIELDS, _NAP_MICROSECONDS = 200, 300, 200
NO_ITEM = -1

_read, _write = (
    types.ExternalFunction(name, types.intp(types.intc, types.intp, types.intp))
    for name in ("read", "write")
)
_sched_yield = types.ExternalFunction("sched_yield", types.intc())
_usleep = types.ExternalFunction("usleep", types.intc(types.intc))


class Team:
    """The calling thread is member 0, and the others are threads that sleep on a pipe when idle."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.board: Board = np.zeros((size + 2, _ROW_WORDS), np.int64)
        self._helpers: list[threading.Thread] = []
        self._pipe: tuple[int, ...] = ()

    def start(self, work: Callable[[int], object]) -> None:
        """Run ``work(member)`` in each helper's thread; it must loop on `wait_for_step`."""
        self.board[_STATUS, [_READER, _WRITER]] = self._pipe = os.pipe()
        try:
            for member in range(1, self.size):
                helper = threading.Thread(None, work, "triolet-cpu", (member,), daemon=True)
                helper.start()
                self._helpers.append(helper)
        except RuntimeError as error:
            self.close()
            raise StartupError(f"{error}; lower --threads from {self.size}") from None

    def close(self) -> None:
        if self._pipe:
            (reader, writer), self._pipe = self._pipe, ()
            self.board[_STATUS, _CLOSED] = 1
            os.write(writer, bytes(self.size))
            while self._helpers:
                self._helpers.pop().join()
            os.close(reader)
            os.close(writer)


@inline
def count_members(board: Board) -> int:
    return len(board) - 2


@inline
def start_step(board: Board) -> None:
    atomic_store(board, (len(board) + _STATUS, _IN_STEP), 1)
    # Any byte wakes one helper.
    _write(board[_STATUS, _WRITER], address(board), count_members(board) - 1)


@inline
def wait_for_step(board: Board, member: int) -> bool:
    """Sleep until there may be work, or return False if the team has been closed."""
    _read(board[_STATUS, _READER], address(board[member, 1:]), 1)
    return not atomic_load(board, (len(board) + _STATUS, _CLOSED))


@inline
def end_step(board: Board) -> None:
    atomic_store(board, (len(board) + _STATUS, _IN_STEP), 0)


@inline
def in_step(board: Board) -> bool:
    return bool(atomic_load(board, (len(board) + _STATUS, _IN_STEP)))


@inline
def open_phase(board: Board, phase: int, num_items: int) -> None:
    size = count_members(board)
    atomic_store(board, (len(board) + _UNFINISHED, 0), num_items)
    for member in range(size):  # The last share is never empty, so the phase can't end meanwhile.
        first, end = num_items * member // size, num_items * (member + 1) // size
        atomic_store(board, (member, 0), (phase << _BITS | end) << _BITS | first)


@inline
def claim(board: Board, member: int) -> tuple[int, int]:
    """Return a phase and one of its items, or `NO_ITEM` for both."""
    size = count_members(board)
    for owner in range(member, member + size):
        place = owner - size * (owner >= size), 0
        if _has_item(atomic_load(board, place)):
            ticket = atomic_add(board, place, 1)
            if _has_item(ticket):
                return ticket >> 2 * _BITS, ticket & _MASK
    return NO_ITEM, NO_ITEM


@inline
def _has_item(ticket: int) -> bool:
    return ticket & _MASK < ticket >> _BITS & _MASK


@inline
def report(board: Board, num_done: int) -> bool:
    """Count items as done, and return whether they were the last of their phase."""
    return bool(atomic_add(board, (len(board) + _UNFINISHED, 0), -num_done) == num_done)


@inline
def idle(tries: int) -> None:
    """Pass a moment, after finding nothing to claim so many times in a row."""
    if tries < _SPINS:
        pause()
    elif tries < _SPINS + _YIELDS:  # The member that holds the last item may need this core.
        _sched_yield()
    else:  # Or it has lost its own to another program. An idle core invites it over.
        _usleep(_NAP_MICROSECONDS)
