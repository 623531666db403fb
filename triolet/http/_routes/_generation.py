"""The routes that generate. One function answers them all, since dialects only translate."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial, wraps
from typing import Any, Protocol

import trio
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

from triolet import Runtime, StalledError, Stream
from triolet.http import _json, _log
from triolet.http._dialects import anthropic, openai
from triolet.http._dialects.dialect import TranslatedRequest, Writer
from triolet.http._dialects.fields import Body
from triolet.http._problems import Problem
from triolet.http._server._exchange import Deferred, Exchange, current_exchange

_View = Callable[[], Coroutine[Any, Any, TrioResponse]]

HEARTBEAT_SECONDS = 5  # Keeps proxies patient, and finds out about a peer that has vanished.


class _Reader(Protocol):
    def __call__(self, body: Body, *, sees: bool) -> TranslatedRequest: ...


def add_routes(app: QuartTrio, runtime: Runtime) -> None:
    """Add those that keep nothing between requests."""

    def add(path: str, read: _Reader, make_writer: Callable[[Runtime, str, Body], Writer]) -> None:
        @app.post(path, endpoint=path)
        @generates(runtime)
        async def generate() -> TrioResponse:
            exchange = current_exchange()
            body, request = await read_request(runtime, read)
            writer = make_writer(runtime, exchange.request_id, body)
            return Deferred(partial(answer, runtime, exchange, request, writer))

    add("/v1/chat/completions", openai.read_chat, openai.ChatWriter)
    add("/v1/completions", openai.read_completion, openai.CompletionWriter)
    add("/v1/messages", anthropic.read, anthropic.Writer)


async def read_request(runtime: Runtime, read: _Reader) -> tuple[Body, TranslatedRequest]:
    """Read the current request's body, which may have images, and translate it."""
    exchange, sees = current_exchange(), runtime.limits.max_image_tokens > 0
    body = await exchange.read_json(runtime, with_images=sees)
    request = read(body, sees=sees)
    exchange.confirm_images(request.image_bytes)
    return body, request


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


async def answer(
    runtime: Runtime,
    exchange: Exchange,
    request: TranslatedRequest,
    writer: Writer,
    on_whole: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """The end of a reply goes out last, once the request holds nothing and *on_whole* has run."""
    if request.left_out:
        _log.log_left_out(exchange.request_id, request.left_out)
    try:
        with request.in_clients_terms():
            async with runtime.stream(
                request.prompt, **request.options, **stream_options(exchange)
            ) as stream:
                send = _send_events if request.streamed else _send_whole
                end = await send(exchange, stream, writer)
        if on_whole is not None:
            await on_whole()
    except Exception as error:
        if not exchange.started:
            problem = Problem.of(error)
            await exchange.refuse(problem, writer.error_body(problem))
            return
        if not request.streamed or (isinstance(error, StalledError) and exchange.cuts_stalls):
            raise
        end = writer.error_event(Problem.of(error))  # Or SDKs take cut text for a whole reply.
    await exchange.end(end)


async def _send_events(exchange: Exchange, stream: Stream, writer: Writer) -> bytes:
    await exchange.start_events()
    heartbeat_at = trio.current_time() + HEARTBEAT_SECONDS
    while True:
        chunks = []
        with trio.move_on_at(heartbeat_at):
            chunks = await stream.receive_ready()
        events = await exchange.write_most(
            writer.events(stream, chunks) if chunks else [writer.heartbeat()]
        )
        if stream.finish_reason:
            return events
        if events:  # A writer may hold chunks back, and to the client that is silence too.
            await exchange.write(events)
            heartbeat_at = trio.current_time() + HEARTBEAT_SECONDS


async def _send_whole(exchange: Exchange, stream: Stream, writer: Writer) -> bytes:
    while await stream.receive_ready():
        pass
    return await exchange.write_most(_json.pieces(writer.whole(stream)))
