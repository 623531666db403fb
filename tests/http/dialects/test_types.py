"""Every kind of response, event and error, against the types of the official SDKs."""

import anthropic.types
import openai.types
import pytest

from tests.http.clients import ENDLESS, HI, encode, eventually, open_fake_site
from tests.http.dialects.wire import (
    CHAT,
    MESSAGES,
    RESPONSES,
    TEXT,
    ask,
    call_of,
    validate,
    validate_error,
    validate_events,
)
from triolet.http._routes import _generation

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
ADD = {"name": "add", "parameters": SCHEMA}
BODIES = {
    CHAT: {
        "messages": HI,
        "tools": [{"type": "function", "function": ADD}],
        "n": 2,
        "logprobs": True,
        "top_logprobs": 1,
        "stream_options": {"include_usage": True},
    },
    TEXT: {"prompt": "H", "max_tokens": -1, "echo": True, "logprobs": 1},
    RESPONSES: {
        "input": "Hi",
        "instructions": "Be brief.",
        "tools": [{"type": "function", **ADD}],
        "temperature": 1,
        "store": False,
    },
    MESSAGES: {"messages": HI, "tools": [{"name": "add", "input_schema": SCHEMA}]},
}
EVERYTHING = f"<think>Hm.</think>Sure é.{call_of('add', a=1)}{call_of('add', a=2)}Done."
every_route = pytest.mark.parametrize("path", BODIES)


@every_route
@pytest.mark.parametrize("stream", [False, True])
async def test_replies_that_end_in_every_way(site, path, stream):
    body, lengths = BODIES[path] | {"stream": stream}, (0, 9, 22, EVERYTHING.index("1}"))
    endings = [{}, {"stop": "é"}, *({"max_tokens": n, "max_output_tokens": n} for n in lengths)]
    for ending in endings:
        await ask(site, path, body | ending, says=EVERYTHING)
    await ask(site, path, body, says="")
    assert site.requests.completed == len(endings) + 1


@every_route
async def test_a_stream_that_is_cut_ends_with_an_error(site, path):
    async with site.connect(encode("POST", path, BODIES[path] | {"stream": True})) as client:
        await client.head()
        await client.until_events(5)
        await site.runtime.drain(0)
        response = await client.rest()
    validate_events(path, response.events)
    last = response.data[-1]
    assert "shut down" in last.get("response", last)["error"]["message"]


@every_route
async def test_errors(path):
    async with open_fake_site(access={"api_key": "k"}, buffer_bytes=2**24) as site:
        for status, more, key in [
            (401, {}, "wrong"),
            (400, {"top_p": 2}, "k"),
            (413, {"user": "x" * 2**21}, "k"),
            (504, {"timeout": 0.01, "ignore_eos": True}, "k"),
        ]:
            await ask(site, path, BODIES[path] | more, status=status, x_api_key=key)
        missing = await site.ask("POST", f"{path}/missing/route", {}, x_api_key="k")
        assert missing.status == 404
        validate_error(path, missing.json)
        await site.runtime.drain(0)
        await ask(site, path, BODIES[path], status=503, x_api_key="k")


@every_route
async def test_a_long_wait_has_events_and_not_only_comments(path, monkeypatch):
    monkeypatch.setattr(_generation, "HEARTBEAT_SECONDS", 0.005)
    body = BODIES[path] | {"stream": True, "max_tokens": 3, "max_output_tokens": 3}
    async with (
        open_fake_site(max_running=1) as site,
        site.connect(encode("POST", TEXT, ENDLESS | {"stream": False})) as first,
    ):
        await eventually(lambda: site.requests.running)
        async with site.connect(encode("POST", path, body)) as client:
            await client.head()
            await client.until_events(4)
            assert site.requests.waiting == 1
            await first.leave("close")
            events = (await client.rest()).events
    validate_events(path, events)
    assert site.requests.completed == 1
    starts = [each for each in events if each.get("event") in ("response.created", "message_start")]
    assert len(starts) == (path in (RESPONSES, MESSAGES))


async def test_models_suit_both_sdks_and_carry_the_served_name():
    async with open_fake_site(served_model_name="my/coder", access={"api_key": "k"}) as site:
        listed = (await site.ask("GET", "/v1/models", x_api_key="k")).json
        shown = (await site.ask("GET", "/v1/models/my/coder", x_api_key="k")).json
        assert (listed["data"], listed["has_more"]) == ([shown], False)
        for kind in openai.types.Model, anthropic.types.ModelInfo:
            assert validate(kind, shown, allows_extras=True).id == "my/coder"
        for path, body in BODIES.items():
            assert (await ask(site, path, body, says="", x_api_key="k")).json["model"] == "my/coder"
        refused = await site.ask("GET", "/v1/models", anthropic_version="2023-06-01")
        validate_error(MESSAGES, refused.json)
        counted = await site.ask(
            "POST", f"{MESSAGES}/count_tokens", {"messages": HI}, x_api_key="k"
        )
        assert validate(anthropic.types.MessageTokensCount, counted.json).input_tokens > 0
