"""Where the stock stack would miss a disconnect, hang or die. Each test uses a real socket."""

import logging
import socket
from collections import Counter

import attrs
import hypercorn.config
import hypercorn.trio
import pytest
import trio

import triolet.http
from tests.fakes import FakeModel, FakeWorker, open_fake_runtime
from tests.http.clients import ENDLESS, Client, Site, encode, eventually, open_fake_site
from triolet.http._dialects import openai
from triolet.http._routes import _generation
from triolet.http._server import _connection, _exchange, _listener

SHORT = {"prompt": [97], "max_tokens": 3}
HEALTH = encode("GET", "/health")


def completion(body, **headers):
    return encode("POST", "/v1/completions", body, **headers)


@pytest.mark.parametrize("how", ["close", "reset", "half-close"])
@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("extra", [b"", b"\r\n", HEALTH], ids=["clean", "blank line", "pipelined"])
@pytest.mark.parametrize("connection", [None, "close"])
async def test_a_disconnect_is_seen_whatever_follows_the_request(
    site, how, streamed, extra, connection
):
    site.worker.seconds_per_layer, site.worker.layers = 0.01, 10**6  # Nothing is ever written.
    request = completion(ENDLESS | {"stream": streamed}, connection=connection)
    async with site.connect(request + extra) as client:
        await eventually(lambda: site.requests.running)
        await client.send(extra)
        await trio.sleep(0.02)
        assert site.requests.running == 1
        await client.leave(how)
        await site.wait_until_empty()
    assert site.requests.cancelled == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/streams"])
@pytest.mark.parametrize("end", [-1, None], ids=["while it is sent", "while it is parsed"])
async def test_a_client_that_leaves_with_its_body_is_counted(site, path, end):
    body = {"messages": [{"role": "user", "content": "Hi"}], "user": "a" * 2**20}
    async with site.connect(encode("POST", path, body)[:end]):
        pass
    await eventually(lambda: site.requests.cancelled)
    await site.wait_until_empty()
    assert (site.requests.cancelled, site.requests.rejected, site.requests.completed) == (1, 0, 0)


async def test_a_waiting_client_gets_heartbeats_and_can_leave(monkeypatch):
    monkeypatch.setattr(_generation, "HEARTBEAT_SECONDS", 0.02)
    async with open_fake_site(max_running=1) as site:
        async with site.connect(completion(ENDLESS | {"stream": False})):
            await eventually(lambda: site.requests.running)
            async with site.connect(completion(ENDLESS)) as client:
                await client.head()
                await client.more()
                assert client.response.body.startswith(b": ")
            await eventually(lambda: site.requests.cancelled == 1)
            assert (site.requests.running, site.requests.waiting) == (1, 0)
        await site.wait_until_empty()


async def test_pipelined_requests_are_answered_in_order(site):
    async with site.connect(completion(SHORT) + b"\r\n" + HEALTH + completion(SHORT)) as client:
        answers = [list((await client.read()).json)[0] for _ in range(3)]  # noqa: RUF015
    assert answers == ["id", "status", "id"]


async def test_endless_pipelining_is_not_buffered(site):
    async with site.connect(completion(ENDLESS | {"stream": False})) as client:
        await eventually(lambda: site.requests.running)
        await client.send(HEALTH * 5000)
        await eventually(lambda: site.requests.cancelled)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", 505),
        (encode("GET", "/health", upgrade="h2c", connection="Upgrade", http2_settings="!?"), 200),
        (completion(SHORT, upgrade="h2c", connection="Upgrade, HTTP2-Settings"), 200),
        (encode("GET", "/health", upgrade="websocket", connection="Upgrade"), 200),
        (encode("GET", "/héalth"), 400),
        (encode("GET", "/%ff%00%0a"), 404),
        (encode("GET", "http://[bad/health"), 200),
        (encode("GET", "/health?\x7e=%ff", host="a b:c"), 200),
        (encode("OPTIONS", "*"), 404),
        (encode("GET", "/v1/completions"), 405),
        (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03\r\n\r\n", 400),
        (completion(b"zz\r\n", content_length=None, transfer_encoding="chunked"), 400),
        (encode("GET", "/health", cookie="x" * 100_000), 431),
        (encode("GET", "/health", **{f"x{number}": 1 for number in range(300)}), 431),
    ],
    ids=lambda value: repr(value)[:40],
)
async def test_an_odd_connection_gets_http_1_and_harms_no_other(site, data, status):
    async with site.connect(completion(ENDLESS)) as bystander:
        await bystander.head()
        async with site.connect(data) as client:
            response = await client.read()
        assert response.status == status
        assert status == 200 or response.error["message"]
        own = int(b"chunked" in data)  # Its request had begun, and ends with its connection.
        await eventually(lambda: site.requests.cancelled >= own)
        assert await bystander.more()
        assert site.requests.cancelled == own
    await site.wait_until_empty()


