"""One socket under Hypercorn's HTTP/1.1 protocol, in place of Hypercorn's own `TCPServer`.

It makes "a disconnect cancels the scope" true without exception:

* It never stops reading, so it sees the client leave even behind a pipelined request.
* A send can be cancelled, and gives up on a client that takes nothing.
* It speaks HTTP/1.1 only, since Hypercorn's HTTP/2 has no backpressure.
* Whatever goes wrong in it ends this connection alone.
"""

from __future__ import annotations

import logging
import math
import socket
import struct
import sys
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from http import HTTPStatus
from typing import cast

import attrs
import h11
import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.task_group import TaskGroup
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import AppWrapper, ConnectionState

from triolet import OverloadedError, StalledError
from triolet.http import _json, _log
from triolet.http._problems import Problem
from triolet.http._server._exchange import CUTS_STALLS

logger = logging.getLogger("triolet.http")

HEADER_SECONDS = 10
KEEP_ALIVE_SECONDS = 75  # Longer than proxies and SDKs keep theirs, so that they close first.
LINGER_SECONDS = 2
MAX_HEADER_BYTES = 64 * 1024
MAX_HEADERS = 200
RECEIVE_BYTES = 16 * 1024
SEND_BUFFER_BYTES = 32 * 1024  # Left to itself, the kernel buffers megabytes for a stalled client.

# How many requests may begin in one round of the event loop. In a burst the rest wait outside it,
# so that rounds stay short, replies keep flowing, and a health check, which never waits, is quick.
TURNSTILE_WIDTH = 4

_PROTOCOL_ERRORS = {
    431: f"the request has more than {MAX_HEADERS} headers or {MAX_HEADER_BYTES} bytes of them",
    505: "this server speaks HTTP/1.1; put a proxy in front for HTTP/2",
}


@attrs.frozen
class Site:
    """Holds what all connections share."""

    app: AppWrapper
    config: Config
    context: WorkerContext
    stall_timeout: float
    turnstile: trio.Semaphore = attrs.field(factory=lambda: trio.Semaphore(TURNSTILE_WIDTH))


class Connection:
    """Reads from and writes to one client's socket, for as many requests as it sends."""

    def __init__(self, site: Site, sock: socket.socket) -> None:
        self._site = site
        self._socket = sock
        self._scope = trio.CancelScope()
        self._reading = trio.CancelScope()
        self._unsent = bytearray()
        self._sending = trio.Lock()
        self._parser = _Parser(h11.SERVER, max_incomplete_event_size=MAX_HEADER_BYTES)
        self._idle_deadline = math.inf
        self._is_cut = False

    @property
    def is_idle(self) -> bool:
        return self._parser.their_state is h11.IDLE

    async def serve(self, on_buffered: Callable[[int], None]) -> None:
        """Answer requests until either side has had enough. The caller closes the socket.

        Args:
            on_buffered: Told how many bytes of headers and early input the connection holds.
                It raises `OverloadedError` if there is no room for them.
        """
        try:
            with self._scope:
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
                async with TaskGroup() as tasks:
                    with closing(self._make_protocol(tasks)) as protocol:
                        await self._read(protocol, on_buffered)
                    self._scope.cancel()
        except* OSError:
            pass
        except* Exception as errors:
            logger.error("a connection failed", exc_info=errors)
        if not self._is_cut:
            await linger(self._socket)

    def cut(self) -> None:
        """End it now, sends that are shielded included."""
        self._is_cut = True
        self._scope.cancel()
        trio.lowlevel.notify_closing(self._socket)

    def _make_protocol(self, tasks: TaskGroup) -> _Protocol:
        site, state = self._site, ConnectionState({CUTS_STALLS: True})
        client, server = self._socket.getpeername()[:2], self._socket.getsockname()[:2]
        protocol = _Protocol(
            site.app, site.config, site.context, tasks, state, False, client, server, self._handle
        )
        protocol.connection = self._parser
        return protocol

    async def _read(self, protocol: _Protocol, on_buffered: Callable[[int], None]) -> None:
        self._idle_deadline = trio.current_time() + HEADER_SECONDS
        while True:
            data = None
            with trio.CancelScope(deadline=self._idle_deadline) as self._reading:
                data = await receive(self._socket)
            if data == b"":
                return
            if data is not None:
                if self.is_idle and not (self._parser.num_buffered or is_health_check(data)):
                    async with self._site.turnstile:
                        pass
                self._parser.receive_data(data)
            elif trio.current_time() >= self._idle_deadline:
                if self._parser.num_buffered:
                    message = f"the request's headers took more than {HEADER_SECONDS} s"
                    self._say_last(Problem(408, "header_timeout", message))
                return
            await protocol._handle_events()
            num_buffered = self._parser.num_buffered
            if num_buffered > MAX_HEADER_BYTES:
                return
            try:
                on_buffered(self._parser.num_held)
            except OverloadedError as error:
                self._say_last(no_room(error))
                return
            if num_buffered and self.is_idle:
                self._idle_deadline = min(self._idle_deadline, trio.current_time() + HEADER_SECONDS)

    def _say_last(self, problem: Problem) -> None:
        """Tell the client why the connection is about to end, unless a response has begun."""
        if self._parser.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self._unsent += raw_response(problem)
            self._send_some()

    async def _handle(self, event: Event) -> None:
        if isinstance(event, RawData):
            if not self._scope.cancel_called:
                self._unsent += event.data  # So that a cancelled send leaves no torn frame.
                await self._flush()
        elif isinstance(event, Updated):
            self._idle_deadline = (
                trio.current_time() + KEEP_ALIVE_SECONDS if event.idle else math.inf
            )
            self._reading.cancel()  # The next request may have arrived already.
        elif isinstance(event, Closed):
            self._scope.cancel()

    async def _flush(self) -> None:
        self._send_some()
        if not self._unsent:
            return
        patience = self._site.stall_timeout
        async with self._sending:
            backlog, progressed_at = math.inf, trio.current_time()
            while self._unsent and not self._is_cut:
                # A socket turns writable only when much has gone, so look more often than that.
                if (now_behind := len(self._unsent) + _queued(self._socket)) < backlog:
                    progressed_at = trio.current_time()
                backlog = now_behind
                if trio.current_time() - progressed_at >= patience:
                    no_linger = struct.pack("ii", 1, 0)  # Reset, so the kernel keeps nothing.
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
                    self.cut()
                    raise StalledError(f"the client read nothing for {patience:g} s")
                with trio.move_on_after(min(1, patience / 8)), suppress(trio.ClosedResourceError):
                    await trio.lowlevel.wait_writable(self._socket)
                self._send_some()

    def _send_some(self) -> None:
        try:
            if self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            self.cut()


