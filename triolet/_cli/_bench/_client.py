"""A small streaming client. It may share the server's cores, so it does little for each token."""

from __future__ import annotations

import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import attrs
import h11
import trio

from triolet._cli._address import CONNECT_SECONDS, SILENCE_SECONDS, Address
from triolet._errors import TrioletError


class BenchError(TrioletError):
    """The server can't be measured. What it said is brought to one line of printable text."""

    def __init__(self, message: str) -> None:
        super().__init__("".join(filter(str.isprintable, " ".join(message.split())))[:400])


@attrs.define
class Reply:
    """Records when a reply's tokens arrived, and how many there were."""

    started: float = attrs.field(factory=time.perf_counter)
    arrivals: list[float] = attrs.field(factory=list)  # Of each chunk that had text.
    num_tokens: int = 0  # By the server's count, and only if the reply was read to its end.

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.started


@attrs.frozen
class _Response:
    """Reads the body of one HTTP response."""

    _stream: trio.abc.Stream
    _parser: h11.Connection

    async def next_event(self) -> object:
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            with trio.fail_after(SILENCE_SECONDS):
                self._parser.receive_data(bytes(await self._stream.receive_some()))
        return event

    async def next_part(self) -> bytes:
        event = await self.next_event()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def read(self) -> bytes:
        body = b""
        while part := await self.next_part():
            body += part
        return body


@attrs.define
class Client:
    """Sends chat completions to one server and times them."""

    address: Address
    api_key: str | None = None
    model: str | None = None
    ignore_eos: bool = True

    async def find_model(self) -> str:
        async with self._request("/models") as response:
            body = await response.read()
        try:
            return str(json.loads(body)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise BenchError(f"{self.address.root}/models names no model; pass --model") from None

    async def ask(
        self,
        system: str,
        max_tokens: int,
        *,
        question: str = "Write a long story.",
        should_leave: Callable[[Reply], bool] = lambda reply: False,
        may_end: bool = False,
        **options: object,
    ) -> Reply:
        """Stream one reply, and after each chunk of text ask *should_leave* whether to go on.

        Cancellation:
            Closes the connection.
        """
        is_exact = self.ignore_eos and not may_end
        body = {
            "model": self.model,
            "messages": [
                *([{"role": "system", "content": system}] if system else []),
                {"role": "user", "content": question},
            ],
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
            **({"ignore_eos": True} if is_exact else {}),
        }
        reply, pending = Reply(), b""
        async with self._request("/chat/completions", body) as response:
            while part := await response.next_part():
                *lines, pending = (pending + part).split(b"\n")
                for line in lines:
                    if _note_event(reply, line) and should_leave(reply):
                        return reply
        if not reply.num_tokens:
            raise BenchError("the reply was not a stream of events that ends with its usage")
        if is_exact and reply.num_tokens != max_tokens:
            raise BenchError(
                f"asked for {max_tokens} tokens and got {reply.num_tokens}; if the server doesn't "
                "know ignore_eos, pass --no-ignore-eos"
            )
        reply.arrivals = reply.arrivals or [time.perf_counter()]  # Not every token has text.
        return reply

    @asynccontextmanager
    async def _request(self, route: str, body: object = None) -> AsyncIterator[_Response]:
        address, parser = self.address, h11.Connection(h11.CLIENT)
        data = b"" if body is None else json.dumps(body).encode()
        headers = [("host", address.authority), ("connection", "close")]
        if data:
            headers += [("content-type", "application/json"), ("content-length", str(len(data)))]
        if self.api_key:
            headers.append(("authorization", f"Bearer {self.api_key}"))
        target = address.root + route
        head = h11.Request(method="POST" if data else "GET", target=target, headers=headers)
        try:
            with trio.fail_after(CONNECT_SECONDS):
                stream: trio.abc.Stream = await trio.open_tcp_stream(address.host, address.port)
            if address.tls:
                stream = trio.SSLStream(
                    stream, address.tls, server_hostname=address.host, https_compatible=True
                )
            async with stream:
                events = head, h11.Data(data), h11.EndOfMessage()
                await stream.send_all(b"".join(parser.send(event) or b"" for event in events))
                response = _Response(stream, parser)
                while not isinstance(status := await response.next_event(), h11.Response):
                    pass
                if status.status_code != 200:
                    why = (await response.read()).decode(errors="replace")
                    raise BenchError(f"{target} answered {status.status_code}: {why}")
                yield response
        except (OSError, trio.BrokenResourceError, trio.TooSlowError, h11.ProtocolError) as error:
            raise BenchError(f"can't talk to {address.authority}: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    if isinstance(error, trio.TooSlowError):
        return "no answer in time"
    inner = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return _cause(inner) if inner else str(error)


def _note_event(reply: Reply, line: bytes) -> bool:
    """Record a line of the stream, and return whether it had text."""
    if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
        return False
    try:
        event: dict[str, Any] = json.loads(line[5:])
        if event.get("error"):
            raise BenchError(f"the server broke off a reply: {event['error']}")
        if event.get("usage"):
            reply.num_tokens = int(event["usage"]["completion_tokens"])
        has_text = any(each.get("delta", {}).get("content") for each in event.get("choices") or ())
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BenchError(f"this is not a chat completion's event: {line!r}") from None
    if has_text:
        reply.arrivals.append(time.perf_counter())
    return has_text