async def test_an_error_in_one_connection_is_logged_and_contained(monkeypatch, caplog):
    async with open_fake_site() as site:
        with monkeypatch.context() as patch:
            patch.setattr(_connection._Protocol, "_create_stream", None)
            async with site.connect(HEALTH) as client:
                assert await client.is_closed()
        assert (await site.ask("GET", "/health")).status == 200
    assert "a connection failed" in caplog.text


async def test_a_deadline_at_any_moment_gives_a_well_formed_answer(site):
    statuses = set()
    for step in range(60):
        body = ENDLESS | {"timeout": 1e-6 * 1.2**step}
        response = await site.ask("POST", "/v1/completions", body)
        last = response.data[-1] if response.status == 200 else response.json
        assert last["error"]["code"] == "deadline"
        assert response.status == 200 or response.headers["x-should-retry"] == "false"
        statuses.add(response.status)
    assert statuses == {200, 504}
    assert site.requests.cancelled == 60


async def test_a_client_that_stops_reading_is_paused_and_then_cut(caplog):
    caplog.set_level(logging.INFO)
    async with open_fake_site(stall_timeout=1, max_running=1, seconds_per_layer=0) as site:
        async with site.connect(completion(ENDLESS), receive_buffer=4096):
            await eventually(lambda: site.requests.paused)
            assert (await site.ask("POST", "/v1/completions", SHORT)).status == 200
            await site.wait_until_empty()
            assert site.runtime.statistics().tokens.generated < 1000  # Some 150 kB of events.
        assert "outcome=cancelled reason=stalled" in caplog.text


async def test_a_slow_client_is_not_cut_though_its_socket_stays_full():
    """A long id makes each event long, so that one write takes longer than the timeout."""
    request = completion(ENDLESS | {"max_tokens": 900}, x_request_id="x" * 128)
    async with (
        open_fake_site(stall_timeout=1, seconds_per_layer=0) as site,
        site.connect(request, receive_buffer=2048) as client,
    ):
        await client.head()
        await eventually(lambda: site.requests.paused)
        for _ in range(30):  # Three times the timeout.
            client._parser.receive_data(await client.stream.receive_some(700))
            await trio.sleep(0.1)
        assert len((await client.rest()).events) == 900 + 1


async def test_a_stalled_client_does_not_hold_up_a_deadline_or_a_shutdown():
    with trio.fail_after(30):
        async with open_fake_site(seconds_per_layer=0) as site:
            sock = socket.create_connection(("127.0.0.1", site.port))
            sock.sendall(completion(ENDLESS | {"timeout": 2}))
            await eventually(lambda: site.requests.cancelled)
            assert site.runtime.statistics().blocks.leased == 0
    sock.close()


