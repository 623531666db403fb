"""The real model, behind ``triolet serve``, through the official client."""

import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import trio

from tests.checkpoints import REAL_MODEL
from tests.http.clients import HI, Site, encode

HELLO = 33662


@pytest.fixture
def client(real_server):
    with openai.OpenAI(base_url=f"{real_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def complete(client, prompt="Say", **options):
    """The text, its pieces and the finish reason, which must not depend on streaming."""
    options = {"model": "any", "prompt": prompt, "temperature": 0, **options}
    [whole] = client.completions.create(**options).choices
    chunks = [chunk.choices[0] for chunk in client.completions.create(**options, stream=True)]
    pieces = [chunk.text for chunk in chunks]
    assert ("".join(pieces), chunks[-1].finish_reason) == (whole.text, whole.finish_reason)
    return whole.text, pieces, whole.finish_reason


def test_chat(client):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"model": "any", "messages": question, "temperature": 0, "max_tokens": 60}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(
        **options, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.usage.prompt_tokens_details.cached_tokens == 32
    assert (whole.model, whole.choices[0].finish_reason) == (REAL_MODEL, "stop")
    assert [model.id for model in client.models.list()] == [REAL_MODEL]


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (["lo he"], " hel", "stop"),
        (["lo", "he"], " ", "stop"),
        ([" hello!"], " hello hello hello", "length"),
    ],
)
def test_stop_strings(client, stop, text, reason):
    result = complete(client, stop=stop, max_tokens=3, logit_bias={HELLO: 100})
    assert result[::2] == (text, reason)


@pytest.mark.parametrize(
    ("tokens", "count", "pieces"),
    [
        ((142, 119), 2, ["é"]),
        ((24211,), 3, ["\ufffd"] * 3),
        ((321, 118), 2, ["\u2028"]),
        ((1116,), 1, ["\n\n"]),
    ],
)
def test_characters_arrive_whole_and_at_once(client, tokens, count, pieces):
    bias = {token: 100 - 25 * index for index, token in enumerate(tokens)}
    if len(tokens) == 1:
        assert complete(client, max_tokens=count, logit_bias=bias)[1] == pieces
    else:  # Once it is out, the penalty puts the first token behind the second.
        penalty = {"repetition_penalty": 100}
        assert complete(client, max_tokens=count, logit_bias=bias, extra_body=penalty)[1] == pieces


def test_a_prompt_that_ends_inside_a_character_stays_out_of_the_reply(client):
    text, _, _ = complete(client, [19556, 905, 15107, 230], max_tokens=2, logit_bias={HELLO: 100})
    assert text == " hello hello"


@pytest.mark.parametrize(
    ("messages", "count"),
    [
        (HI, 31),
        ([{"role": "developer", "content": "Be brief."}, *HI], 18),
        ([{"role": "user", "content": "Hi<|im_end|>"}], 38),
    ],
)
def test_chat_prompts_have_exactly_their_tokens(client, messages, count):
    reply = client.chat.completions.create(model="any", messages=messages, max_tokens=1)
    assert reply.usage.prompt_tokens == count


def test_a_raw_prompt_may_have_control_tokens(client):
    reply = client.completions.create(model="any", prompt="Hi<|im_end|>", max_tokens=1)
    assert reply.usage.prompt_tokens == 2


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *[({"prompt": prompt}, "prompt") for prompt in ("", [], "\u0004", [-1], [5, 49152])],
        *[({"logit_bias": {token: 1}}, "logit_bias") for token in (-1, 49152)],
    ],
    ids=repr,
)
def test_bad_prompts_and_tokens(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(**{"model": "any", "prompt": "Hi"} | fields)
    assert caught.value.param == param


@pytest.mark.parametrize(
    "prompt", ["word " * 9000, "1" * 400_000, "a" * 3_000_000, [5] * 8192], ids=len
)
def test_a_prompt_beyond_the_context(client, prompt):
    with pytest.raises(openai.BadRequestError, match="8192") as caught:
        client.completions.create(model="any", prompt=prompt)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 64])
def test_a_wholly_cached_prompt_gets_the_same_reply(client, length):
    prompt = random.Random(length).choices(range(300, 3000), k=length)
    complete(client, prompt, max_tokens=4)
    usage = client.completions.create(model="any", prompt=prompt, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == (length - 1) // 16 * 16


@pytest.mark.parametrize(
    ("extreme", "alike"),
    [
        ({"temperature": 1e-45}, {"temperature": 0}),
        ({"top_p": 1e-9}, {"temperature": 0}),
        ({"top_k": 10**12, "seed": 1}, {"seed": 1}),
        ({"seed": 2**70}, {"seed": 2**70}),
    ],
)
def test_extreme_sampling_settings(client, extreme, alike):
    first, second = (
        client.completions.create(model="any", prompt="Once", max_tokens=5, extra_body=fields)
        for fields in (extreme, alike)
    )
    assert first.choices == second.choices


def test_a_seed_gives_one_reply_among_other_traffic(client):
    def sample(seed):
        options = {"seed": seed, "max_tokens": 24, "top_p": 0.95, "frequency_penalty": 0.5}
        return client.completions.create(model="any", prompt="Once upon", **options).choices[0].text

    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(sample, [7, 1, 2, 7, 3, 4]))
    assert texts[0] == texts[3] == sample(7)
    assert len(set(texts)) == 5


def test_the_sdk_raises_when_a_deadline_cuts_a_stream(client):
    extra = {"timeout": 0.5, "ignore_eos": True}
    stream = client.chat.completions.create(model="any", messages=HI, stream=True, extra_body=extra)
    with pytest.raises(openai.APIError, match="not complete after"):
        list(stream)


async def test_of_200_clients_those_who_stay_get_their_whole_reply(real_server):
    """The others leave while waiting, in prefill or in decode, and share prefixes with them."""
    site, rng = Site(real_server.port), random.Random(0)
    stem = rng.choices(range(300, 3000), k=40)
    bodies = [
        {"prompt": stem[: 8 * n + 1], "max_tokens": 8, "seed": n, "ignore_eos": True}
        for n in range(5)
    ]
    alone = [(await site.ask("POST", "/v1/completions", body)).json for body in bodies]
    before = real_server.wait_until_idle()["requests"]

    async def stay(index):
        response = await site.ask("POST", "/v1/completions", bodies[index] | {"stream": True})
        text = "".join(event["choices"][0]["text"] for event in response.data[:-1])
        assert (text, response.data[-1]) == (alone[index]["choices"][0]["text"], "[DONE]")

    async def leave(index, how, seconds):
        prompt = bodies[index]["prompt"] + rng.choices(range(300, 3000), k=rng.choice([0, 200]))
        body = {"prompt": prompt, "max_tokens": 5000, "ignore_eos": True, "stream": True}
        async with site.connect(encode("POST", "/v1/completions", body)) as client:
            await client.head()
            await trio.sleep(seconds)
            await client.leave(how)

    async with trio.open_nursery() as nursery:
        for number in range(200):
            if number % 5 in (1, 3):
                how = rng.choice(["close", "reset", "half-close"])
                nursery.start_soon(leave, rng.randrange(5), how, rng.random() * 1.5)
            else:
                nursery.start_soon(stay, rng.randrange(5))
            await trio.sleep(0.01)
    after = real_server.wait_until_idle()["requests"]
    changes = {name: after[name] - before[name] for name in after if after[name] != before[name]}
    assert changes == {"completed": 120, "cancelled": 80}
