"""Damaged input for the parsers that are ours. ``FUZZ_ROUNDS=100`` makes it a long run.

Whatever it is sent, the server never answers 500, never hangs and keeps nothing reserved.
"""

import copy
import json
import logging
import math
import os
import random

import pytest
import trio

from tests import chats
from tests.checkpoints import make_tiny_checkpoint
from tests.fakes import FakeModel, FakeWorker, open_fake_runtime
from tests.http.clients import Site, open_fake_site
from tests.runtime.cache.tiers.parts import IDENTITY, DictStore, prompt_of, reused_blocks
from tests.runtime.cache.tiers.test_format import documented
from tests.servers import eventually, running_server
from tests.templates import SOURCES, template
from triolet.http._server._listener import CONNECTION_BYTES
from triolet.runtime._cache.tiers._format import Format, seal
from triolet.runtime._cache.tiers._tiers import Storage

SEEDS = range(int(os.environ.get("FUZZ_ROUNDS", "1")))

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "Finds.", "parameters": SCHEMA, "strict": False}
CUSTOM = {"type": "custom", "name": "g", "format": {"type": "grammar", "definition": "a"}}
DOCUMENT = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
COMMON = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "stream": False, "timeout": 20}
CHAT = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Hi", "name": "Ada"},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ],
    "max_tokens": 3,
    "min_tokens": 1,
    "stop": ["x"],
    "stop_token_ids": [5],
    "truncate_prompt_tokens": 400,
    "logit_bias": {"97": 1},
    "chat_template_kwargs": {"enable_thinking": True},
    "reasoning_effort": "low",
    "stream_options": {"include_usage": True},
}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "auto"}
MESSAGES = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": [DOCUMENT]}],
        },
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "f"}}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled"},
    "stop_sequences": ["x"],
    "max_tokens": 3,
}
BODIES = [
    ("/v1/chat/completions", CHAT | TOOLS | {"n": 2, "logprobs": True, "top_logprobs": 2}),
    (
        "/v1/completions",
        {"prompt": ["Hi", [1, 2]], "n": 2, "echo": True, "logprobs": 1, "max_tokens": 3},
    ),
    (
        "/v1/responses",
        {
            "instructions": "Be brief.",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "1"},
                {"type": "custom_tool_call", "call_id": "d", "name": "g", "namespace": "n"},
                {"type": "tool_search_output", "tools": [{"type": "custom", "name": "h"}]},
                {"role": "user", "content": [{"type": "input_file", "file_data": "data:,"}]},
            ],
            "tools": [
                {"type": "function", **FUNCTION},
                {"type": "namespace", "name": "n", "description": "N.", "tools": [CUSTOM]},
                {"type": "web_search"},
            ],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
            "text": {"format": {"type": "text"}},
            "reasoning": {"effort": "low"},
            "metadata": {"a": "b"},
            "max_output_tokens": 3,
        },
    ),
    ("/v1/messages", MESSAGES),
    ("/v1/messages/count_tokens", MESSAGES),
    (
        "/v1/chat/completions",
        CHAT | {"functions": [FUNCTION], "function_call": "auto", "prompt_logprobs": 1},
    ),
    ("/streams", CHAT),
    ("/tokenize", CHAT | TOOLS),
    ("/tokenize", {"prompt": "Hi", "add_special_tokens": False}),
    ("/detokenize", {"tokens": [1, 97]}),
]
CONSTRAINED = [
    ("/v1/chat/completions", CHAT | TOOLS | {"tool_choice": {"function": {"name": "f"}}}),
    (
        "/v1/chat/completions",
        CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ),
    ("/v1/completions", {"prompt": "Hi", "structured_outputs": {"regex": "a+"}, "n": 2}),
    ("/v1/completions", {"prompt": "Hi", "guided_choice": ["a", "b"]}),
]
ODD_VALUES = [
    *(
        None,
        True,
        False,
        0,
        -1,
        1,
        2,
        0.5,
        2**31,
        2**64,
        -(2**63),
        10**400,
        1e308,
        math.nan,
        math.inf,
    ),
    *(
        "",
        " ",
        "a",
        "\0",
        "\ud800",
        "\u2028",
        "{",
        "{}",
        "[1]",
        "NaN",
        "<|im_end|>",
        "{{ 1 }}",
        "\\",
    ),
    *("none", "required", "function", "text", "tool", "assistant", "json_object", "allowed_tools"),
    *([], [[]], [None], [{}], [0], [""], {}, {"": None}, {"type": []}, {"type": {}}, {"name": {}}),
]


