"""The routes for `EventSource`, as a browser would call them."""

import logging
import random
from contextlib import ExitStack, suppress

import pytest
import trio

import triolet
from tests.fakes import open_fake_runtime
from tests.http.clients import ENDLESS, HI, encode, eventually, open_fake_site
from triolet.http import create_app
from triolet.http._routes import _transcripts

BODY = {"messages": HI, "max_tokens": 300, "seed": 5}


async def create(site, body=BODY):
    return (await site.ask("POST", "/streams", body)).json["url"]


def text_of(events):
    return "".join(event["data"].get("text", "") for event in events)


async def whole_text(site):
    response = await site.ask("POST", "/v1/chat/completions", BODY)
    return response.json["choices"][0]["message"]["content"]


async def test_reconnecting_gets_exactly_what_was_missed(site, caplog):
    caplog.set_level(logging.DEBUG)
    url, seen, rng = await create(site), [], random.Random(0)
    assert site.runtime.statistics().tokens.prompt == 0
    while not (seen and seen[-1].get("event") == "done"):
        last_id = seen[-1]["id"] if seen else None
        async with site.connect(encode("GET", url, last_event_id=last_id)) as client:
            assert (await client.head()).status == 200
            wanted = min(rng.randrange(60), 301 - len(seen))
            await client.until_events(wanted)
            seen += client.response.events[:wanted]  # The rest is lost on the way.
        await eventually(lambda: site.runtime.statistics().memory.reserved_bytes < 20_000)
        assert site.runtime.statistics().blocks.leased == 0
        num_layers = site.worker.layers_run
        await trio.sleep(0.02)
        assert site.worker.layers_run == num_layers
    assert [int(event["id"]) for event in seen] == list(range(1, 302))
    assert text_of(seen) == await whole_text(site)
    assert seen[-1]["data"]["usage"]["completion_tokens"] == 300
    assert (await site.ask("GET", url, last_event_id=301)).status == 204
    assert (await site.ask("GET", url, last_event_id=300)).events == seen[-1:]
    assert (await site.ask("GET", url, last_event_id=302)).status == 400
    assert url.rpartition("/")[2] not in caplog.text


async def test_reasoning_has_events_of_its_own(site):
    site.worker.model.script = "<think>Hm</think>So"
    events = (await site.ask("GET", await create(site))).events
    assert [each.get("event") for each in events] == ["reasoning"] * 2 + [None] * 2 + ["done"]
    assert text_of(events) == "HmSo"


async def test_a_new_get_replaces_one_that_looks_attached(site):
    url = await create(site)
    async with site.connect(encode("GET", url)) as old:
        await old.head()
        await old.until_events(5)
        new = await site.ask("GET", url, last_event_id=3)
        assert len((await old.rest()).events) < 300
    assert text_of(old.response.events[:3] + new.events) == await whole_text(site)


async def test_a_busy_server_asks_the_browser_to_retry():
    async with open_fake_site(max_running=1, max_waiting=0) as site:
        async with site.connect(encode("POST", "/v1/completions", ENDLESS | {"stream": False})):
            await eventually(lambda: site.requests.running)
            url = await create(site)
            busy = await site.ask("GET", url)
            assert (busy.status, busy.events, b"retry: " in busy.body) == (200, [], True)
        await eventually(lambda: site.requests.cancelled)
        assert text_of((await site.ask("GET", url)).events) == await whole_text(site)


async def test_delete_cancels_and_forgets(site):
    url = await create(site, {"messages": HI})
    async with site.connect(encode("GET", url)) as client:
        await client.head()
        await client.until_events(2)
        assert (await site.ask("DELETE", url)).status == 204
        assert (await client.rest()).data[-1]["finish_reason"] == "cancelled"
    await site.wait_until_empty()
    assert (await site.ask("GET", url)).status == 404


async def test_a_deadline_is_a_final_event(site):
    url = await create(site, {"messages": HI, "timeout": 0.05})
    last = (await site.ask("GET", url)).events[-1]
    assert (last["event"], last["data"]["error"]["code"]) == ("failed", "deadline")
    assert (await site.ask("GET", url, last_event_id=last["id"])).status == 204


async def test_streams_that_nobody_attaches_to_are_bounded_and_expire(mock_clock):
    mock_clock.rate = 1
    async with open_fake_site(buffer_bytes=2**19) as site:
        answers = [await site.ask("POST", "/streams", BODY) for _ in range(200)]
        assert (answers[0].status, answers[-1].status) == (200, 429)
        assert (await site.ask("POST", "/v1/chat/completions", BODY)).status == 200
        mock_clock.jump(_transcripts.KEEP_SECONDS + 5)
        await site.wait_until_empty()
        assert (await site.ask("GET", answers[0].json["url"])).status == 404


async def test_a_browser_that_leaves_a_full_server_costs_no_other_its_stream():
    async with open_fake_site(buffer_bytes=2**24) as site:
        idle = [await create(site) for _ in range(200)]
        assert site.runtime.statistics().memory.reserved_bytes < 3 * 2**20
        url = await create(site, {"messages": HI})
        with ExitStack() as others:
            async with site.connect(encode("GET", url)) as client:
                await client.head()
                await client.until_events(5)
                with suppress(triolet.OverloadedError):
                    while True:
                        others.enter_context(site.runtime.reserve(2**16))
            await eventually(lambda: site.requests.cancelled)
            statuses = {(await site.ask("DELETE", each)).status for each in [*idle, url]}
        assert statuses == {204}


async def test_a_stream_that_outgrows_the_streams_share_drops_the_longest_unattached():
    async with open_fake_site(buffer_bytes=2**21) as site:
        urls = []
        while (answer := await site.ask("POST", "/streams", BODY)).status == 200:
            urls.append(answer.json["url"])
        assert (await site.ask("DELETE", urls.pop())).status == 204
        site.worker.model.script = "x" * 2500
        long = await create(site, BODY | {"max_tokens": 2500})
        assert len(text_of((await site.ask("GET", long)).events)) == 2500
        statuses = [(await site.ask("DELETE", url)).status for url in (*urls, long)]
        assert statuses == sorted(statuses, reverse=True)
        assert 1 <= statuses.count(404) <= 3


async def test_closing_the_runtime_ends_the_streams_of_an_app_that_had_no_lifespan():
    async with open_fake_runtime() as runtime:
        response = await create_app(runtime).test_client().post("/streams", json=BODY)
        assert response.status_code == 200
        assert runtime.statistics().memory.reserved_bytes > 0
    assert runtime.statistics().memory.reserved_bytes == 0


@pytest.mark.parametrize("timeout", [0, -1, "5", True])
async def test_a_bad_timeout_is_refused_as_on_any_other_route(site, timeout):
    ours, theirs = [
        await site.ask("POST", path, BODY | {"timeout": timeout})
        for path in ("/streams", "/v1/chat/completions")
    ]
    assert (ours.status, ours.error) == (400, theirs.error)
