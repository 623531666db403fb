"""The line of requests that chose to wait for room, where others would be refused."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

import attrs
import trio

from triolet._errors import OverloadedError
from triolet.runtime._request._request import Request
from triolet.runtime._request._stream import Stream

# Room mostly comes when a request ends, and the line is told of that. It is not told when a
# request pauses or a reservation shrinks, so it also looks this often.
LOOK_SECONDS = 1


@attrs.define(eq=False)
class Line:
    """Lets requests in one at a time, in order. Until then they hold nothing of the budget.

    Attributes:
        requests: Those that are in the line, the one that is trying to enter included.
    """

    _may_try: Callable[[], bool]
    _has_open_requests: Callable[[], bool]
    requests: set[Request] = attrs.field(factory=set, init=False)
    _front: trio.Lock = attrs.field(factory=trio.Lock, init=False)  # Trio's locks are fair.
    _request_ended: trio.Event = attrs.field(factory=trio.Event, init=False)

    @asynccontextmanager
    async def enter(
        self, request: Request, open_stream: Callable[[], AbstractAsyncContextManager[Stream]]
    ) -> AsyncIterator[Stream]:
        """Wait for the turn of *request*, and then enter *open_stream* until it is not refused.

        Raises:
            OverloadedError: If it is refused while no request is open, whose end could make room.
        """
        async with AsyncExitStack() as entered:
            self.requests.add(request)
            try:
                async with self._front:
                    while (stream := await self._try(entered, open_stream)) is None:
                        self._request_ended = trio.Event()
                        with trio.move_on_after(LOOK_SECONDS):
                            await self._request_ended.wait()
            finally:
                self.requests.remove(request)
            yield stream

    def notice_ended_request(self) -> None:
        self._request_ended.set()

    async def _try(
        self,
        entered: AsyncExitStack,
        open_stream: Callable[[], AbstractAsyncContextManager[Stream]],
    ) -> Stream | None:
        if not self._may_try():
            return None
        try:
            return await entered.enter_async_context(open_stream())
        except OverloadedError:
            if not self._has_open_requests():
                raise
            return None
