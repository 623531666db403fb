"""Knows the open requests of a runtime, and decides whether one more may enter."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from triolet._errors import OverloadedError, RuntimeClosedError, TrioletError
from triolet.runtime._budget._buffers import Account, Buffers
from triolet.runtime._encoding._request import EncodingRequest
from triolet.runtime._request._line import Line
from triolet.runtime._request._request import Request


class Admission:
    """Every request that computes anything is open inside an `admit`.

    Attributes:
        is_accepting: False once the runtime is draining or closed, or its engine has died.
        line: Where requests wait that chose not to be refused.
    """

    def __init__(self, buffers: Buffers, *, max_running: int, max_waiting: int) -> None:
        self.is_accepting = True
        self.line = Line(self._line_may_try, lambda: bool(self._requests))
        self.max_requests = max_running + max_waiting
        self._max_running = max_running
        self._buffers = buffers
        self._requests: set[Request | EncodingRequest] = set()
        self._request_ended = trio.Event()

    @contextmanager
    def admit(self, request: Request | EncodingRequest) -> Iterator[Account]:
        self.check_accepting()
        limit = self.max_requests
        # A paused request takes no place in the queue: a stalled reader must block nobody.
        if len(self._requests) >= limit and self._count_queued() >= limit:
            raise OverloadedError(
                f"the queue is full, with {limit} requests running or waiting; retry shortly, or "
                "raise --max-waiting (in Python, max_waiting= or wait_for_room=True)"
            )
        with self._buffers.open_account() as account:
            self._requests.add(request)
            try:
                yield account
            finally:
                self._requests.remove(request)
                self._request_ended.set()
                self._request_ended = trio.Event()
                self.line.notice_ended_request()

    def check_accepting(self) -> None:
        if not self.is_accepting:
            raise RuntimeClosedError("the runtime is shutting down and takes no new requests")

    def count_states(self) -> Counter[str]:
        return Counter(request.state for request in self._requests | self.line.requests)

    async def wait_until_empty(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._requests:
            await self._request_ended.wait()

    def interrupt_all(self, error: TrioletError) -> None:
        self.is_accepting = False
        for request in self._requests:
            request.interrupt(error)

    def _count_queued(self) -> int:
        return sum(request.state in ("running", "waiting") for request in self._requests)

    def _line_may_try(self) -> bool:
        """It waits for a free seat, which leaves the queue to the requests that can't wait."""
        return not self.is_accepting or self._count_queued() < self._max_running
