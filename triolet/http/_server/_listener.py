"""Accepts connections, as many as the limit and the memory budget allow."""

from __future__ import annotations

import errno
import logging
import os
import socket
from contextlib import ExitStack, suppress
from typing import NoReturn

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.worker_context import WorkerContext

from triolet import OverloadedError, StartupError
from triolet._system._process import raise_descriptor_limit
from triolet.http._problems import Problem
from triolet.http._server._connection import Connection, Site, linger, raw_response
from triolet.http._server._gate import Gate

logger = logging.getLogger("triolet.http")

BACKLOG = 4096
CONNECTION_BYTES = 48 * 1024  # Its tasks, parser and buffers, and Quart's objects for a request.
HEADER_COPIES = 4
MAX_REFUSING = 128  # Refused connections that are kept open until they have read why.
SPARE_DESCRIPTORS = MAX_REFUSING + 64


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
        self._max_connections = min(max_connections, raise_descriptor_limit() - SPARE_DESCRIPTORS)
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
            for _ in range(32):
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
            reservation = None
            try:
                if len(self._connections) >= self._max_connections:
                    raise OverloadedError(
                        f"the server has its limit of {self._max_connections} open connections; "
                        "retry shortly, or raise --max-waiting"
                    )
                if self._gate.runtime is not None:
                    reservation = held.enter_context(self._gate.runtime.reserve(CONNECTION_BYTES))
            except OverloadedError as error:
                await self._refuse(sock, Problem(503, "too_many_connections", str(error)))
                return

            def may_hold(size: int) -> bool:
                with suppress(OverloadedError):
                    if reservation is not None:
                        reservation.resize(CONNECTION_BYTES + HEADER_COPIES * max(0, size - 4096))
                    return True
                return False

            connection = Connection(self._site, sock)
            self._connections.add(connection)
            held.callback(self._connections.remove, connection)
            await connection.serve(may_hold)

    async def _refuse(self, sock: socket.socket, problem: Problem) -> None:
        with suppress(OSError):
            sock.send(raw_response(problem))
        if self._num_refusing < MAX_REFUSING:
            self._num_refusing += 1
            try:
                await linger(sock)
            finally:
                self._num_refusing -= 1
