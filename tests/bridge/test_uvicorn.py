"""The FastAPI example on uvicorn, with the fake model and many clients."""

import asyncio
import gc
import json
import runpy
import socket

import attrs
import pytest
import uvicorn
from fastapi.responses import StreamingResponse

import triolet
from tests import ROOT
from tests.bridge.fakes import open_for_asyncio
from tests.bridge.test_asyncio import under_asyncio, until
from tests.fakes import FakeModel, FakeTokenizer, FakeWorker, expected_tokens
from tests.runtime.request.test_leaving import GREEDY, assert_holds_nothing

TOKEN_LENGTH = 8192  # So that a few tokens fill the buffers of a connection.


@pytest.fixture
def app(monkeypatch):
    def open_runtime(model):
        return open_for_asyncio(FakeWorker(FakeModel(1024, 256, 64)))

    monkeypatch.setattr(triolet.asyncio, "open_runtime", open_runtime)
    monkeypatch.setattr(FakeTokenizer, "token_bytes", lambda _, token: b"%c" % token * TOKEN_LENGTH)
    # With no thoughts to look for, such long tokens need not be parsed.
    no_thoughts = attrs.evolve(FakeTokenizer.reply_format, thought=None, answer_openers=())
    monkeypatch.setattr(FakeTokenizer, "reply_format", no_thoughts)
    app = runpy.run_path(ROOT / "examples/fastapi_app.py")["app"]

    @app.get("/inside")
    async def open_the_stream_inside_the_generator(question: str, max_tokens: int):
        async def events():
            messages = [{"role": "user", "content": question}]
            options = {"max_tokens": max_tokens, "temperature": 0}
            async with app.state.runtime.stream(messages, **options) as stream:
                async for chunk in stream:
                    yield f"data: {json.dumps(chunk.text)}\n\n"

        return StreamingResponse(events())

    return app


async def ask(address, path, question, max_tokens):
    client, loop = socket.socket(), asyncio.get_running_loop()
    client.setblocking(False)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
    await loop.sock_connect(client, address)
    target = f"{path}?question={question}&max_tokens={max_tokens}"
    await loop.sock_sendall(client, f"GET {target} HTTP/1.0\r\n\r\n".encode())
    return client


async def read_all(client):
    received = b""
    with client:
        while data := await asyncio.get_running_loop().sock_recv(client, 2**16):
            received += data
    return received


@pytest.mark.parametrize("path", ["/reply", "/inside"])
@under_asyncio
async def test_200_clients_of_which_80_stall_and_leave(app, path, caplog):
    async def stay(number):
        lines = (await read_all(await ask(address, path, number, 5))).splitlines()
        pieces = [json.loads(line[6:]) for line in lines if line.startswith(b'data: "')]
        expected = expected_tokens(f"<user>{number}<assistant>".encode(), 5, GREEDY)
        assert list("".join(pieces).encode()[::TOKEN_LENGTH]) == expected

    def all_have_left():
        if path == "/inside":  # Starlette abandons the generator, and asyncio then finalizes it.
            gc.collect()
        return runtime.statistics().requests.cancelled == 80

    stalling = []
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        address, serving = listener.getsockname(), asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started)
            runtime = app.state.runtime
            async with asyncio.TaskGroup() as group:
                for number in range(200):
                    if number % 5 < 2:
                        stalling.append(await ask(address, path, number, 900))
                    else:
                        group.create_task(stay(number))
            await until(lambda: runtime.statistics().requests.paused == 80)
            for client in stalling:
                client.close()
            await until(all_have_left)
            assert runtime.statistics().requests.completed == 120
            assert_holds_nothing(runtime)
            assert b" 400 " in await read_all(await ask(address, "/reply", "Hi", -1))
        finally:
            for client in stalling:
                client.close()
            server.should_exit = True
            await serving
    assert not runtime.accepting
    assert not caplog.records
