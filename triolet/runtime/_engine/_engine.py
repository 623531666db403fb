"""The one task that drives the model: plan, run, commit."""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import NoReturn

import trio

from triolet._protocol import BrokenModelError
from triolet.runtime._engine._scheduler import Plan, Scheduler
from triolet.runtime._engine._sequence import Sequence
from triolet.runtime._engine._states import Event
from triolet.runtime._engine._worker import Worker

logger = logging.getLogger("triolet")

TRIM_DELAY = 1.0  # Seconds of idleness before pages go back; a busy pool would fault them in again.
TRIM_BLOCKS = 32  # At a time, since a new request waits for the call in progress.


class Engine:
    """Runs the scheduler's plans on the worker, and tells each reply when its step is over."""

    def __init__(self, scheduler: Scheduler, worker: Worker) -> None:
        self.scheduler = scheduler
        self.worker = worker
        self._listeners: dict[Sequence, Callable[[], None]] = {}
        self._waiters: dict[trio.Event, Callable[[], bool]] = {}
        self._plan: Plan | None = None  # The step that is running.
        self._step_over = trio.Event()
        self._wakeup = trio.Event()
        self._trim_at = math.inf

    @property
    def is_busy(self) -> bool:
        return any(each.is_seated or each.seeks_seat for each in self._listeners)

    @asynccontextmanager
    async def compute(self, sequence: Sequence, on_step: Callable[[], None]) -> AsyncIterator[None]:
        """Advance *sequence* inside the ``async with``, and call *on_step* after each step.

        It is also called in place of a step, whenever the sequence awaits a tile of an image.

        Cancellation:
            Leaving raises the sequence's flag and waits, shielded, until no step uses its blocks.
        """
        with self.scheduler.queue(sequence):
            self._listeners[sequence] = on_step
            self.wake()
            try:
                yield
            finally:
                del self._listeners[sequence]
                sequence.lifecycle.process(Event.LEAVE)
                if self._plan is not None and sequence in self._plan.sequences:
                    self._plan.step.left[self._plan.sequences.index(sequence)] = 1
                    with trio.CancelScope(shield=True):
                        await self._step_over.wait()
                self.wake()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Return once *condition* has held after a plan. A later plan may have undone that."""
        self._waiters[met := trio.Event()] = condition
        try:
            await met.wait()
        finally:
            del self._waiters[met]

    def wake(self) -> None:
        """Plan again: a sequence can run, or blocks have been freed."""
        self._trim_at = trio.current_time() + TRIM_DELAY
        self._wakeup.set()

    async def run(self) -> NoReturn:
        while True:
            self._plan = self.scheduler.plan(trio.current_time())
            self._announce_plan()
            if self._plan is None:
                await self._rest()  # No checkpoint since plan(), so no wake-up is lost.
                continue
            self._step_over = trio.Event()
            try:
                await self._step(self._plan)
            finally:
                self._plan = None
                self._step_over.set()  # Also on failure, or leaving requests would wait forever.

    def _announce_plan(self) -> None:
        for met, condition in self._waiters.items():
            if condition():
                met.set()
        self._notify(self.scheduler.awaiting_tiles)

    def _notify(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if on_step := self._listeners.get(sequence):
                on_step()

    async def _step(self, plan: Plan) -> None:
        started = trio.current_time()
        try:
            results = await self.worker.run(plan.step, plan.grammars)
        except BrokenModelError:
            raise
        except Exception as error:
            logger.exception("a step of %d span(s) failed", len(plan.sequences))
            self.scheduler.fail(plan, f"{type(error).__name__}: {error}")
        else:
            self.scheduler.commit(plan, results, trio.current_time() - started)
        self._notify(plan.sequences)

    async def _rest(self) -> None:
        """Sleep until there is work, and meanwhile give back the memory of what is free."""
        cache = self.scheduler.cache
        self._wakeup = wakeup = trio.Event()
        with trio.move_on_at(min(self._trim_at, cache.next_expiry)):
            await wakeup.wait()
        cache.expire(trio.current_time())
        while not wakeup.is_set():
            blocks = cache.pool.mark_trimmed(TRIM_BLOCKS)
            if not blocks:
                self._trim_at = math.inf
            await self.worker.trim(blocks)
            if not blocks:
                break
