"""Runs a generation for a client. Dialects differ only in how they read and write it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import attrs
import trio

from triolet import Chunk, InvalidRequestError, Runtime, StalledError, Stream
from triolet.http import _json
from triolet.http._problems import Problem
from triolet.http._routes._access import View
from triolet.http._server._exchange import Exchange

HEARTBEAT_SECONDS = 5  # Keeps proxies patient, and finds out about a peer that has vanished.


@attrs.frozen
class Call:
    """A request in the runtime's terms."""

    prompt: Any
    options: dict[str, Any]
    streamed: bool
    aliases: dict[str, str]  # For an option that the client sent under another name, that name.

    @contextmanager
    def in_clients_terms(self) -> Iterator[None]:
        """Make errors name the field that the client sent."""
        try:
            yield
        except InvalidRequestError as error:
            param = error.param or ""
            start = re.split(r"(?<=\])\.", param)[0]  # What follows is of the translated message.
            if (alias := self.aliases.get(start)) is None:
                raise
            raise InvalidRequestError(str(error).replace(param, alias, 1), alias) from None


class Writer(Protocol):
    """One reply in a dialect's wire format."""

    def whole(self, stream: Stream) -> object:
        """The body of an unstreamed reply, for `_json.pieces`."""

    def events(self, stream: Stream, chunks: Sequence[Chunk]) -> Iterator[bytes]:
        """The events for these chunks and, after the last chunk, those that end the stream."""

    def error_event(self, problem: Problem) -> bytes: ...


@attrs.frozen
class Dialect:
    read: Callable[[dict[str, Any]], Call]
    make_writer: Callable[[Runtime, str, dict[str, Any]], Writer]  # Also the request's id and body.
    error_body: Callable[[Problem], object] = Problem.to_json


def generates(view: View) -> View:
    """Declare that a route generates, so that what it refuses is counted as a rejected request."""
    vars(view)["generates"] = True
    return view


def stream_terms(exchange: Exchange) -> dict[str, Any]:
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
    runtime: Runtime, exchange: Exchange, dialect: Dialect, call: Call, writer: Writer
) -> None:
    """The end of a reply goes out after the block, so that by then the request holds nothing."""
    try:
        with call.in_clients_terms():
            async with runtime.stream(
                call.prompt, **call.options, **stream_terms(exchange)
            ) as stream:
                send = _send_events if call.streamed else _send_whole
                end = await send(exchange, stream, writer)
    except Exception as error:
        if not exchange.started:
            problem = Problem.of(error)
            body = _json.dump(dialect.error_body(problem))
            await exchange.end(body, problem.status, problem.headers)
            return
        if not call.streamed or (isinstance(error, StalledError) and exchange.cuts_stalls):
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