@pytest.fixture(params=["triolet serve", "stock Hypercorn"])
async def any_site(request, nursery):
    """What the app promises by itself holds under any server."""
    if request.param == "triolet serve":
        async with open_fake_site(max_running=1, max_waiting=0) as site:
            yield site
        return
    worker, config = FakeWorker(FakeModel(1024)), hypercorn.config.Config()
    config.bind, config.keep_alive_timeout, config.errorlog = "127.0.0.1:0", 0.3, None
    async with open_fake_runtime(
        worker, max_context=16384, max_running=1, max_waiting=0
    ) as runtime:
        [url] = await nursery.start(hypercorn.trio.serve, triolet.http.create_app(runtime), config)
        yield Site(int(url.rpartition(":")[2]), runtime, worker)


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("headers", [{"connection": "close"}, {"version": "1.0"}, {}], ids=str)
async def test_a_connection_is_closed_when_it_should_be(any_site, monkeypatch, streamed, headers):
    monkeypatch.setattr(_connection, "KEEP_ALIVE_SECONDS", 100 if headers else 0.3)
    async with any_site.connect(completion(SHORT | {"stream": streamed}, **headers)) as client:
        with trio.fail_after(20):
            assert (await client.read()).status == 200
        assert await client.is_closed()


async def test_overload_is_a_real_429_and_leaving_at_once_leaks_nothing(any_site):
    async with any_site.connect(completion(ENDLESS | {"stream": False})):
        await eventually(lambda: any_site.requests.running)
        refused = await any_site.ask("POST", "/v1/completions", ENDLESS)
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    for number in range(60):
        async with any_site.connect(completion(ENDLESS)) as client:
            await trio.sleep(number / 20_000)
            await client.leave("reset" if number % 2 else "close")
    await any_site.wait_until_empty()


@pytest.mark.parametrize(("path", "status"), [("/v1/completions", 413), ("/nowhere", 404)])
async def test_a_client_that_is_still_sending_gets_to_see_its_error(any_site, path, status):
    assert (await any_site.ask("POST", path, b" " * 20_000_000)).status == status


async def test_no_default_timeout_cuts_a_long_quiet_reply(site, mock_clock):
    """Quart's would end it after a minute."""
    mock_clock.rate = 1
    async with site.connect(completion(ENDLESS | {"stream": False, "max_tokens": 900})) as client:
        await eventually(lambda: site.requests.running)
        mock_clock.jump(3600)
        assert (await client.read()).json["usage"]["completion_tokens"] == 900


async def test_a_burst_of_connections_fits_the_backlog(site):
    """They all connect while the server's loop is blocked."""
    burst = [socket.create_connection(("127.0.0.1", site.port), timeout=0.9) for _ in range(300)]
    for sock in burst:
        sock.close()
    await eventually(lambda: site.runtime.statistics().memory.reserved_bytes)
    await site.wait_until_empty()


async def test_an_error_in_cleaning_up_after_a_disconnect_is_logged(monkeypatch, caplog):
    async def fail_when_cancelled(stream):
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError("in clean-up")

    monkeypatch.setattr(triolet.Stream, "receive_ready", fail_when_cancelled)
    async with open_fake_site() as site:
        async with site.connect(completion(ENDLESS)) as client:
            await client.head()
        await site.wait_until_empty()
    assert "in clean-up" in caplog.text


async def test_a_failure_ends_the_stream_with_an_error_event():
    async with open_fake_site() as site:
        site.worker.fails = lambda step: len(step.spans[0].tokens) > 2
        response = await site.ask("POST", "/v1/completions", ENDLESS)
        assert response.data[-1]["error"]["code"] == "model_error"
        assert (await site.ask("POST", "/v1/completions", SHORT)).status == 500
        assert site.requests.failed == 2


async def test_a_bug_is_a_500_that_tells_the_client_nothing(monkeypatch, caplog):
    monkeypatch.setattr(openai.replies, "usage_json", lambda usage: {}["a secret"])
    async with open_fake_site() as site:
        response = await site.ask("POST", "/v1/completions", SHORT)
    assert (response.status, b"secret" in response.body) == (500, False)
    assert "a secret" in caplog.text


