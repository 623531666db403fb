"""The routes that generate. One function answers them all, since dialects only translate."""

from __future__ import annotations

import math
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any

import trio
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

from triolet import Chunk, Runtime, StalledError, Stream
from triolet.http import _json
from triolet.http._dialects import DIALECTS
from triolet.http._dialects.dialect import Dialect, TranslatedRequest, Writer
from triolet.http._problems import Problem
from triolet.http._server._exchange import Deferred, Exchange, current_exchange

_View = Callable[[], Coroutine[Any, Any, TrioResponse]]

HEARTBEAT_SECONDS = 5  # Keeps proxies patient, and finds out about a peer that has vanished.


def add_routes(app: QuartTrio, runtime: Runtime) -> None:
    for path, dialect in DIALECTS.items():
        _add_route(app, runtime, path, dialect)


def _add_route(app: QuartTrio, runtime: Runtime, path: str, dialect: Dialect) -> None:
    @app.post(path, endpoint=path)
    @generates(runtime)
    async def generate() -> TrioResponse:
        exchange = current_exchange()
        body = await exchange.read_json(runtime)
        request, writer = (
            dialect.read(body),
            dialect.make_writer(runtime, exchange.request_id, body),
        )
        return Deferred(partial(answer, runtime, exchange, dialect, request, writer))


def generates(runtime: Runtime) -> Callable[[_View], _View]:
    """Declare that a route generates, so that a request counts even if it never gets that far.

    A client that leaves is counted here, and a refusal where errors become responses.
    """

    def decorate(view: _View) -> _View:
        @wraps(view)
        async def counted() -> TrioResponse:
            try:
                return await view()
            except trio.Cancelled as cancelled:
                runtime.record_rejection(cancelled, request_id=current_exchange().request_id)
                raise

        vars(counted)["generates"] = True
        return counted

    return decorate


def stream_options(exchange: Exchange) -> dict[str, Any]:
    """The socket sees a slow client's progress long before the runtime does, so it is the judge."""
    return {
        "request_id": exchange.request_id,
        "stall_timeout": math.inf if exchange.cuts_stalls else None,
    }


async def next_chunks(exchange: Exchange, stream: Stream) -> list[Chunk]:
    while True:
        with trio.move_on_after(HEARTBEAT_SECONDS):
            return await stream.receive_ready()
        await exchange.write(b": waiting\n\n")


async def answer(
    runtime: Runtime,
    exchange: Exchange,
    dialect: Dialect,
    request: TranslatedRequest,
    writer: Writer,
) -> None:
    """The end of a reply goes out last, once the request holds nothing."""
    try:
        with request.in_clients_terms():
            async with runtime.stream(
                request.prompt, **request.options, **stream_options(exchange)
            ) as stream:
                send = _send_events if request.streamed else _send_whole
                end = await send(exchange, stream, writer)
    except Exception as error:
        if not exchange.started:
            problem = Problem.of(error)
            body = _json.dump(dialect.error_body(problem))
            await exchange.end(body, problem.status, problem.headers)
            return
        if not request.streamed or (isinstance(error, StalledError) and exchange.cuts_stalls):
            raise
        end = writer.error_event(Problem.of(error))  # Or SDKs take cut text for a whole reply.
    await exchange.end(end)


async def _send_events(exchange: Exchange, stream: Stream, writer: Writer) -> bytes:
    await exchange.start_events()
    while True:
        chunks = await next_chunks(exchange, stream)
        events = await exchange.write_most(writer.events(stream, chunks))
        if stream.finish_reason:
            return events
        await exchange.write(events)


async def _send_whole(exchange: Exchange, stream: Stream, writer: Writer) -> bytes:
    while await stream.receive_ready():
        pass
    return await exchange.write_most(_json.pieces(writer.whole(stream)))
