"""Accepts connections, as many as the limit and the memory budget allow."""

from __future__ import annotations

import errno
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.worker_context import WorkerContext

from triolet import OverloadedError, StartupError
from triolet._system._process import raise_descriptor_limit
from triolet.http._problems import Problem
from triolet.http._server._connection import (
    RECEIVE_BYTES,
    Connection,
    Site,
    is_health_check,
    linger,
    no_room,
    raw_json,
    raw_response,
    receive,
)
from triolet.http._server._gate import Gate

logger = logging.getLogger("triolet.http")

BACKLOG = 4096
CONNECTION_BYTES = 48 * 1024  # Its tasks, parser and buffers, and Quart's objects for a request.
HEADER_COPIES = 4
CONNECTIONS_SHARE = 3 / 8  # Of the request buffers. The rest is for what their requests need.
MAX_REFUSING = 1024  # Refused connections that are kept open until they have read why.
GLANCE_SECONDS = 0.2  # How long one of those may take to show that it is a health check.
SPARE_DESCRIPTORS = 64


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = socket.create_server((host.strip("[]"), port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            message = f"port {port} on {host} is in use; stop what has it, or choose another --port"
        else:
            cause = os.strerror(number) if number > 0 else "unknown host"
            message = f"can't listen on {host} port {port}: {cause}; check --host and --port"
        raise StartupError(message) from None
    sock.setblocking(False)
    return sock


class Listener:
    """Gives each connection a task, and turns away those that there is no room for."""

    def __init__(self, gate: Gate, *, max_connections: int, stall_timeout: float) -> None:
        config = Config()
        config.errorlog = logger
        config.include_server_header = False
        config.keep_alive_max_requests = 10**9
        config.max_app_queue_size = 2
        self._gate = gate
        self._site = Site(ASGIWrapper(gate), config, WorkerContext(None), stall_timeout)
        num_descriptors = raise_descriptor_limit() - SPARE_DESCRIPTORS
        self._max_refusing = min(MAX_REFUSING, num_descriptors // 8)
        self._max_connections = min(max_connections, num_descriptors - self._max_refusing)
        self._held_bytes = 0  # By all connections.
        self._connections: set[Connection] = set()
        self._num_refusing = 0

    async def run(self, listening: socket.socket) -> NoReturn:
        async with trio.open_nursery() as nursery:
            try:
                while True:
                    await trio.lowlevel.wait_readable(listening)
                    await self._accept(listening, nursery)
            finally:
                for connection in self._connections:
                    connection.cut()

    async def wait_until_idle(self) -> None:
        """Return once every response has been handed to the kernel."""
        while not all(each.is_idle for each in self._connections):  # noqa: ASYNC110
            await trio.sleep(0.01)

    async def _accept(self, listening: socket.socket, nursery: trio.Nursery) -> None:
        try:
            for _ in range(256):
                sock, _ = listening.accept()
                sock.setblocking(False)
                nursery.start_soon(self._serve, sock)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:  # Out of descriptors or buffers, for now.
            logger.warning("can't accept a connection: %s", error)
            await trio.sleep(0.1)

    async def _serve(self, sock: socket.socket) -> None:
        with sock, ExitStack() as held:
            try:
                resize = held.enter_context(self._admit())
            except OverloadedError as error:
                await self._refuse(sock, no_room(error))
                return

            def hold_headers(size: int) -> None:
                resize(CONNECTION_BYTES + HEADER_COPIES * max(0, size - 4096))

            connection = Connection(self._site, sock)
            self._connections.add(connection)
            held.callback(self._connections.remove, connection)
            await connection.serve(hold_headers)

    @contextmanager
    def _admit(self) -> Iterator[Callable[[int], None]]:
        """Reserve a connection's memory, and give a function that resizes the reservation."""
        if len(self._connections) >= self._max_connections:
            raise OverloadedError(
                f"the server has its limit of {self._max_connections} open connections; "
                "retry shortly, or raise --max-waiting"
            )
        if (runtime := self._gate.runtime) is None:
            yield lambda size: None
            return
        most, own_bytes = CONNECTIONS_SHARE * runtime.limits.buffer_bytes, 0

        def resize(size: int) -> None:
            nonlocal own_bytes
            if size > own_bytes and self._held_bytes + size - own_bytes > most:
                raise OverloadedError(
                    "open connections have all the memory that they may take; retry shortly, or "
                    "raise --memory-budget"
                )
            reservation.resize(size)
            self._held_bytes += size - own_bytes
            own_bytes = size

        with runtime.reserve(0) as reservation:
            resize(CONNECTION_BYTES)
            try:
                yield resize
            finally:
                resize(0)

    async def _refuse(self, sock: socket.socket, problem: Problem) -> None:
        """A full server is still a healthy one, so a health check gets its usual answer."""
        may_wait = self._num_refusing < self._max_refusing
        self._num_refusing += may_wait
        try:
            is_checking = await _is_health_check(sock, GLANCE_SECONDS if may_wait else 0)
            if is_checking and self._gate.runtime is not None and self._gate.runtime.accepting:
                answer = raw_json(200, {"status": "ok"}, {})
            else:
                answer = raw_response(problem)
            with suppress(OSError):
                sock.send(answer)
            if may_wait:
                await linger(sock)
        finally:
            self._num_refusing -= may_wait


async def _is_health_check(sock: socket.socket, seconds: float) -> bool:
    """Read what has arrived, or else what arrives in that time."""
    with suppress(OSError):
        return is_health_check(sock.recv(RECEIVE_BYTES))
    with trio.move_on_after(seconds):
        return is_health_check(await receive(sock))
    return False
