"""The one thread that calls the model."""

from __future__ import annotations

import contextvars
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Protocol, TypeVar

import attrs
import trio

from triolet._protocol import Grammar, Model, SpanResult, Step
from triolet._system._memory import trim_heap

T = TypeVar("T")


class Worker(Protocol):
    """The model's blocking calls, to be awaited. They run in order, and none is ever abandoned."""

    async def run(self, step: Step, grammars: Mapping[int, Grammar]) -> Sequence[SpanResult]:
        """Give the spans at these indices their grammars' masks, and run the step.

        Cancellation:
            It raises every flag, and waits until the model has let go of the blocks.
        """

    async def trim(self, blocks: Sequence[int]) -> None:
        """Give back the memory of these blocks, or with none, what the heap has to spare."""

    async def read_blocks(self, blocks: Sequence[int], into: Sequence[memoryview]) -> None: ...

    async def write_blocks(self, blocks: Sequence[int], data: Sequence[memoryview]) -> None: ...


class ModelThread:
    """Always the same thread, unlike `trio.to_thread`: back ends keep per-thread state."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    @contextmanager
    def running(self) -> Iterator[None]:
        # In a new context, or libraries would take the thread for a part of Trio's loop.
        thread = threading.Thread(
            target=contextvars.Context().run, args=[self._serve], name="triolet-model", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            self._jobs.put(None)
            thread.join()  # Quick, since no call is ever abandoned.

    async def call(self, function: Callable[[], T], hurry: Callable[[], object] | None = None) -> T:
        """Run *function*. If cancelled once it has begun, call *hurry* and go on waiting."""
        future: Future[T] = Future()
        done, token = trio.Event(), trio.lowlevel.current_trio_token()

        def job() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            token.run_sync_soon(done.set)

        self._jobs.put(job)
        try:
            await done.wait()
        except BaseException:
            if hurry is not None:
                hurry()
            if not future.cancel():
                with trio.CancelScope(shield=True):
                    await done.wait()
            raise
        return future.result()

    def run_waiting_calls(self) -> bool:
        """From within a long call, run those that wait behind it. Say whether there were any."""
        num_waiting = self._jobs.qsize()
        for _ in range(num_waiting):
            if not self._jobs.empty():  # One of them may have run the others in this same way.
                job = self._jobs.get()
                assert job is not None  # The thread is never stopped during a call.
                job()
        return num_waiting > 0

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # Or an idle thread would keep the last step alive.


class ThreadWorker:
    """The `Worker` of a real model."""

    def __init__(self, thread: ModelThread, model: Model) -> None:
        self._thread = thread
        self._model = model

    async def run(self, step: Step, grammars: Mapping[int, Grammar]) -> Sequence[SpanResult]:
        def raise_every_flag() -> None:
            for index in range(len(step.left)):
                step.left[index] = 1

        def run() -> Sequence[SpanResult]:
            return self._model.run(_with_masks(step, grammars) if grammars else step)

        return await self._thread.call(run, raise_every_flag)

    async def trim(self, blocks: Sequence[int]) -> None:
        await self._thread.call((lambda: self._model.trim(blocks)) if blocks else trim_heap)

    async def read_blocks(self, blocks: Sequence[int], into: Sequence[memoryview]) -> None:
        await self._thread.call(lambda: list(map(self._model.read_block, blocks, into)))

    async def write_blocks(self, blocks: Sequence[int], data: Sequence[memoryview]) -> None:
        await self._thread.call(lambda: list(map(self._model.write_block, blocks, data)))


def _with_masks(step: Step, grammars: Mapping[int, Grammar]) -> Step:
    """A mask can take milliseconds to make, so this is done on the model's thread."""
    spans = list(step.spans)
    for index, grammar in grammars.items():
        if not step.left[index]:
            spans[index] = attrs.evolve(spans[index], mask=grammar.mask())
    return Step(tuple(spans), step.left)
