"""The official SDKs against the real model, in every dialect."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import httpx
import jsonschema
import openai
import pydantic
import pytest
import torch
import transformers

from tests.checkpoints import REAL_MODEL
from tests.http.clients import HI
from tests.schemas import SCHEMAS

ASK = [{"role": "user", "content": "What is the weather in Paris?"}]
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
}
WEATHER = {"name": "get_weather", "description": "The weather now.", "parameters": PLACE}
GREEDY = {"model": "any", "temperature": 0}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


@pytest.fixture
def client(real_server):
    with openai.OpenAI(base_url=f"{real_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(real_server):
    with anthropic.Anthropic(base_url=real_server.url, api_key="none", max_retries=0) as client:
        yield client


def test_parse_with_a_pydantic_model(client):
    reply = client.chat.completions.parse(**GREEDY, messages=HI, response_format=Pet)
    assert isinstance(reply.choices[0].message.parsed, Pet)
    assert isinstance(
        client.responses.parse(**GREEDY, input="Hi", text_format=Pet).output_parsed, Pet
    )


def test_every_reply_that_stops_fits_its_schema(client):
    def stops(numbered):
        seed, schema = numbered
        wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        [choice] = client.chat.completions.create(
            model="any", messages=HI, response_format=wanted, seed=seed, max_tokens=80
        ).choices
        if choice.finish_reason == "stop":
            checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
            jsonschema.validate(json.loads(choice.message.content), schema, format_checker=checker)
        return choice.finish_reason == "stop"

    assert len(SCHEMAS) >= 50
    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(stops, enumerate(SCHEMAS))) >= 40


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}/é{2} (cat|dog)"}}, r"\d{3}/é{2} (cat|dog)"),
        ({"grammar": 'root ::= ("yes" | "no") [0-9]'}, "(yes|no)[0-9]"),
        ({"structured_outputs": {"grammar": 'start: "up" | "down"'}}, "up|down"),
        ({"guided_choice": ['a "b"', "<|im_end|>\n"]}, r'a "b"|<\|im_end\|>\n'),
        ({"guided_regex": "[ab]{5}", "ignore_eos": True, "logit_bias": {2: 100}}, "[ab]{5}"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {109: 100}}, r"\{.*\}"),
    ],
)
def test_patterns_and_choices(client, fields, pattern):
    reply = client.chat.completions.create(model="any", messages=HI, seed=1, n=2, extra_body=fields)
    for choice in reply.choices:
        assert re.fullmatch(pattern, choice.message.content)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json", "uniqueItems"),
        (
            {"response_format": {"type": "json_object", "schema": {"type": "nope"}}},
            "response_format",
            "nope",
        ),
        ({"guided_json": {"$ref": "#/$defs/missing"}}, "guided_json", "missing"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "guided_json", "satisf"),
        ({"guided_regex": "(a"}, "guided_regex", "regex"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
        ({"tool_choice": "required"}, "tool_choice", "not in tools"),
    ],
)
def test_a_bad_constraint_is_a_400_even_for_a_stream(client, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        client.chat.completions.create(model="any", messages=HI, stream=True, extra_body=fields)
    assert caught.value.param == param


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "get_weather"}}]
)
def test_a_tool_round_trip(client, choice):
    options = {**GREEDY, "tools": [{"type": "function", "function": WEATHER}], "max_tokens": 200}
    [first] = client.chat.completions.create(**options, messages=ASK, tool_choice=choice).choices
    call = first.message.tool_calls[0]
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), PLACE)

    with client.chat.completions.stream(**options, messages=ASK, tool_choice=choice) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion().choices[0].message.tool_calls[0].function
    assert len(deltas) > 1  # One for each argument.
    assert (streamed.name, streamed.arguments) == ("get_weather", call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
    reply = client.chat.completions.create(**options, messages=[*ASK, first.message, result])
    assert "23" in reply.choices[0].message.content
    assert reply.usage.prompt_tokens_details.cached_tokens > 100


def test_responses(client):
    options = {**GREEDY, "instructions": "Be brief.", "max_output_tokens": 3}
    whole = client.responses.create(**options, input="Count to 100.")
    chat = client.chat.completions.create(
        **GREEDY,
        max_tokens=3,
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Count to 100."},
        ],
    )
    assert (whole.output_text, whole.status) == (chat.choices[0].message.content, "incomplete")
    events = list(client.responses.create(**options, input="Count to 100.", stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(getattr(event, "delta", "") for event in events) == whole.output_text
    again = client.responses.create(**options, input="Again", previous_response_id=whole.id)
    assert again.usage.input_tokens > whole.usage.total_tokens
    assert client.responses.retrieve(whole.id) == whole
    client.responses.delete(whole.id)
    with pytest.raises(openai.NotFoundError, match="not stored"):
        client.responses.create(**options, input="Again", previous_response_id=whole.id)


def test_responses_with_tools(client):
    options = {**GREEDY, "tools": [{"type": "function", **WEATHER}], "max_output_tokens": 200}
    named = {"type": "function", "name": "get_weather"}
    with client.responses.stream(**options, input=ASK, tool_choice=named) as stream:
        [call] = stream.get_final_response().output
    jsonschema.validate(json.loads(call.arguments), PLACE)
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": "It is 23 degrees.",
    }
    assert "23" in client.responses.create(**options, input=[*ASK, call, result]).output_text


def test_anthropic_messages(claude):
    question = [{"role": "user", "content": [{"type": "text", "text": "The capital of France?"}]}]
    options = {"model": "any", "system": "Be brief.", "messages": question}
    more = {"max_tokens": 40, "extra_body": {"temperature": 0}}
    whole = claude.messages.create(**options, **more)
    assert ("Paris" in whole.content[0].text, whole.stop_reason) == (True, "end_turn")
    with claude.messages.stream(**options, **more, stop_sequences=["aris"]) as stream:
        cut = stream.get_final_message()
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", "aris")
    assert cut.content[0].text == whole.content[0].text.partition("aris")[0]
    num_read = cut.usage.input_tokens + cut.usage.cache_read_input_tokens
    assert claude.messages.count_tokens(**options).input_tokens == num_read

    begun = [*question, {"role": "assistant", "content": "The capital of France is"}]
    assert (
        claude.messages.create(model="any", messages=begun, **more).content[0].text[:6] == " Paris"
    )
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(**options, max_tokens=-2)
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_anthropic_tools(claude):
    tool = {"name": "get_weather", "description": "The weather now.", "input_schema": PLACE}
    options = {"model": "any", "max_tokens": 200, "tools": [tool], "extra_body": {"temperature": 0}}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    whole = claude.messages.create(**options, messages=ASK, tool_choice=choice)
    with claude.messages.stream(**options, messages=ASK, tool_choice=choice) as stream:
        [call] = stream.get_final_message().content
    jsonschema.validate(call.input, PLACE)
    assert (whole.stop_reason, whole.content[0].input) == ("tool_use", call.input)
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": "It is 23 degrees in Paris.",
    }
    turns = [{"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    assert "23" in claude.messages.create(**options, messages=[*ASK, *turns]).content[0].text


def test_every_dialect_raises_when_its_stream_is_cut(client, claude):
    options = {"model": "any", "stream": True, "extra_body": {"timeout": 0.3, "ignore_eos": True}}
    with pytest.raises(openai.APIError, match="not complete"):
        list(client.responses.create(**options, input="Hi"))
    with pytest.raises(anthropic.APIError, match="not complete"):
        list(claude.messages.create(**options, messages=HI, max_tokens=8000))


def test_prompt_logprobs_match_transformers_on_a_cached_prefix_too(client):
    text = "The quick brown fox jumps over the lazy dog, and the café serves 12 crêpes. " * 8
    reference = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)(text).input_ids
    with torch.inference_mode():
        table = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
    options = {**GREEDY, "echo": True, "logprobs": 2}
    cold, short = client.completions.create(**options, prompt=[ids, ids[:5]], max_tokens=0).choices
    assert (cold.text, cold.logprobs.token_logprobs[0]) == (text, None)
    expected = table[range(len(ids) - 1), ids[1:]].tolist()
    assert cold.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.15)
    assert short.logprobs.token_logprobs == cold.logprobs.token_logprobs[:5]
    for offset, token in zip(cold.logprobs.text_offset, cold.logprobs.tokens, strict=True):
        assert text[offset:].startswith(token) or token.startswith("bytes:")

    chunks = client.completions.create(**options, prompt=text, max_tokens=2, stream=True)
    warm = [each for chunk in chunks for each in chunk.choices[0].logprobs.token_logprobs]
    assert warm[:-2] == cold.logprobs.token_logprobs
    assert warm[-2] == pytest.approx(table[-1].max().item(), abs=0.15)


def test_chat_logprobs_and_several_choices(client):
    options = {"model": "any", "messages": HI, "max_tokens": 40, "n": 3, "seed": 3}
    whole = client.chat.completions.create(**options, logprobs=True, top_logprobs=20)
    assert len({choice.message.content for choice in whole.choices}) > 1
    entries = [entry for choice in whole.choices for entry in choice.logprobs.content]
    assert len(entries) == whole.usage.completion_tokens
    for entry in entries:
        top = [each.logprob for each in entry.top_logprobs]
        assert (len(top), top) == (20, sorted(top, reverse=True))
        assert entry.logprob <= top[0]
        assert 0 < sum(map(math.exp, top)) <= 1.0001
    texts = ["", "", ""]
    for chunk in client.chat.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert texts == [choice.message.content for choice in whole.choices]


def test_a_format_that_is_not_strict_passes_over_what_can_not_be_enforced(client):
    class Draw(pydantic.BaseModel):
        numbers: set[int]

    def text_format(strict):
        return {"name": "it", "schema": Draw.model_json_schema(), "strict": strict}

    def chat(strict):
        wanted = {"type": "json_schema", "json_schema": text_format(strict)}
        return client.chat.completions.create(
            **GREEDY, messages=HI, response_format=wanted, max_tokens=9
        )

    assert chat(False).choices[0].message.content.startswith('{"numbers": [')
    text = {"format": {"type": "json_schema", **text_format(False)}}
    response = client.responses.create(**GREEDY, input="Hi", text=text, max_output_tokens=9)
    assert response.output_text.startswith('{"numbers": [')
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat(True)


def test_a_suffix_needs_a_model_with_fill_in_tokens(client):
    assert client.completions.create(**GREEDY, prompt="def", suffix="", max_tokens=1).choices
    with pytest.raises(openai.BadRequestError, match="fill") as caught:
        client.completions.create(**GREEDY, prompt="def", suffix="return")
    assert caught.value.param == "suffix"


def test_min_tokens_and_control_tokens(client):
    def complete(**fields):
        reply = client.completions.create(
            **GREEDY, prompt="One, two,", logit_bias={2: 100, 1: 50}, extra_body=fields
        )
        return reply.choices[0].text, reply.usage.completion_tokens

    assert complete() == ("", 1)
    assert complete(min_tokens=5) == ("", 6)
    assert complete(min_tokens=2, skip_special_tokens=False) == ("<|im_start|>" * 2, 3)
    kept = complete(skip_special_tokens=False, include_stop_str_in_output=True)
    assert kept == ("<|im_end|>", 1)
    text, count = complete(min_tokens=3, stop_token_ids=[1])
    assert (bool(text), count) == (True, 4)


def test_tokenize_and_detokenize(real_server):
    def post(path, **body):
        return httpx.post(real_server.url + path, json=body).json()

    assert post("/tokenize", prompt="Hello world")["tokens"] == [19556, 905]
    assert post("/tokenize", content="word " * 9000)["count"] == 9001
    tokens = post("/tokenize", messages=HI)["tokens"]
    assert post("/detokenize", tokens=tokens)["prompt"].endswith(
        "Hi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert post("/detokenize", tokens=[49152])["error"]["param"] == "tokens"
