"""``hypercorn -k trio triolet.asgi:app``, with settings from ``TRIOLET_*`` variables."""

from __future__ import annotations

import logging

import trio
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, Scope

from triolet import _settings
from triolet._blame import blaming_variables, warn_of_unknown_variables
from triolet._errors import StartupError
from triolet._open import open_with_settings
from triolet._system import _log, _process
from triolet.http._server._gate import Gate

__all__ = ["app"]

_logger = logging.getLogger("triolet")
_gate = Gate()

# Hypercorn gives up on a start-up after 60 s. A longer load goes on behind a 503.
_STARTUP_SECONDS = 45


async def app(scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
    if scope["type"] != "lifespan":
        await _gate(scope, receive, send)
        return
    await receive()
    _process.prepare_process()
    settled = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_keep_runtime, settled)
        with trio.move_on_after(_STARTUP_SECONDS):
            await settled.wait()
        failed = settled.is_set() and _gate.runtime is None
        if not failed:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        nursery.cancel_scope.cancel()
    if failed:
        await send({"type": "lifespan.startup.failed", "message": _gate.excuse})
    else:
        await send({"type": "lifespan.shutdown.complete"})


async def _keep_runtime(settled: trio.Event) -> None:
    """Hypercorn would swallow an error from here, so it is logged, and the gate stays shut."""
    try:
        with blaming_variables():
            await _run_runtime(settled)
    except StartupError as error:
        _logger.error("%s", error)
        _gate.excuse = "the model could not be loaded; the server's log says why"
    except Exception:
        _logger.exception("the runtime has died")
        _gate.excuse = "the runtime has died; the server's log says why"
    settled.set()


async def _run_runtime(settled: trio.Event) -> None:
    log = _settings.from_environment(_settings.LogSettings)
    _log.open_guest_log(log.log_level, log.log_format)
    warn_of_unknown_variables()
    settings = _settings.from_environment(_settings.RuntimeSettings)
    access = _settings.from_environment(_settings.AccessSettings)
    async with open_with_settings(_settings.choose_model(), settings, owns_process=True) as runtime:
        with _gate.open(runtime, access):
            _process.settle_heap()
            settled.set()
            await trio.sleep_forever()
