"""Runs the passes of all encoders on the model's thread, by turns with its steps.

A pass pauses in each layer. If it has had its turn by then, the pause runs the calls that are
waiting for the thread, and the pass goes on when they have returned. Such a call is usually a
step, so replies go on streaming. It may also be one pass of small jobs, which thus get past a long
one. So at most two passes hold memory at once, and `working_bytes` is set aside for them.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import trio

from triolet._errors import GenerationError
from triolet._protocol import Encoder, Floats
from triolet._system._memory import trim_heap
from triolet.runtime._encoding._batches import Batcher, Job, Row, small_tokens
from triolet.runtime._engine._engine import TRIM_DELAY
from triolet.runtime._engine._worker import ModelThread

logger = logging.getLogger("triolet")

TURN_SECONDS = 0.025  # A turn lasts this long, or as long as the calls before it took.


def working_bytes(encoders: Iterable[Encoder[Any]]) -> int:
    """Return the most memory that passes hold at once: the largest one, and a small one."""
    largest = small = 0
    for encoder in encoders:
        largest = max(largest, encoder.pass_bytes(max(encoder.max_tokens, encoder.batch_tokens)))
        num_tokens = small_tokens(encoder)
        small = max(small, encoder.pass_bytes(num_tokens) if num_tokens else 0)
    return largest + small


class _Left(BaseException):
    """Ends a pass because one of its requests has left. No library takes it for its own error."""


class PassRunner:
    """Encodes the jobs of all requests.

    Attributes:
        used: How much of `working_bytes` the open passes may be holding.
    """

    def __init__(self, thread: ModelThread) -> None:
        self._thread = thread
        self._batcher = Batcher()
        self._listeners: dict[Job, trio.Event] = {}  # Each is set when a pass of its job ends.
        self._passes: list[Sequence[Row]] = []  # Those that are open.
        self._wakeup = trio.Event()
        self.used = 0

    async def encode(self, job: Job) -> list[Floats]:
        """Return a result for each of the job's items.

        Cancellation:
            Any pass that has one of its items stops within a layer. This waits for that, shielded.

        Raises:
            GenerationError: If the encoder fails on one of them.
        """
        self._batcher.jobs.append(job)
        self._wakeup.set()
        try:
            while not job.is_over:
                await self._wait_for_pass(job)
        finally:
            job.has_left = True
            self._batcher.jobs.remove(job)
            with trio.CancelScope(shield=True):
                while any(row.job is job for rows in self._passes for row in rows):
                    await self._wait_for_pass(job)
        if job.failure is not None:
            raise GenerationError(f"the model failed: {job.failure}")
        return [job.results[number] for number in range(len(job.items))]

    async def run(self) -> NoReturn:
        trim_at = math.inf
        while True:
            if await self._run_next_batch():
                trim_at = trio.current_time() + TRIM_DELAY
                continue
            self._wakeup = trio.Event()  # No checkpoint since looking, so no wake-up is lost.
            with trio.move_on_at(trim_at) as resting:
                await self._wakeup.wait()
            if resting.cancelled_caught:
                await self._thread.call(trim_heap)
                trim_at = math.inf

    async def _wait_for_pass(self, job: Job) -> None:
        self._listeners[job] = ended = trio.Event()
        try:
            await ended.wait()
        finally:
            del self._listeners[job]

    async def _run_next_batch(self) -> bool:
        """Run a batch, and small ones while it lasts. Return False at once if there is none."""
        if not (rows := self._batcher.next_batch()):
            return False
        is_open = True

        async def run_small_batches() -> None:
            while is_open:
                self._wakeup = trio.Event()
                if not await self._run_batch(self._batcher.next_small_batch()):
                    await self._wakeup.wait()

        # A pass that starts in another's pause must end before that one goes on. So each large
        # pass reaches the thread while no small one is open, or it could hold that one up.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_small_batches)
            retries = await self._run_pass(rows)
            is_open = False
            self._wakeup.set()
        for retry in retries:
            await self._run_batch(retry)
        return True

    async def _run_batch(self, rows: Sequence[Row]) -> bool:
        """Run passes until each row has a result or its job is over. Say if there was any row."""
        if not (rows := [row for row in rows if not row.job.is_over]):
            return False
        for retry in await self._run_pass(rows):
            await self._run_batch(retry)
        return True

    async def _run_pass(self, rows: Sequence[Row]) -> list[Sequence[Row]]:
        """Run one pass, and return the batches that must be tried in its place if it broke off."""
        encoder, jobs = rows[0].job.encoder, {row.job for row in rows}
        size = encoder.pass_bytes(len(rows) * max(len(row.item) for row in rows))
        clock = trio.lowlevel.current_clock().current_time

        def abandon() -> None:
            for job in jobs:
                job.failure = "the runtime has closed"

        self._passes.append(rows)
        self.used += size
        try:
            outcome = await self._thread.call(lambda: self._encode(rows, clock), abandon)
        finally:
            self.used -= size
            self._passes.remove(rows)
            for job in jobs & self._listeners.keys():
                self._listeners[job].set()
        if outcome is None:
            return [rows]  # Without those that left, and with no newcomer, so this comes to an end.
        if not isinstance(outcome, str):
            for row, result in zip(rows, outcome, strict=True):
                row.job.results[row.number] = result
        elif len(rows) > 1:
            return [[row] for row in rows]  # To find the one that is to blame.
        else:
            rows[0].job.failure = f"{outcome} (at index {rows[0].number})"
        return []

    def _encode(
        self, rows: Sequence[Row], clock: Callable[[], float]
    ) -> Sequence[Floats] | str | None:
        """On the model's thread, return the results, or why they failed, or None if one left.

        No exception leaves the thread, since its frames would keep the pass's tensors alive.
        """
        jobs = {row.job for row in rows}
        turn_ends = clock() + TURN_SECONDS

        def pause() -> None:
            nonlocal turn_ends
            if (now := clock()) >= turn_ends and self._thread.run_waiting_calls():
                resumed = clock()
                turn_ends = resumed + max(TURN_SECONDS, resumed - now)
            if any(job.is_over for job in jobs):
                raise _Left

        try:
            pause()
            return rows[0].job.encoder.encode([row.item for row in rows], pause)
        except _Left:
            return None
        except Exception as error:
            logger.exception("an encoder's pass of %d item(s) failed", len(rows))
            return f"{type(error).__name__}: {error}"
