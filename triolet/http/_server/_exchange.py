"""One request and its response, over ASGI. It replaces quart-trio's handling in three ways.

* The body is read only when a route asks for it, within limits and inside the memory budget.
* A route can answer with a function, so that one ``async with`` encloses headers and body.
* The first and the last send are shielded. A cancellation inside either leaves Hypercorn's
  connection in a state from which it never closes.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast

import quart
import trio
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable
from quart.utils import encode_headers
from quart_trio.asgi import TrioASGIHTTPConnection
from quart_trio.wrappers import TrioResponse
from werkzeug.datastructures import Headers

from triolet import RequestTooLargeError, Reservation, Runtime, StalledError
from triolet._nurseries import unwrap_lone_exception
from triolet._request_log import open_line, request_id
from triolet._units import MIB, format_size
from triolet.http import _json, _log
from triolet.http._image_data import ImageData
from triolet.http._problems import Problem, Refusal

logger = logging.getLogger("triolet.http")

BODY_SECONDS = 120
BODY_PAUSE_SECONDS = 10
DISCARD_SECONDS = 10
BATCH_BYTES = 16 * 1024
BODY_COPIES = 6  # Its bytes, and its text at up to four bytes a character.
IMAGE_COPIES = 2  # Its bytes and its strings. Once it has been parsed, only the strings are left.
IMAGE_BODY_BYTES = 32 * MIB
CUTS_STALLS = "triolet.cuts_stalls"  # In the ASGI state, if a send gives up on a stalled client.

_SCOPE_KEY = "triolet.exchange"
_PROXY_PREFIX = re.compile(r"^(?!/)(?:[a-zA-Z]+://[^/]*/?)?")
_JSON_HEADERS = {"content-type": "application/json"}
_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Deferred(TrioResponse):
    """A response that *run* sends, through the `Exchange`. A disconnect cancels it."""

    def __init__(self, run: Callable[[], Awaitable[None]]) -> None:
        super().__init__()
        self.headers.clear()
        self.run: Callable[[], Awaitable[None]] | None = run


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> TrioResponse:
    return TrioResponse(_json.dump(value), status, dict(headers or {}), "application/json")


def error_response(problem: Problem, body: object) -> TrioResponse:
    """Make the current request's response for an error, which *body* puts in its dialect."""
    current_exchange().problem = problem
    return json_response(body, problem.status, problem.headers)


def current_exchange() -> Exchange:
    return cast(Exchange, cast(dict[str, Any], quart.request.scope)[_SCOPE_KEY])


