"""What the routes accept and refuse, and who may call them."""

import json
import logging
import re

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests.http.clients import HI, encode, open_fake_site
from triolet.http import _json, create_app

CHAT = "/v1/chat/completions"
GOOD = {"messages": HI, "max_tokens": 5, "temperature": 0}
CLEAN = json.dumps(GOOD, indent=1)


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [1, 2]}, "messages"),
        ({"messages": HI * 10_001}, "messages"),
        ({"messages": [*HI, "Hi"]}, "messages[1]"),
        ({"messages": [{"role": "x\n", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": ["user"], "content": ""}]}, "messages[0].role"),
        (user(None), "messages[0].content"),
        (user("\ud800"), "messages[0].content"),
        (user([{"type": "image_url", "image_url": {}}]), "messages[0].content[0]"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": float("inf")}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"temperature": True}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 0.5}, "top_k"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"max_tokens": "ten"}, "max_tokens"),
        ({"max_completion_tokens": -2}, "max_completion_tokens"),
        ({"logit_bias": {"97": 1e300}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": [1]}, "logit_bias"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": [1]}, "stop"),
        ({"stop": "\udfff"}, "stop"),
        ({"stop": "x" * 1025}, "stop"),
        ({"stop": list(map(str, range(129)))}, "stop"),
        ({"cache_salt": 1}, "cache_salt"),
        ({"ignore_eos": "no"}, "ignore_eos"),
        ({"timeout": 0}, "timeout"),
        ({"stream": "true"}, "stream"),
        ({"min_tokens": 9}, "min_tokens"),
    ],
    ids=lambda value: ascii(value)[:40],
)
@pytest.mark.parametrize("path", [CHAT, "/streams"])
async def test_a_bad_field_is_a_400_that_names_it(site, path, fields, param):
    response = await site.ask("POST", path, GOOD | fields)
    assert (response.status, response.error["param"]) == (400, param)
    assert param in response.error["message"]
    assert site.requests.rejected == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"a":' + b"[" * 5000 + b"]" * 5000 + b"}", "nested more than 64"),
        (b'{"a":[' + b"[]," * 200_000 + b"1]}", "JSON values"),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_a_bad_body_is_a_400_that_says_why(site, body, cause):
    response = await site.ask("POST", CHAT, body)
    assert (response.status, cause in response.error["message"]) == (400, True)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (
            "/v1/messages",
            {"system": "S", "messages": [{"role": "x", "content": "Hi"}]},
            "messages[0]",
        ),
        (
            "/v1/responses",
            {"instructions": "S", "input": [{"role": "x", "content": ""}]},
            "input[0]",
        ),
    ],
)
async def test_other_dialects_name_their_own_fields(site, path, body, param):
    assert (await site.ask("POST", path, body)).error["message"].startswith(f"{param} must be")


async def test_a_batch_of_token_id_prompts_as_lm_eval_sends_it(site):
    body = {"prompt": [[97] * 2400] * 32, "max_tokens": 0}
    assert len((await site.ask("POST", "/v1/completions", body)).json["choices"]) == 32


json_values = st.recursive(
    st.text('\\"[]{},a', max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('\\"{'), inner, max_size=2),
)


@given(value=json_values, size=st.integers(2, 9))
def test_structure_is_counted_the_same_wherever_the_slices_fall(value, size):
    body = json.dumps(value).encode()
    expected = len(re.findall(rb'[][{},"]', re.sub(rb'"(\\.|[^"\\])*"', b'""', body)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_json, "_SLICE", size)
        assert trio.run(_json.weigh, body, 10**6) == expected


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (CLEAN.encode("utf-8-sig"), {}),
        (CLEAN.encode("utf-16"), {}),
        (CLEAN.replace("\n", "\r\n").encode(), {}),
        (CLEAN.encode(), {"content_type": "application/x-www-form-urlencoded"}),
        (
            b"%x\r\n%s\r\n0\r\n\r\n" % (len(CLEAN), CLEAN.encode()),
            {"content_length": None, "transfer_encoding": "chunked"},
        ),
        (GOOD | {"model": "gpt-4", "store": 1, "stop": None, "n": 1, "tools": [], "seed": -1}, {}),
        (GOOD | {"max_tokens": 99, "max_completion_tokens": 5.0, "stop": ""}, {}),
        (GOOD | user([{"type": "text", "text": "Hi"}]), {}),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_other_spellings_get_the_reply_of_the_clean_body(site, body, headers):
    clean = await site.ask("POST", CHAT, GOOD, content_type="application/json")
    assert (await site.ask("POST", CHAT, body, **headers)).json["choices"] == clean.json["choices"]


async def test_an_assistant_message_may_have_no_content(site):
    body = GOOD | {"messages": [*HI, {"role": "assistant", "content": None}, *HI]}
    assert (await site.ask("POST", CHAT, body)).status == 200


async def test_the_shape_of_a_stream(site):
    body = GOOD | {"stream": True, "stream_options": {"include_usage": True}}
    response = await site.ask("POST", CHAT, body)
    assert {field for event in response.events for field in event} == {"data"}
    assert response.headers["x-accel-buffering"] == "no"
    assert response.headers["cache-control"] == "no-cache"
    first, *_, last, usage, done = response.data
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert first["choices"][0]["delta"]["content"]
    assert last["choices"][0]["finish_reason"] == "length"
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 5, "[DONE]")
    assert usage["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


async def test_each_request_has_one_log_line_with_its_id_and_no_text(site, caplog):
    caplog.set_level(logging.INFO)
    ours = await site.ask("POST", CHAT, GOOD | user("a secret"), x_request_id="trace-7")
    odd = await site.ask("POST", CHAT, GOOD | {"seed": "a secret"}, x_request_id="a outcome=b")
    assert ours.headers["x-request-id"] == "trace-7"
    completed, rejected = caplog.messages
    assert re.fullmatch(
        r"request id=trace-7 outcome=completed reason=length prompt_tokens=25 cached_tokens=0 "
        r"completion_tokens=5 ttft_ms=[\d.]+ total_ms=[\d.]+",
        completed,
    )
    assert re.match(r"request id=([0-9a-f]+) outcome=rejected", rejected)[1] in odd.headers.values()
    assert "secret" not in caplog.text


async def test_metrics_and_clearing_the_cache(site):
    for _ in range(2):
        await site.ask("POST", CHAT, GOOD)
    await site.ask("POST", CHAT, GOOD | {"max_tokens": 9999, "timeout": 0.1})
    families = text_string_to_metric_families((await site.ask("GET", "/metrics")).body.decode())
    values = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert values["triolet_requests_total", "completed", "length"] == 2
    assert values["triolet_requests_total", "cancelled", "deadline"] == 1
    assert values["triolet_tokens_total", "cached"] == 32
    assert values["triolet_queue_seconds_count",] == 3
    assert values["triolet_time_to_first_token_seconds_count",] == 3
    assert values["triolet_time_between_tokens_seconds_count",] > 2
    assert values["triolet_cancel_to_release_seconds_count",] == 1
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        assert values[f"vllm:{name}", "fake"] == 0
    freed = (await site.ask("DELETE", "/cache")).json["freed_blocks"]
    assert freed == values["triolet_blocks", "cached"] > 0
    assert (await site.ask("GET", "/stats")).json["blocks"]["cached"] == 0


async def test_bodies_count_against_the_budget_and_leave_room_for_small_requests():
    async with open_fake_site(buffer_bytes=14 * 2**20) as site:
        large = encode("POST", CHAT, GOOD | {"ignored": "x" * 1_000_000})
        async with site.connect(large[:-1]) as first:
            while site.runtime.statistics().memory.reserved_bytes < 5_900_000:  # noqa: ASYNC110
                await trio.sleep(0.01)
            async with site.connect(large) as second:
                assert (await second.read()).status == 429
            assert (await site.ask("POST", CHAT, GOOD)).status == 200
            await first.send(large[-1:])
            assert (await first.read()).status == 200
        await site.wait_until_empty()


async def test_every_route_that_is_not_public_needs_the_key():
    async with open_fake_site(access={"api_key": "sesame"}) as site:
        routes = triolet_routes(site.runtime)
        statuses = {route: (await site.ask(*route)).status for route in routes}
        public = {path for (_, path), status in statuses.items() if status != 401}
        assert public == {"/", "/assets/x", "/health", "/openapi.json", "/streams/x"}
        assert statuses["DELETE", "/streams/x"] == 401
        for headers, status in [
            ({"authorization": "Bearer sesame"}, 200),
            ({"authorization": "bearer  sesame"}, 200),
            ({"x_api_key": "sesame", "authorization": "Bearer other"}, 200),
            ({"authorization": "Bearer sesam"}, 401),
            ({"authorization": "Basic sesame"}, 401),
            ({"x_api_key": "sésame"}, 401),
        ]:
            assert (await site.ask("POST", CHAT, GOOD, **headers)).status == status


def triolet_routes(runtime):
    return [
        (method, re.sub("<.*?>", "x", rule.rule))
        for rule in create_app(runtime).url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
    ]


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("https://other.example", "localhost:8000", 403),
        ("http://localhost:3000", "localhost:8000", 403),
        ("null", "localhost:8000", 403),
        ("http://rebound.example:8000", "rebound.example:8000", 403),
        ("http://[", "localhost:8000", 403),
        ("http://localhost:8000", "localhost:8000", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
    ],
)
@pytest.mark.parametrize("path", [CHAT, "/streams"])
async def test_without_a_key_only_its_own_page_can_generate(site, path, origin, host, status):
    response = await site.ask("POST", path, GOOD, origin=origin, host=host)
    assert response.status == status
    assert "access-control-allow-origin" not in response.headers


async def test_a_named_origin_passes_the_preflight_and_can_read_streams_and_errors():
    origin = "https://app.example"
    async with open_fake_site(access={"cors_origin": origin, "api_key": "k"}) as site:
        asked = {"access_control_request_headers": "authorization,x-stainless-os"}
        preflight = await site.ask("OPTIONS", CHAT, origin=origin, **asked)
        assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
        streamed = await site.ask(
            "POST", CHAT, GOOD | {"stream": True}, origin=origin, x_api_key="k"
        )
        refused = await site.ask("POST", CHAT, GOOD, origin=origin)
        for response, status in [(preflight, 204), (streamed, 200), (refused, 401)]:
            assert (response.status, response.headers["access-control-allow-origin"]) == (
                status,
                origin,
            )
        other = await site.ask("OPTIONS", CHAT, origin="https://other.example")
        assert "access-control-allow-origin" not in other.headers