class _Parser(h11.Connection):
    """An h11 parser that never pauses, tells how much it holds, and allows no upgrade."""

    _num_header_bytes = 0

    @property
    def num_buffered(self) -> int:
        return len(self._receive_buffer)

    @property
    def num_held(self) -> int:
        return self.num_buffered + self._num_header_bytes

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        if self.their_state is h11.IDLE:
            early = self.trailing_data[0]  # Old clients send a blank line after a body.
            self._receive_buffer.maybe_extract_at_most(len(early) - len(early.lstrip(b"\r\n")))
        elif self.their_state is not h11.SEND_BODY:
            return h11.NEED_DATA  # Never PAUSED, at which Hypercorn would stop reading.
        event = super().next_event()
        return self._plain_request(event) if isinstance(event, h11.Request) else event

    def _plain_request(self, request: h11.Request) -> h11.Request:
        self._num_header_bytes = len(request.target) + sum(
            128 + len(name) + len(value) for name, value in request.headers
        )
        if not request.http_version.startswith(b"1."):
            raise h11.RemoteProtocolError("not HTTP/1", error_status_hint=505)
        if len(request.headers) > MAX_HEADERS:
            raise h11.RemoteProtocolError("too many headers", error_status_hint=431)
        headers = [(name, value) for name, value in request.headers if name != b"upgrade"]
        if len(headers) == len(request.headers):
            return request
        return h11.Request(
            method=request.method,
            target=request.target,
            headers=headers,
            http_version=request.http_version,
        )


class _Protocol(H11Protocol):
    """Hypercorn's HTTP/1.1 protocol, with its own errors written as JSON."""

    def close(self) -> None:
        self.stream = None  # Or the two would keep the headers, in a cycle.

    async def _send_error_response(self, status_code: int) -> None:
        message = _PROTOCOL_ERRORS.get(status_code, "the request is not valid HTTP/1.1")
        await self.send(RawData(raw_response(Problem(status_code, "bad_http", message))))


def is_health_check(first_bytes: bytes) -> bool:
    return first_bytes.startswith((b"GET /health ", b"GET /health?"))


def no_room(error: OverloadedError) -> Problem:
    return Problem(503, "too_many_connections", str(error))


def raw_response(problem: Problem) -> bytes:
    """Make the answer for a connection that has no usable request, and log it."""
    _log.log_refused_connection(problem)
    return raw_json(problem.status, problem.to_json(), problem.headers)


def raw_json(status: int, value: object, more_headers: Mapping[str, str]) -> bytes:
    body = _json.dump(value)
    headers = {"content-type": "application/json", "content-length": str(len(body))}
    headers |= {"connection": "close", **more_headers}
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + body


async def receive(sock: socket.socket) -> bytes:
    while True:
        try:
            await trio.lowlevel.wait_readable(sock)
            return sock.recv(RECEIVE_BYTES)
        except BlockingIOError:
            continue
        except (OSError, trio.ClosedResourceError):
            return b""


async def linger(sock: socket.socket) -> None:
    """Let the client close first. Closing on unread input resets it before it reads the answer."""
    with suppress(OSError), trio.move_on_after(LINGER_SECONDS):
        sock.shutdown(socket.SHUT_WR)
        while await receive(sock):
            pass


def _queued(sock: socket.socket) -> int:
    """Bytes in the kernel that the client hasn't acknowledged, where the system tells."""
    if sys.platform != "linux":
        return 0
    import fcntl
    import termios

    return cast(int, struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0])
