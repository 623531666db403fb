"""The fields that other servers have, under their names and in their shapes."""

import re
from pathlib import Path

import pytest

from tests.fakes import FakeTokenizer
from tests.http.clients import HI
from tests.http.dialects.wire import CHAT, MESSAGES, RESPONSES, TEXT, ask, call_of, prompt_of
from triolet import Options
from triolet.http._dialects import anthropic, openai, responses

TABLES = {
    CHAT: openai.requests.CHAT_FIELDS,
    TEXT: openai.requests.COMPLETION_FIELDS,
    RESPONSES: responses.requests.FIELDS,
    MESSAGES: anthropic.requests.FIELDS,
}
PROMPTS = {
    CHAT: {"messages": HI},
    TEXT: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI},
}
ALPHABET = "abcdefghijklmnopqrstuvwxyz"


@pytest.mark.parametrize("path", TABLES)
def test_every_field_is_documented_and_every_option_exists(path):
    table, page = TABLES[path], (Path(__file__).parents[3] / "docs/reference/api.md").read_text()
    documented = set(re.findall(r"`(\w+)`", page))
    assert {*table.options, *table.translated, *table.refused} - documented == set()
    assert set(table.options.values()) <= Options.__optional_keys__


@pytest.mark.parametrize("path", TABLES)
async def test_a_refusal_names_the_value_and_what_to_do(site, path):
    for name, unsupported in TABLES[path].refused.items():
        error = (await ask(site, path, PROMPTS[path] | {name: 77}, status=400)).error
        assert error["message"].startswith(f"{name} is 77, ")
        assert error["message"].endswith(unsupported.remedy)
    for name in TABLES[path].translated.keys() - TABLES[path].refused.keys():
        value = [] if float in TABLES[path].translated[name] else 0.5
        error = (await ask(site, path, PROMPTS[path] | {name: value}, status=400)).error
        assert re.fullmatch(rf"{name} must be .*, not {re.escape(str(value))}", error["message"])


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, "max_tokens"),
        (CHAT, "max_completion_tokens"),
        (TEXT, "max_tokens"),
        (TEXT, "n_predict"),
        (TEXT, "num_predict"),
        (TEXT, "max_new_tokens"),
        (RESPONSES, "max_output_tokens"),
        (MESSAGES, "max_tokens"),
    ],
)
async def test_a_length_of_minus_one_is_no_limit(site, path, field):
    for length, text in (-1, ALPHABET), (3, "abc"):
        response = await ask(site, path, PROMPTS[path] | {field: length}, says=ALPHABET)
        assert f'"{text}"'.encode() in response.body


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop_sequences": ["d"]}, "abc"),
        ({"stop": "d", "no_stop_trim": True}, "abcd"),
        ({"stop": ["b", "e"], "min_new_tokens": 2}, "abcd"),
        ({"stop_token_ids": [ord("c")], "include_stop_str_in_output": True}, "abc"),
    ],
)
async def test_other_servers_ways_to_stop(site, fields, text):
    response = await ask(site, TEXT, {"prompt": "Hi"} | fields, says=ALPHABET)
    assert response.json["choices"][0]["text"] == text


