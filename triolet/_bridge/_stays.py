"""Jobs that stay inside an ``async with`` on the Trio thread, for a caller on another thread.

So the cancel scopes and the nursery of a request never belong to the caller's own task or frame,
and nothing that the caller does can tangle them.
"""

from __future__ import annotations

from collections import deque
from contextlib import AbstractAsyncContextManager, suppress
from typing import Generic, TypeVar

import trio

from triolet._bridge._portal import Job, Portal
from triolet._errors import TrioletError
from triolet.runtime._output._values import Chunk
from triolet.runtime._request._stream import Stream
from triolet.runtime._runtime import Runtime

T = TypeVar("T")

WINDOW_CHUNKS = 16  # How many may wait on the caller's side, beyond those in the stream's channel.


class _CallerError(Exception):
    """Stands in for the caller's exception, which stays on the caller's own thread."""


class Stay(Job, Generic[T]):
    """Enters a context manager, and stays inside until it is told to leave or is cancelled."""

    def __init__(self, portal: Portal, manager: AbstractAsyncContextManager[T]) -> None:
        super().__init__(portal)
        self._manager = manager
        self._staying = trio.CancelScope()
        self._has_entered = False
        self._caller_failed = False

    def has_answered(self) -> bool:
        """Whether it has entered, or has failed to."""
        return self._has_entered or self.is_done()

    def value(self) -> T:
        """What entering gave or raised. The job must have answered."""
        if not self._has_entered:
            self.raise_error()
        return self._value

    def leave(self, error: BaseException | None) -> None:
        """Begin to leave as the caller does, who has this exception or none."""
        if error is None or isinstance(error, Exception):
            self._caller_failed = error is not None
            self.portal.post(self._staying.cancel)
        else:
            self.cancel()

    def raise_on_leaving(self, error: BaseException | None) -> None:
        """Raise an error that the caller has not seen, unless it has an exception of its own.

        One of Triolet's is not its own: a request fails because its runtime has died.
        """
        if error is None or isinstance(error, TrioletError):
            self.raise_error()

    async def _work(self) -> None:
        with suppress(_CallerError):
            async with self._manager as self._value:
                self._has_entered = True
                self._changed()
                with self._staying:
                    await self._stay()
                if self._caller_failed:
                    raise _CallerError

    async def _stay(self) -> None:
        await trio.sleep_forever()


class RuntimeStay(Stay[Runtime]):
    """Keeps a runtime open, on a portal of its own."""

    def __init__(self, manager: AbstractAsyncContextManager[Runtime]) -> None:
        super().__init__(Portal(), manager)

    def close_portal(self) -> None:
        """A caller that gave up waiting for the runtime to close doesn't wait here either."""
        self.portal.close(wait=self.is_done())


class StreamStay(Stay[Stream]):
    """Keeps a request open, and carries its chunks to the caller's side.

    A chunk counts as taken only when the caller takes it there, in one step with no waiting. So a
    cancelled read loses nothing, and the stream's text, its continuation and a conversation's
    transcript follow what the caller has really seen.
    """

    def __init__(self, portal: Portal, manager: AbstractAsyncContextManager[Stream]) -> None:
        super().__init__(portal, manager)
        self._window = deque[Chunk]()
        self._room: trio.Event | None = None  # It is there while the window may be full.

    def can_take(self) -> bool:
        """Whether `take` has an answer: a chunk, the end of the reply, or an error."""
        return bool(self._window) or self.is_done() or self._value.finish_reason is not None

    def take(self) -> Chunk | None:
        """The next chunk, or None after the last."""
        if self._value.finish_reason:
            return None
        if self.is_done():
            self.raise_error()
            raise RuntimeError("the stream has ended, since it was left or has raised an error")
        return self._take_one()

    def take_ready(self) -> list[Chunk]:
        """All chunks that are ready. It is empty after the last."""
        if (first := self.take()) is None:
            return []
        return [first, *(self._take_one() for _ in range(len(self._window)))]

    def raise_on_leaving(self, error: BaseException | None) -> None:
        if not self._value.finish_reason:  # Nothing can go wrong for a caller that has it all.
            super().raise_on_leaving(error)

    def _take_one(self) -> Chunk:
        chunk = self._value._take(self._window.popleft())
        if (room := self._room) is not None:
            self.portal.post(room.set)
        return chunk

    async def _stay(self) -> None:
        while True:
            self._window.append(await self._value._chunks.receive())
            self._changed()
            while len(self._window) >= WINDOW_CHUNKS:
                self._room = trio.Event()
                # Look again, as the caller may have taken a chunk before it could see the event.
                if len(self._window) >= WINDOW_CHUNKS:
                    await self._room.wait()
                self._room = None