def places(value):
    """Yield each container in a JSON value, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def damage_json(body, rng, donors):
    body = copy.deepcopy(body)
    for _ in range(rng.choice([1, 1, 2, 4])):
        container, key = rng.choice(list(places(body)) or [(body, "prompt")])
        other, other_key = rng.choice(donors)
        match rng.randrange(6):
            case 0 if body:
                del container[key]
            case 1:
                container[key] = copy.deepcopy(other[other_key])
            case 2 if isinstance(container, dict) and isinstance(other_key, str):
                container[other_key] = copy.deepcopy(other[other_key])
            case _:
                container[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return json.dumps(body).encode()


def damage_bytes(data, rng):
    start = rng.randrange(len(data))
    end = start + rng.choice([0, 1, 1, 5, len(data)])
    return data[:start] + rng.choice([b"", rng.randbytes(1), data[start:end] * 2]) + data[end:]


async def send_damaged(site, bodies, rng, count):
    """Return the statuses that were seen."""
    donors = [place for _, body in [*BODIES, *CONSTRAINED] for place in places(COMMON | body)]
    statuses = set()
    for _ in range(count):
        path, body = rng.choice(bodies)
        data = damage_json(COMMON | body | {"stream": rng.random() < 0.5}, rng, donors)
        data = damage_bytes(data, rng) if rng.random() < 0.1 else data
        with trio.fail_after(60):
            response = await site.ask("POST", path, data)
            if path == "/streams" and response.status == 200:
                assert (await site.ask("DELETE", response.json["url"])).status == 204
        status = 400 if b"item_not_found" in response.body else response.status
        assert status in (200, 400), (path, data, response.body)
        assert b"internal_error" not in response.body, (path, data)
        statuses.add(status)
    return statuses


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_tiny_checkpoint(tmp_path_factory.mktemp("fuzz"), max_position_embeddings=512)
    with running_server(folder, "--threads=1", "--response-ttl=1s") as server:
        yield server


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("bodies", "count"), [(BODIES, 1500), (CONSTRAINED, 150)], ids=["plain", "constrained"]
)
async def test_request_bodies(server, bodies, count, seed):
    def is_empty():
        return server.stats()["memory"]["reserved_bytes"] <= CONNECTION_BYTES  # That of /stats.

    assert await send_damaged(Site(server.port), bodies, random.Random(seed), count) == {200, 400}
    assert server.wait_until_idle()["requests"]["completed"] > count // 10
    eventually(is_empty)
    assert " ERROR " not in server.log


CALL = '{"name": "f", "arguments": {"a": [1, "}\\""]}}'
REPLIES = [CALL, f"<think>Hm.</think>Sure.<tool_call>{CALL}</tool_call><tool_call>{CALL} Done."]
SCRAPS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<use>", "</arg>", "<|q|>", "'"]
SCRAPS += ['"name"', '"arguments"', '"f"', '"\\ud800"', "NaN", "[" * 40, *'{}[]":,\\ <\né']


def damage_reply(rng, text):
    for _ in range(rng.randrange(1, 5)):
        start = rng.randrange(len(text) + 1)
        text = text[:start] + rng.choice(["", *SCRAPS]) + text[start + rng.choice([0, 1, 3, 12]) :]
    return text


@pytest.mark.parametrize("seed", SEEDS)
def test_markup_parses_the_same_however_it_is_cut_and_calls_are_valid_json(seed):
    rng = random.Random(seed)
    for kind in SOURCES:
        ours = template(kind)
        opening, reply = chats.written_reply(ours, chats.some_calls(ours), reasoning_content="Hm.")
        for _ in range(100):
            text, size = damage_reply(rng, reply), rng.randrange(1, 9)
            pieces = [text[start : start + size] for start in range(0, len(text), size)]
            parsed = chats.parse(pieces, ours.reply_format, opening=opening)
            assert parsed == chats.parse([text], ours.reply_format, opening=opening), text
            for _, arguments in parsed[2]:
                json.dumps({**json.loads(arguments)}, allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize("seed", SEEDS)
async def test_every_dialect_can_write_whatever_the_model_wrote(seed, caplog):
    rng = random.Random(seed)
    async with open_fake_site(seconds_per_layer=0, access={"response_ttl": 0.1}) as site:
        for _ in range(120):
            site.worker.model.script = text = damage_reply(rng, rng.choice(REPLIES))
            path, body = rng.choice([BODIES[0], BODIES[2], BODIES[3]])
            length = {"max_tokens": 999, "max_output_tokens": 999, "stream": rng.random() < 0.5}
            with trio.fail_after(60):
                response = await site.ask(
                    "POST", path, body | length | {"logprobs": False, "top_logprobs": 0}
                )
            assert (response.status, b'"error":{' in response.body) == (200, False), (path, text)
            assert response.events if length["stream"] else response.json
        await site.wait_until_empty()
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_damaged_stored_block_is_a_miss(seed):
    rng, store, prompt = random.Random(seed), DictStore(), prompt_of(6)
    intact, form = dict(documented("", prompt[:-1])), Format(IDENTITY, FakeModel.block_bytes)
    for _ in range(100):
        index, key = rng.choice(list(enumerate(intact)))
        value = damage_bytes(intact[key], rng)
        if rng.random() < 0.3 and len(value) != len(intact[key]):  # As if its writer were at fault.
            seal(key, value := bytearray(value.ljust(20)))
        store.values = intact | {key: bytes(value)}
        worker, storage = FakeWorker(seconds_per_layer=0), Storage((store,), form, 2)
        async with open_fake_runtime(worker, storage=storage, cache_timeout=30) as runtime:
            assert await reused_blocks(runtime, prompt) == (6 if value == intact[key] else index)
            statistics = runtime.statistics()
            assert (statistics.blocks.leased, statistics.memory.reserved_bytes) == (0, 0)