@pytest.mark.parametrize(
    ("path", "fields", "effort"),
    [
        (CHAT, {}, None),
        (CHAT, {"reasoning_effort": "low"}, "low"),
        (CHAT, {"reasoning_effort": "ultra"}, "medium"),
        (CHAT, {"enable_thinking": False}, "none"),
        (CHAT, {"think": True}, "medium"),
        (CHAT, {"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, "none"),
        (CHAT, {"thinking": {"type": "enabled"}, "reasoning_effort": "high"}, "high"),
        (CHAT, {"reasoning": {"enabled": False}}, "none"),
        (CHAT, {"reasoning": {"effort": "xhigh"}}, "xhigh"),
        (RESPONSES, {"reasoning": {"summary": "auto"}}, None),
        (RESPONSES, {"reasoning": {"effort": "minimal"}}, "minimal"),
        (MESSAGES, {"output_config": {"effort": "high"}}, "none"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "medium"),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max"),
    ],
)
async def test_the_effort_reaches_the_template(site, monkeypatch, path, fields, effort):
    encode, efforts = FakeTokenizer.encode, []

    def note_effort(self, chat, *rest):
        efforts.append(chat.reasoning_effort)
        return encode(self, chat, *rest)

    monkeypatch.setattr(FakeTokenizer, "encode", note_effort)
    await ask(site, path, PROMPTS[path] | fields, says="OK")
    assert efforts == [effort]


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        (RESPONSES, {"reasoning": {"effort": 7}}, "reasoning.effort"),
        (
            RESPONSES,
            {"tools": [{"type": "web_search"}, {"type": "custom", "name": "?"}]},
            "tools[1]",
        ),
        (CHAT, {"functions": [{"name": "?"}]}, "functions[0]"),
        (CHAT, {"ebnf": "nothing"}, "ebnf"),
    ],
)
async def test_the_runtimes_errors_name_the_field_that_was_sent(site, path, fields, field):
    error = (await ask(site, path, PROMPTS[path] | fields, status=400)).error
    assert (error["param"], field in error["message"]) == (field, True)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_old_functions(site, stream):
    body = {"messages": HI, "functions": [{"name": "add"}], "stream": stream}
    response = await ask(site, CHAT, body, says=call_of("add", a=1) + call_of("add", a=2))
    choices = [each["choices"][0] for each in (response.data[:-1] if stream else [response.json])]
    parts = [each["delta" if stream else "message"].get("function_call", {}) for each in choices]
    call = {key: "".join(each.get(key, "") for each in parts) for key in ("name", "arguments")}
    assert call == {"name": "add", "arguments": '{"a": 1}'}
    assert (choices[-1]["finish_reason"], b"tool_calls" in response.body) == (
        "function_call",
        False,
    )

    old = [
        {"role": "assistant", "content": None, "function_call": call},
        {"role": "function", "name": "add", "content": "2"},
    ]
    new = [
        {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    with_tools = {"messages": HI + new, "tools": [{"function": {"name": "add"}}]}
    expected = await prompt_of(site, CHAT, with_tools)
    assert await prompt_of(site, CHAT, body | {"messages": HI + old}) == expected
    refused = await ask(site, CHAT, body | {"function_call": {"name": "other"}}, status=400)
    assert refused.error["param"] == "function_call"


async def test_prompt_logprobs_have_vllms_shape_and_leave_the_replys_alone(site):
    body = {"prompt": "Hey", "max_tokens": 1, "logprobs": 0}
    [echoed] = (await ask(site, TEXT, body | {"echo": True})).json["choices"]
    [choice] = (await ask(site, TEXT, body | {"prompt_logprobs": 2})).json["choices"]
    _, e, y, _ = echoed["logprobs"]["token_logprobs"]
    assert [each and each.keys() for each in choice["prompt_logprobs"]] == [None, {"101"}, {"121"}]
    assert choice["prompt_logprobs"][1]["101"]["logprob"] == e
    assert choice["prompt_logprobs"][2]["121"]["logprob"] == y
    assert len(choice["logprobs"]["tokens"]) == 1

    body = {"messages": HI, "max_tokens": 1, "prompt_logprobs": 2, "logprobs": True}
    chat = (await ask(site, CHAT, body)).json
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    assert chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"] == []
    for more in {"stream": True}, {"prompt_logprobs": 21}:
        assert (await ask(site, CHAT, body | more, status=400)).error["param"] == "prompt_logprobs"


async def test_echo_shows_what_is_left_of_a_truncated_prompt(site):
    body = {"prompt": "Hello", "echo": True, "max_tokens": 0, "truncate_prompt_tokens": 3}
    assert (await ask(site, TEXT, body)).json["choices"][0]["text"] == "llo"
