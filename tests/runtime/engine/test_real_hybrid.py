"""A small random Qwen3.5 under the whole runtime. On `cpu`, nothing may change a bit of a reply."""

import math
import random
from array import array
from functools import partial

import attrs
import pytest
import trio

import triolet
from tests.checkpoints import make_tiny_checkpoint
from tests.families import save_family
from triolet._cli._bench._workloads import WORDS
from triolet.model._drafting import _policy
from triolet.model._load import LoadedModel
from triolet.runtime._budget import _division
from triolet.runtime._engine._lookup import PromptLookup

COUNT = 130  # Tokens of each reply.
SYSTEM = random.Random(9).choices(range(300, 3000), k=100)
END_OF_TURN = 2
PROMPTS = [
    [7],
    [5, 6, 7, 8] * 9,
    *([*SYSTEM, END_OF_TURN, *random.Random(n).choices(range(300, 3000), k=n)] for n in (11, 60)),
]

# As in Qwen3.5's own, a new reply opens with a thought, and an earlier one is written without.
TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>

</think>

{% endif %}"""

open_runtime = partial(triolet.open_runtime, threads=1)  # More only slow so small a model.


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_family("qwen3.5", folder, vocab_size=49152, max_position_embeddings=2048)
    return folder


async def scored_reply(runtime, number, **options):
    """The second reply has few tokens to choose from, so that lookups find drafts in it."""
    bias = dict.fromkeys([5, 6], 50) if number == 1 else {}
    sampling = {"seed": number, "temperature": number % 2 / 2, "logit_bias": bias}
    reply = await runtime.generate(
        PROMPTS[number], max_tokens=COUNT, ignore_eos=True, logprobs=2, **sampling, **options
    )
    return list(reply.logprobs)


@pytest.fixture(scope="module")
def alone(hybrid):
    """Each reply with no neighbour, no draft and nothing cached."""

    async def generate():
        async with open_runtime(hybrid, no_speculate=True, cache_size=0) as runtime:
            return [await scored_reply(runtime, number) for number in range(len(PROMPTS))]

    return trio.run(generate)


async def check_together(runtime, expected):
    async def check(number):
        assert await scored_reply(runtime, number) == expected[number]

    async with trio.open_nursery() as nursery:
        for number in range(len(expected)):
            nursery.start_soon(check, number)
    return runtime.statistics().tokens


async def test_replies_are_the_same_batched_drafted_and_from_snapshots(hybrid, alone):
    async with open_runtime(hybrid) as runtime:
        first = await check_together(runtime, alone)
        second = await check_together(runtime, alone)
        assert await scored_reply(runtime, 2, prompt_logprobs=True) == alone[2]
    assert first.cached == 96
    assert second.cached - first.cached == 32 + 96 + 160
    assert 0 < second.accepted < second.drafted


async def test_replies_are_the_same_when_preempted(hybrid, alone, monkeypatch):
    """The pool has room for the first two prompts and three states, but not for both replies."""
    divide, run, starts = _division.divide, LoadedModel.run, []

    def divide_tightly(*args, **sizes):
        parts = divide(*args, **sizes)
        return attrs.evolve(parts, num_blocks=3 * parts.blocks_per_state + 4)

    def note_starts(model, step):
        starts.extend((span.start, len(span.tokens), span.num_prompt_tokens) for span in step.spans)
        return run(model, step)

    monkeypatch.setattr(_division, "divide", divide_tightly)
    monkeypatch.setattr(LoadedModel, "run", note_starts)
    async with open_runtime(hybrid, no_speculate=True) as runtime:
        await check_together(runtime, alone[:2])
        assert any(start + 1 < end > num_prompt_tokens for start, end, num_prompt_tokens in starts)
        await check_together(runtime, alone)


async def test_replies_are_the_same_from_a_tier(hybrid, alone, tmp_path):
    for num_cached in 96, 32 + 96 + 160:
        async with open_runtime(hybrid, cache_dir=tmp_path, cache_timeout=60) as runtime:
            assert (await check_together(runtime, alone)).cached == num_cached
            await runtime.drain(60)


@pytest.mark.parametrize("kinds", ["hybrid hybrid", "hybrid dense", "dense hybrid"])
async def test_replies_are_the_same_with_a_draft_model(hybrid, tmp_path, monkeypatch, kinds):
    monkeypatch.setattr(_policy, "MIN_TIMINGS", math.inf)  # So that drafts don't depend on time.
    models = {"hybrid": hybrid, "dense": make_tiny_checkpoint(tmp_path)}
    served, draft_model = map(models.get, kinds.split())
    open_served = partial(open_runtime, served, quantize="int8")  # As a draft model always is.
    async with open_served(no_speculate=True) as runtime:
        expected = [await scored_reply(runtime, number) for number in range(len(PROMPTS))]
    async with open_served(draft_model=draft_model) as runtime:
        with monkeypatch.context() as patch:  # So that all drafts are the draft model's.
            patch.setattr(PromptLookup, "propose", lambda *args, **kwargs: array("i"))
            assert await scored_reply(runtime, 2) == expected[2]
        tokens = runtime.statistics().tokens
        await check_together(runtime, expected)
    assert tokens.drafted > COUNT // 4
    if served == draft_model:  # Then it is never wrong, unless its states are.
        assert tokens.accepted == tokens.drafted


async def test_chats_compute_at_most_32_tokens_again(hybrid):
    def say(role, length):
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=length))}

    async def count_cached(messages):
        return (await runtime.generate(messages, max_tokens=40)).usage.cached_tokens

    rng = random.Random(0)
    system, question = say("system", 1000), say("user", 70)
    async with open_runtime(hybrid, chat_template=TEMPLATE) as runtime:
        await count_cached([system, question])
        tokens = await runtime.tokenize([system, question])
        assert await count_cached([system, say("user", 70)]) >= tokens.index(END_OF_TURN) + 1 - 32
        edited = [system, question, say("assistant", 40), say("user", 9)]
        pairs = zip(tokens, await runtime.tokenize(edited), strict=False)
        num_before = next(at for at, (old, new) in enumerate(pairs) if old != new)
        assert await count_cached(edited) >= num_before - 32 > 1040