async def test_slow_headers_and_bodies_time_out(site, monkeypatch):
    monkeypatch.setattr(_connection, "HEADER_SECONDS", 0.3)
    monkeypatch.setattr(_exchange, "BODY_PAUSE_SECONDS", 0.3)
    async with site.connect() as silent, site.connect(completion(SHORT)[:-5]) as slow_body:
        async with site.connect(HEALTH) as dripping, trio.open_nursery() as nursery:
            await dripping.read()

            async def drip():
                for byte in HEALTH[:-1]:
                    await dripping.send(bytes([byte]))
                    await trio.sleep(0.1)

            nursery.start_soon(drip)
            assert (await dripping.read()).error["code"] == "header_timeout"
            nursery.cancel_scope.cancel()
        assert (await slow_body.read()).error["code"] == "body_timeout"
        assert await silent.is_closed()


async def test_connections_beyond_the_limit_are_told_so():
    async with open_fake_site(max_connections=2) as site:
        async with site.connect(), site.connect():
            refused = await site.ask("POST", "/v1/completions", SHORT)
            assert (refused.status, refused.error["code"]) == (503, "too_many_connections")
        await site.wait_until_empty()
        assert (await site.ask("GET", "/health")).status == 200


async def test_in_a_burst_as_many_are_served_as_fit_and_health_checks_pass():
    request, statuses = completion(SHORT, connection="close"), Counter()

    async def read(sock):
        async with trio.SocketStream(trio.socket.from_stdlib_socket(sock)) as stream:
            statuses[(await Client(stream).read()).status] += 1

    async with open_fake_site(buffer_bytes=8 * 2**20, max_connections=1000) as site:
        burst = [socket.create_connection(("127.0.0.1", site.port)) for _ in range(300)]
        assert (await site.ask("GET", "/health")).json == {"status": "ok"}
        for sock in burst:
            sock.sendall(request)
        async with trio.open_nursery() as nursery:
            for sock in burst:
                nursery.start_soon(read, sock)
        assert statuses[200] >= 60
        assert statuses.keys() <= {200, 429, 503}
        await site.wait_until_empty()


@pytest.mark.parametrize("is_whole", [True, False], ids=["a request", "half of its headers"])
async def test_headers_that_there_is_no_room_for_get_an_answer(is_whole):
    request = completion(SHORT, authorization="Bearer " + "a" * 12_000)
    room = 2 * _listener.CONNECTION_BYTES + 1024
    async with open_fake_site(buffer_bytes=2**24) as site:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_listener, "CONNECTIONS_SHARE", room / 2**24)
            async with site.connect(), site.connect(request[: None if is_whole else 9000]) as late:
                refused = await late.read()
        assert (refused.status, refused.error["code"]) == (503, "too_many_connections")
        assert refused.headers["retry-after"] == "1"
        await site.wait_until_empty()
        async with site.connect(request) as client:
            assert (await client.read()).status == 200


async def test_a_health_check_passes_requests_that_arrived_just_before_it():
    async with open_fake_site(max_connections=1000) as site:
        burst = [socket.create_connection(("127.0.0.1", site.port)) for _ in range(300)]
        for sock in burst:
            sock.sendall(completion(SHORT))
        assert (await site.ask("GET", "/health")).status == 200
        assert sum(attrs.astuple(site.requests)) < 150
        for sock in burst:
            sock.close()


async def test_leaving_stops_tokenizing(any_site, monkeypatch):
    def endless(self, prompt, limit, allowance):
        while True:
            allowance.reserve(0 if allowance.granted > 2**20 else 2**20)
            allowance.pause()

    monkeypatch.setattr("tests.fakes.FakeTokenizer.encode", endless)
    async with any_site.connect(encode("POST", "/tokenize", {"prompt": "Hi"})):
        await eventually(lambda: any_site.runtime.statistics().memory.reserved_bytes > 2**20)
    await any_site.wait_until_empty()


async def test_a_response_of_text_that_could_never_fit_is_refused(monkeypatch):
    monkeypatch.setattr("tests.fakes.FakeTokenizer.spell", lambda self, token: b"\n" * 100)
    async with open_fake_site(buffer_bytes=2**24) as site:
        assert (await site.ask("POST", "/detokenize", {"tokens": [1] * 100})).status == 200
        response = await site.ask("POST", "/detokenize", {"tokens": [1] * 20_000})
        assert (response.status, response.error["param"]) == (400, "tokens")
