"""``triolet serve``: a process that is all Triolet's, from the port to the exit status."""

from __future__ import annotations

import ipaddress
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator
from typing import Any

import click
import trio

from triolet._cli._flags import flags_of, running_command
from triolet._nurseries import unwrap_lone_exception
from triolet._open import open_with_settings
from triolet._settings import (
    AccessSettings,
    LogSettings,
    RuntimeSettings,
    ServerSettings,
    choose_model,
    from_environment,
)
from triolet._system._process import settle_heap
from triolet.http._server._gate import Gate
from triolet.http._server._listener import Listener, listen
from triolet.runtime._runtime import Runtime

logger = logging.getLogger("triolet")

SPARE_CONNECTIONS = 1024  # Beyond one for each request: idle ones, paused readers, health checks.
FAREWELL_SECONDS = 1  # For the last events to reach the sockets.


@click.command()
@click.argument("model", required=False)
@flags_of(ServerSettings, AccessSettings, RuntimeSettings, LogSettings)
def serve(**flags: Any) -> None:
    """Serve MODEL, a hub name, a folder or a GGUF file, to OpenAI clients and browsers.

    Each flag is also a variable: --memory-budget is TRIOLET_MEMORY_BUDGET.
    """
    with running_command(flags):
        settings = from_environment(RuntimeSettings, flags)
        server = from_environment(ServerSettings, flags)
        access = from_environment(AccessSettings, flags)
        with listen(server.host, server.port) as sock:
            address = ipaddress.ip_address(sock.getsockname()[0])
            if access.api_key is None and not address.is_loopback:
                message = "listening on %s without --api-key: anyone who can reach it can generate"
                logger.warning(message, address)
            trio.run(_serve, sock, choose_model(flags["model"]), settings, server, access)


async def _serve(
    sock: socket.socket,
    model: str,
    settings: RuntimeSettings,
    server: ServerSettings,
    access: AccessSettings,
) -> None:
    gate = Gate()
    listener = Listener(
        gate,
        max_connections=settings.max_running + settings.max_waiting + SPARE_CONNECTIONS,
        stall_timeout=settings.stall_timeout,
    )
    with (
        unwrap_lone_exception(),
        trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listener.run, sock)
            signals_released = trio.Event()  # Only one task at a time may wait for a signal.
            loading = await nursery.start(_exit_on_signal, signals, signals_released)
            try:
                async with open_with_settings(model, settings, owns_process=True) as runtime:
                    with gate.open(runtime, access):
                        loading.cancel()
                        await signals_released.wait()
                        settle_heap()
                        logger.info("serving on %s", _url(sock))
                        await _drain_on_signal(runtime, signals, server.drain_timeout)
            finally:  # Also when the engine has died, so that clients hear of it.
                with trio.move_on_after(FAREWELL_SECONDS, shield=True):
                    await listener.wait_until_idle()
            nursery.cancel_scope.cancel()


def _url(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _exit_on_signal(
    signals: AsyncIterator[int],
    released: trio.Event,
    task_status: trio.TaskStatus[trio.CancelScope],
) -> None:
    """A download or a compilation can't be cancelled, and nothing needs saving yet."""
    with trio.CancelScope() as scope:
        task_status.started(scope)
        os._exit(130 if await anext(signals) == signal.SIGINT else 0)
    released.set()


async def _drain_on_signal(runtime: Runtime, signals: AsyncIterator[int], timeout: float) -> None:
    """SIGTERM lets replies finish. Ctrl-C doesn't, and nor does a second signal."""
    if await anext(signals) != signal.SIGTERM:
        return
    logger.info("draining: open replies have %g s to finish", timeout)
    async with trio.open_nursery() as nursery:

        async def drain() -> None:
            await runtime.drain(timeout)
            nursery.cancel_scope.cancel()

        nursery.start_soon(drain)
        await anext(signals)
        nursery.cancel_scope.cancel()
