"""Routes for the browser's own `EventSource`, which can only GET and reconnects by itself."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import partial

import attrs
import quart
import trio
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

import triolet
from triolet._checks import check_timeout
from triolet.http import _json
from triolet.http._dialects import openai
from triolet.http._problems import Problem, Refusal
from triolet.http._routes._access import public
from triolet.http._routes._generation import (
    HEARTBEAT_SECONDS,
    generates,
    read_request,
    stream_options,
)
from triolet.http._routes._transcripts import Transcript, Transcripts
from triolet.http._server._exchange import Deferred, Exchange, current_exchange, json_response

RETRY = b"retry: 500\n\n"  # Milliseconds until the browser reconnects.
RETRY_WHEN_BUSY = b"retry: 1000\n\n"
EVENTS_PER_WRITE = 256


def add_routes(app: QuartTrio, runtime: triolet.Runtime) -> None:
    table = Transcripts(runtime)

    @app.post("/streams")
    @generates(runtime)
    async def create_stream() -> TrioResponse:
        _, request = await read_request(runtime, openai.read_chat)
        for name in ("n", "tools", "logprobs"):  # Its events have no place for what they add.
            if request.options.get(name) not in (None, [], 1 if name == "n" else None):
                raise triolet.InvalidRequestError(f"{name} needs /v1/chat/completions", name)
        timeout = request.options.pop("timeout", None)
        timeout = None if timeout is None else check_timeout("timeout", timeout)
        with request.in_clients_terms():
            start = await runtime.prepare(request.prompt, **request.options)
        key = await table.add(Transcript(start, timeout))
        return json_response({"id": key, "url": quart.url_for("read_stream", key=key)})

    @app.get("/streams/<key>")
    @public  # The URL is the credential.
    async def read_stream(key: str) -> TrioResponse:
        transcript = table.find(key)
        last_id = quart.request.headers.get("last-event-id") or "0"
        if not re.fullmatch(r"[0-9]{1,9}", last_id) or int(last_id) > transcript.last_id:
            raise Refusal(400, "invalid_request", "Last-Event-ID names no event of this stream")
        if transcript.final and int(last_id) == transcript.last_id:
            return TrioResponse(b"", 204)
        if quart.request.method == "HEAD":
            return TrioResponse(b"", content_type="text/event-stream")
        reader = _Reader(runtime, current_exchange(), transcript, int(last_id))
        return Deferred(partial(reader.follow, table))

    @app.delete("/streams/<key>")
    async def cancel_stream(key: str) -> TrioResponse:
        transcript = table.find(key)
        if transcript.final is None:
            transcript.end("done", {"finish_reason": "cancelled", "usage": None})
        table.forget(transcript)
        return TrioResponse(b"", 204)


@attrs.define
class _Reader:
    """Sends a transcript to one connection, and generates the rest of it meanwhile."""

    _runtime: triolet.Runtime
    _exchange: Exchange
    _transcript: Transcript
    _last_id: int

    async def follow(self, table: Transcripts) -> None:
        with table.attach(self._transcript) as attachment:
            await self._exchange.start_events()
            await self._exchange.write(RETRY)
            await self._catch_up()
            with suppress(triolet.StalledError):  # As good as a dropped connection.
                await self._generate(attachment)
        if self._transcript.final:
            await self._catch_up()

    async def _catch_up(self) -> None:
        while self._last_id < self._transcript.last_id:
            end = min(self._transcript.last_id, self._last_id + EVENTS_PER_WRITE)
            events = b"".join(map(self._transcript.event, range(self._last_id + 1, end + 1)))
            self._last_id = end
            await self._exchange.write(events)

    async def _generate(self, attachment: trio.CancelScope) -> None:
        transcript, stream = self._transcript, None
        await trio.lowlevel.checkpoint_if_cancelled()
        if transcript.continuation is None:
            return
        terms = stream_options(self._exchange)
        if transcript.timeout is not None:
            transcript.deadline = transcript.deadline or trio.current_time() + transcript.timeout
            terms["timeout"] = max(transcript.deadline - trio.current_time(), 1e-9)
        try:
            async with self._runtime.stream(transcript.continuation, **terms) as stream:
                while not (attachment.cancel_called or transcript.final):
                    transcript.stream = stream
                    await self._catch_up()
                    chunks = await self._next_chunks(stream)
                    if not attachment.cancel_called:  # Or its successor makes these again.
                        self._record(stream, chunks)
        except triolet.StalledError:
            raise
        except triolet.TrioletError as error:
            is_busy = isinstance(error, triolet.OverloadedError | triolet.RuntimeClosedError)
            if is_busy and stream is None:  # An error status would close an EventSource for good.
                await self._exchange.write(RETRY_WHEN_BUSY)
            elif not attachment.cancel_called:
                transcript.end("failed", Problem.of(error).to_json())

    async def _next_chunks(self, stream: triolet.Stream) -> list[triolet.Chunk]:
        while True:
            with trio.move_on_after(HEARTBEAT_SECONDS):
                return await stream.receive_ready()
            await self._exchange.write(_json.COMMENT)

    def _record(self, stream: triolet.Stream, chunks: list[triolet.Chunk]) -> None:
        transcript = self._transcript
        for chunk in chunks:
            transcript.add(chunk.reasoning, is_reasoning=True)
            transcript.add(chunk.text)
        if transcript.cached_tokens is None:
            transcript.cached_tokens = stream.usage.cached_tokens
        if stream.finish_reason:
            usage = attrs.evolve(stream.usage, cached_tokens=transcript.cached_tokens)
            data = {"finish_reason": stream.finish_reason, "usage": openai.usage_json(usage)}
            transcript.end("done", data)
