"""A client that does exactly what a test says with its socket, and a server on the fake model."""

import json
import socket
import struct
from contextlib import asynccontextmanager

import attrs
import h11
import trio

from tests.fakes import FakeModel, FakeWorker, open_fake_runtime
from triolet._settings import AccessSettings
from triolet.http._server._gate import Gate
from triolet.http._server._listener import Listener, listen

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": [97], "max_tokens": 10**6, "stream": True}


async def eventually(condition, seconds=20):
    with trio.fail_after(seconds):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


def encode(method, path, body=None, *, version="1.1", **headers):
    data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
    headers = {"host": "localhost", "content_length": len(data)} | headers
    lines = [f"{name.replace('_', '-')}: {v}" for name, v in headers.items() if v is not None]
    return "\r\n".join([f"{method} {path} HTTP/{version}", *lines, "", ""]).encode() + data


def parse_events(body):
    """Each whole event that has data, as a dictionary of its fields."""
    blocks = body.decode("ascii").split("\n\n")[:-1]
    events = [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]
    return [
        event | {"data": event["data"] if event["data"] == "[DONE]" else json.loads(event["data"])}
        for event in events
        if "data" in event
    ]


@attrs.define
class Response:
    status: int
    headers: dict
    body: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        return parse_events(self.body)

    @property
    def data(self):
        return [event["data"] for event in self.events]


class Client:
    def __init__(self, stream):
        self.stream, self.response, self._parser = stream, None, None

    async def send(self, data):
        await self.stream.send_all(data)

    async def head(self):
        early = self._parser.trailing_data[0] if self._parser else b""
        self._parser = h11.Connection(h11.CLIENT)
        self._parser.send(h11.Request(method="GET", target="/", headers=[("host", "x")]))
        if early:
            self._parser.receive_data(early)
        event = await self._next()
        headers = {name.decode(): value.decode() for name, value in event.headers}
        self.response = Response(event.status_code, headers)
        return self.response

    async def more(self, most=65536):
        """Read some of the body. False at its end."""
        event = await self._next(most)
        self.response.body += getattr(event, "data", b"")
        return isinstance(event, h11.Data)

    async def until_events(self, count):
        while len(self.response.events) < count:
            assert await self.more()

    async def rest(self):
        while await self.more():
            pass
        return self.response

    async def read(self):
        await self.head()
        return await self.rest()

    async def is_closed(self):
        with trio.fail_after(20):
            return await self.stream.receive_some() == b""

    async def leave(self, how):
        if how == "half-close":
            await self.stream.send_eof()
            return
        if how == "reset":
            self.stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await self.stream.aclose()

    async def _next(self, most=65536):
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self.stream.receive_some(most))
        return event


@attrs.define
class Site:
    port: int
    runtime: object = None
    worker: object = None

    @asynccontextmanager
    async def connect(self, data=b"", *, receive_buffer=None):
        with trio.socket.socket() as sock:
            if receive_buffer:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            await sock.connect(("127.0.0.1", self.port))
            client = Client(trio.SocketStream(sock))
            await client.send(data)
            yield client

    async def ask(self, method, path, body=None, **headers):
        async with self.connect(encode(method, path, body, **headers)) as client:
            return await client.read()

    @property
    def requests(self):
        return self.runtime.statistics().requests

    async def wait_until_empty(self):
        """Until no request, connection or block is held."""
        await eventually(lambda: self.runtime.statistics().memory.reserved_bytes == 0)
        assert self.runtime.statistics().blocks.leased == 0


@asynccontextmanager
async def open_fake_site(
    *,
    access=None,
    max_connections=100,
    seconds_per_layer=0.001,
    max_context=16384,
    open_runtime=open_fake_runtime,
    **settings,
):
    """The listener of ``triolet serve`` in this process."""
    worker = FakeWorker(FakeModel(1024), seconds_per_layer=seconds_per_layer)
    gate, patience = Gate(), settings.get("stall_timeout", 60)
    listener = Listener(gate, max_connections=max_connections, stall_timeout=patience)
    with listen("127.0.0.1", 0) as sock:
        async with (
            open_runtime(worker, max_context=max_context, **settings) as runtime,
            trio.open_nursery() as nursery,
        ):
            with gate.open(runtime, AccessSettings(**access or {})):
                nursery.start_soon(listener.run, sock)
                yield Site(sock.getsockname()[1], runtime, worker)
                nursery.cancel_scope.cancel()