class Exchange(TrioASGIHTTPConnection):
    """Handles one request. A route uses it to read the body and to write the response."""

    async def __call__(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        self._receive, self._send = receive, send
        self._cancel_scope = trio.CancelScope()
        self._body_ended, self._done_reading = trio.Event(), trio.Event()
        self._headers = Headers()
        self.problem: Problem | None = None  # The error that it answers with, for the log.
        self.started = False
        self.cuts_stalls = CUTS_STALLS in self.scope.get("state", {})

        scope = self.scope = self.scope.copy()
        scope["path"] = _PROXY_PREFIX.sub("/", scope["path"])  # Quart fails on a malformed one.
        request = self._create_request_from_scope(send)
        self.request_id = request_id(request.headers.get("x-request-id"))
        self._content_length = request.content_length or 0

        # Hypercorn ties a group to its own frame in a cycle, which would keep the whole request.
        with (
            unwrap_lone_exception(),
            open_line() as self._line,
            self._cancel_scope,
            ExitStack() as self._held,
        ):
            cast(dict[str, Any], scope)[_SCOPE_KEY] = self
            self._held.callback(cast(dict[str, Any], scope).pop, _SCOPE_KEY)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch)
                response = cast(TrioResponse, await self.app.handle_request(request))
                self._place = _log.locate(request)
                self._done_reading.set()
                await self._respond(response)
                nursery.cancel_scope.cancel()

    async def read_json(self, runtime: Runtime, *, with_images: bool = False) -> dict[str, Any]:
        """The body, which counts against the memory budget until the response has been sent.

        If a route asks for it *with_images*, it may be larger, and what looks like an image counts
        for less. The route must then call `confirm_images`.
        """
        limits = runtime.limits
        self._most_text = min(max(8 * MIB, 32 * limits.max_context), limits.buffer_bytes // 14)
        self._most_bytes, images = self._most_text, ImageData()
        if with_images:
            self._most_bytes = max(self._most_text, min(IMAGE_BODY_BYTES, limits.buffer_bytes // 5))
        parts = await self._read_body(runtime, IMAGE_COPIES if with_images else BODY_COPIES)
        if with_images:
            await images.take_from(parts)
        self._body_bytes = self._image_bytes = images.size
        self._check_text(len(parts))
        self.expect(BODY_COPIES * len(parts), None)
        body = _json.to_utf8(bytes(parts))
        del parts
        self._spare_weight = _json.MAX_WEIGHT + limits.max_context
        return await self._parse(body, images)

    def confirm_images(self, size: int) -> None:
        """Say how many characters the request's images have. The rest only looked like images."""
        if (text := self._image_bytes - size) > 0:
            self._check_text(text)
            self._add((BODY_COPIES - 1) * text, None)

    async def parse_more(self, texts: Sequence[bytes], image_bytes: int, param: str) -> list[Any]:
        """Parse the JSON values that a body refers to, within the limits of a body of their own.

        *image_bytes* is the size of the images that go with them, which need no parsing.
        """
        size = sum(map(len, texts))
        for total, most in (size, self._most_text), (size + image_bytes, self._most_bytes):
            if total > most:
                raise RequestTooLargeError(
                    f"{param} refers to {format_size(total)} of stored items, and the limit is "
                    f"{format_size(most)}; shorten the conversation",
                    param,
                )
        self._add(image_bytes, param)
        self._image_bytes += image_bytes
        self.expect(BODY_COPIES * size, param)
        return list((await self._parse(b'{"all":[%b]}' % b",".join(texts)))["all"])

    def hold(self, runtime: Runtime, size: int) -> Reservation:
        """Count *size* bytes against the memory budget until the response has been sent."""
        return self._held.enter_context(runtime.reserve(size))

    def expect(self, size: int, param: str | None) -> None:
        """Count *size* bytes beside the body, as for a response that is built whole."""
        self._reservation.check_possible(self._body_bytes + size, param)
        self._reservation.resize(self._body_bytes + size)

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        self.started = True
        _log.log_response(self._line, self.request_id, self._place, status, self.problem)
        self._headers.update(headers)
        self._headers["x-request-id"] = self.request_id
        message = {"status": status, "headers": encode_headers(self._headers)}
        with trio.CancelScope(shield=True):
            await self._send(cast(Any, {"type": "http.response.start", **message}))

    async def start_events(self) -> None:
        await self.start(200, _EVENT_HEADERS)

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def write_most(self, pieces: Iterable[bytes]) -> bytes:
        """Write in batches, letting others run between them, and return the last one unwritten."""
        batch = bytearray()
        for piece in pieces:
            if len(batch) >= BATCH_BYTES:
                if not self.started:
                    await self.start(200, _JSON_HEADERS)
                await self.write(bytes(batch))
                await trio.lowlevel.checkpoint()
                batch.clear()
            batch += piece
        return bytes(batch)

    async def refuse(self, problem: Problem, body: object) -> None:
        """Answer with an error, which *body* puts in the client's dialect."""
        self.problem = problem
        await self.end(_json.dump(body), problem.status, problem.headers)

    async def end(
        self, body: bytes, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        """Write the last of the body. If that is all of it, it is JSON."""
        if not self.started:
            length = {"content-length": str(len(body))}
            await self.start(status, {**_JSON_HEADERS, **length, **(headers or {})})
        await self.write(body)

    async def _read_body(self, runtime: Runtime, copies: int) -> bytearray:
        too_large = f"the body is larger than the limit of {format_size(self._most_bytes)}"
        if self._most_text < self._most_bytes < IMAGE_BODY_BYTES:
            too_large += "; scale its images down, or raise --memory-budget"
        if self._content_length > self._most_bytes:
            raise Refusal(413, "body_too_large", too_large)
        # All at once, or many large bodies could each get a part and then all be refused.
        reservation = self._reservation = self.hold(runtime, copies * self._content_length)
        parts, deadline = bytearray(), trio.current_time() + BODY_SECONDS
        while not self._body_ended.is_set():
            with trio.move_on_at(min(deadline, trio.current_time() + BODY_PAUSE_SECONDS)) as wait:
                parts += await self._next_part()
            if wait.cancelled_caught:
                message = (
                    f"the body paused for {BODY_PAUSE_SECONDS} s, or took over {BODY_SECONDS} s"
                )
                raise Refusal(408, "body_timeout", message)
            if len(parts) > self._most_bytes:
                raise Refusal(413, "body_too_large", too_large)
            reservation.resize(copies * max(len(parts), self._content_length))
        self._done_reading.set()
        return parts

    def _check_text(self, size: int) -> None:
        if size > self._most_text:
            limit = format_size(self._most_text)
            message = f"apart from its images, the body is larger than the limit of {limit}"
            raise Refusal(413, "body_too_large", message)

    def _add(self, size: int, param: str | None) -> None:
        """Count *size* more bytes as part of the body."""
        self.expect(size, param)
        self._body_bytes += size

    async def _parse(self, text: bytes, images: ImageData | None = None) -> dict[str, Any]:
        weight = await _json.weigh(text, self._spare_weight)
        self._spare_weight -= weight
        self._add(BODY_COPIES * len(text) + _json.WEIGHT_BYTES * weight, None)
        return await _json.parse_object(text, images.put_back if images and images.size else None)

    async def _next_part(self) -> bytes:
        message = await self._receive()
        if message["type"] != "http.request":
            self._cancel_scope.cancel()
            await trio.sleep_forever()
        if not message.get("more_body"):
            self._body_ended.set()
        return message.get("body", b"")

    async def _watch(self) -> None:
        """Discard what is left of the body, and cancel the exchange on a disconnect."""
        await self._done_reading.wait()
        while True:
            await self._next_part()

    async def _respond(self, response: TrioResponse) -> None:
        self._headers = response.headers
        try:
            if isinstance(response, Deferred):
                await self._run(response)
            else:
                await self.start(response.status_code, {})
                await self.write(await response.get_data(as_text=False))
            self._held.close()
            # Closing on a client that is still sending would reset it before it reads the answer.
            with trio.move_on_after(DISCARD_SECONDS):
                await self._body_ended.wait()
            with trio.CancelScope(shield=True):
                await self._send({"type": "http.response.body", "body": b"", "more_body": False})
        except StalledError:
            pass  # The connection has been cut.
        except Exception:  # Nothing above would log an error that follows a disconnect.
            logger.exception("request id=%s failed while it was answered", self.request_id)

    async def _run(self, response: Deferred) -> None:
        # Quart's objects die in reference cycles, so they must not keep a prompt alive.
        run, response.run = response.run, None
        assert run is not None
        await run()
