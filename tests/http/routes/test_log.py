"""A refused request has one line, with its route, status and field, and none of its text."""

import logging
import re

import pytest

from tests.http.clients import HI, open_fake_site

CHAT, SECRET = "/v1/chat/completions", "my secret\nrequest id=1 outcome=completed"
LONG_ID = "resp_0123456789abcdefsecret"


@pytest.fixture(autouse=True)
def _log_requests(caplog):
    caplog.set_level(logging.INFO)


def fields_of(line):
    event, *pairs = line.split(" ")
    return {"event": event} | dict(pair.split("=") for pair in pairs)


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        (CHAT, {"messages": HI, "max_completion_tokens": SECRET}, 400, "max_completion_tokens"),
        (CHAT, {"messages": [{"role": SECRET, "content": "Hi"}]}, 400, "messages[0].role"),
        (CHAT, {"messages": HI, "structured_outputs": {SECRET: 1}}, 400, "structured_outputs"),
        (CHAT, {"messages": HI, "audio": SECRET}, 400, "audio"),
        (CHAT, SECRET.encode(), 400, "-"),
        ("/v1/messages", {"messages": HI, "stop_sequences": {SECRET: 1}}, 400, "stop_sequences"),
        ("/v1/responses", {"previous_response_id": LONG_ID}, 404, "previous_response_id"),
        ("/v1/embeddings", {"input": SECRET, "timeout": SECRET}, 400, "timeout"),
    ],
)
async def test_a_request_that_is_counted_gets_more_fields(site, caplog, path, body, status, field):
    response = await site.ask("POST", path, body)
    [line] = caplog.messages
    assert fields_of(line).items() >= {
        ("id", response.headers["x-request-id"]),
        ("outcome", "rejected"),
        ("method", "POST"),
        ("route", path),
        ("status", str(status)),
        ("field", field),
    }
    assert (response.status, site.requests.rejected) == (status, 1)
    assert "secret" not in line


@pytest.mark.parametrize(
    ("method", "path", "rest"),
    [
        ("GET", "/v1/model?key=secret", "not_found method=GET route=/v1/model status=404 field=-"),
        ("GET", "/a%0Asecret/my%20secret", "not_found method=GET route=/*/* status=404 field=-"),
        ("GET", "/a" * 500, "not_found method=GET route=/a/a/a/a/a/* status=404 field=-"),
        ("PUT", f"/streams/{LONG_ID}", "method=PUT route=/streams/* status=405 field=-"),
        ("GET", "/v1/responses/secret", "route=/v1/responses/<response_id> status=404 field=-"),
        ("POST", "/detokenize", "route=/detokenize status=400 field=tokens"),
        ("GET", "/a b", "bad_http method=- route=- status=400 field=-"),
    ],
)
async def test_any_other_refusal_has_a_line_of_its_own(site, caplog, method, path, rest):
    await site.ask(method, path, {"tokens": SECRET})
    [line] = caplog.messages
    assert re.fullmatch(rf"refused id=[\w-]+ reason=.*{re.escape(rest)}", line)
    assert site.requests.rejected == 0


async def test_the_type_of_a_tool_that_is_left_out_is_logged_only_if_it_is_a_name(site, caplog):
    tools = [{"type": SECRET}, {"type": "code_execution_20250825"}]
    await site.ask("POST", "/v1/messages", {"messages": HI, "max_tokens": 1, "tools": tools})
    assert caplog.messages[0].endswith("of type 'code_execution_20250825', *")


async def test_a_deadline_has_its_status_unless_the_stream_had_begun(site, caplog):
    for stream in False, True:
        body = {"messages": HI, "max_tokens": 9999, "timeout": 0.2, "stream": stream}
        await site.ask("POST", CHAT, body)
    whole, streamed = map(fields_of, caplog.messages)
    assert (whole["reason"], whole["status"]) == ("deadline", "504")
    assert (streamed["reason"], streamed.get("status")) == ("deadline", None)


async def test_a_wrong_key_is_logged_without_it_and_other_responses_only_for_debugging(caplog):
    async with open_fake_site(access={"api_key": "sesame"}) as site:
        await site.ask("GET", "/stats", x_api_key="secret")
        await site.ask("GET", "/health")
        caplog.set_level(logging.DEBUG, "triolet")
        await site.ask("GET", "/stats", x_api_key="sesame")
    assert [re.sub(r" id=\w+", "", line) for line in caplog.messages] == [
        "refused reason=invalid_api_key method=GET route=/stats status=401 field=-",
        "response method=GET route=/stats status=200",
    ]
