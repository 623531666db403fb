"""A thread that runs Trio, and the jobs that other threads give it.

A job's state can be read from any thread, and a caller waits for it by having itself woken. The
two sides share no lock, since Ctrl-C can interrupt a caller anywhere and would leave it held.
"""

from __future__ import annotations

import abc
import contextvars
import queue
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import trio

from triolet._errors import RuntimeClosedError

T = TypeVar("T")


class Portal:
    """Owns the Trio thread of one runtime, from when it is made until `close`."""

    def __init__(self) -> None:
        self._nursery: trio.Nursery | None = None  # None once it takes no more jobs.
        started = queue.SimpleQueue[trio.lowlevel.TrioToken | Exception]()
        # In a new context, or libraries would take the thread for a part of the caller's loop.
        self._thread = threading.Thread(
            target=contextvars.Context().run,
            args=[self._run, started],
            name="triolet-trio",
            daemon=True,
        )
        self._thread.start()
        if isinstance(token := started.get(), Exception):
            raise token
        self._token = token

    def close(self, *, wait: bool) -> None:
        """Cancel every job and end the thread. That is quick once the runtime has closed."""

        def cancel_all() -> None:
            if self._nursery is not None:
                self._nursery.cancel_scope.cancel()
                self._nursery = None

        self.post(cancel_all)
        if wait:
            self._thread.join()

    def post(self, function: Callable[[], object]) -> bool:
        """Have the Trio thread call *function* soon, and in order. False if it has ended."""
        try:
            self._token.run_sync_soon(function)
        except trio.RunFinishedError:
            return False
        return True

    def call(self, function: Callable[[], T]) -> T:
        """Call a quick *function* on the Trio thread, and block until it returns.

        Raises:
            RuntimeClosedError: If the portal has closed.
        """

        async def run() -> T:
            return function()

        if threading.current_thread() is self._thread:  # As from a handler of the log.
            return function()
        job = Call(self, run)
        job.start()
        job.block_until(job.is_done)
        return job.result()

    def call_even_if_closed(self, function: Callable[[], T]) -> T:
        """As `call`, for a function that only needs that no task runs meanwhile."""
        with suppress(RuntimeClosedError):
            return self.call(function)
        self._thread.join()
        return function()

    def _run(self, started: queue.SimpleQueue[trio.lowlevel.TrioToken | Exception]) -> None:
        async def serve() -> None:
            async with trio.open_nursery() as self._nursery:
                started.put(trio.lowlevel.current_trio_token())
                await trio.sleep_forever()

        try:
            trio.run(serve)
        except OSError as error:  # The process may have no descriptors left for an event loop.
            started.put(error)


class Job(abc.ABC):
    """A task on the Trio thread, as another thread sees it. Its error is kept for that thread."""

    def __init__(self, portal: Portal) -> None:
        self.portal = portal
        self._scope = trio.CancelScope()
        self._has_begun = False
        self._is_done = False
        self._error: BaseException | None = None
        self._wakers = deque[Callable[[], object]]()

    def is_done(self) -> bool:
        """Whether the task has ended, and so has given back all that it held."""
        return self._is_done

    def start(self) -> None:
        if not self.portal.post(self._begin):
            self._end(_closed())

    def cancel(self) -> None:
        """Make it end soon. That works even if Ctrl-C came before or during `start`."""

        def cancel() -> None:
            self._scope.cancel()
            if not self._has_begun:
                self._end(None)

        if not self.portal.post(cancel):
            self._is_done = True

    def wake_on_change(self, wake: Callable[[], object]) -> None:
        """Have *wake* called once, on the Trio thread. Look at the state again before sleeping."""
        self._wakers.append(wake)

    def block_until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        """Block this thread until *condition* holds, or nothing has changed for *timeout*."""
        with suppress(queue.Empty):
            while not condition():
                woken = queue.SimpleQueue[None]()
                self.wake_on_change(partial(woken.put, None))
                if not condition():
                    woken.get(timeout=timeout)

    def raise_error(self) -> None:
        """Raise the error that it ended with, if there is one that has not been raised yet."""
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None  # Its traceback leads back here.

    @abc.abstractmethod
    async def _work(self) -> None: ...

    def _begin(self) -> None:
        self._has_begun = True
        if self.portal._nursery is None:
            self._end(_closed())
        else:
            self.portal._nursery.start_soon(self._run)

    async def _run(self) -> None:
        try:
            with self._scope:
                await self._work()
        except trio.Cancelled:
            self._end(_closed())
            raise
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        self._error, self._is_done = error, True
        self._changed()

    def _changed(self) -> None:
        for _ in range(len(self._wakers)):
            self._wakers.popleft()()


class Call(Job, Generic[T]):
    """Awaits one call of an async function."""

    def __init__(self, portal: Portal, function: Callable[[], Awaitable[T]]) -> None:
        super().__init__(portal)
        self._function = function

    def result(self) -> T:
        """What the function returned or raised. The job must be done, and not cancelled."""
        self.raise_error()
        return self._result

    async def _work(self) -> None:
        self._result = await self._function()


def _closed() -> RuntimeClosedError:
    return RuntimeClosedError("the runtime has closed")
