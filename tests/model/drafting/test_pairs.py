"""Two real models together."""

import json
import logging
import math
import random
import re
import subprocess
import sys
from contextlib import contextmanager

import attrs
import pytest
import trio

import triolet
from tests import ROOT
from tests.checkpoints import REAL_MODEL, make_tiny_checkpoint
from tests.gguf_conversion import convert
from tests.gguf_files import write_gguf
from tests.model.images import REPLY_TOKENS, chat_with_images, with_media
from tests.model.steps import block_bytes, greedy, loaded, random_tokens, span, step, with_state
from tests.vision_checkpoints import save_vision_model
from triolet._protocol import DraftRequest, count_accepted
from triolet._units import MIB
from triolet.model._backends import _choice
from triolet.model._drafting import _policy
from triolet.model._drafting._model import DraftedModel, DraftLimits
from triolet.model._drafting._states import count_state_blocks

# With a head of its own, a random model doesn't just repeat itself.
WANDERING = {"tie_word_embeddings": False}
DRAFT_LENGTH = 4


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """As its own draft model it is in int8, and so is often right and now and then wrong."""
    return make_tiny_checkpoint(tmp_path_factory.mktemp("wandering"), **WANDERING)


@pytest.fixture(autouse=True)
def _drafts_that_do_not_depend_on_time(monkeypatch):
    monkeypatch.setattr(_policy, "MIN_TIMINGS", math.inf)
    monkeypatch.setattr(_policy, "TRIAL_LENGTH", DRAFT_LENGTH)


async def scored_reply(runtime, number):
    prompt = random.Random(number).choices(range(300, 3000), k=(1, 17, 40, 150)[number])
    sampling = {"seed": number, "temperature": number % 2 / 10, "presence_penalty": number / 9}
    reply = await runtime.generate(prompt, max_tokens=48, ignore_eos=True, logprobs=2, **sampling)
    return list(reply.logprobs)


async def test_replies_are_the_same_to_the_bit_alone_batched_and_cached(checkpoint):
    async with triolet.open_runtime(checkpoint, no_speculate=True) as runtime:
        expected = [await scored_reply(runtime, number) for number in range(4)]

    async def check(runtime, number):
        assert await scored_reply(runtime, number) == expected[number]

    async with triolet.open_runtime(checkpoint, draft_model=checkpoint) as runtime:
        async with trio.open_nursery() as nursery:
            for number in range(4):
                nursery.start_soon(check, runtime, number)
        for is_cached in True, False:
            for number in range(4):
                before = runtime.statistics().tokens
                await check(runtime, number)
                after = runtime.statistics().tokens
                assert after.accepted > before.accepted
                assert (after.cached > before.cached) == (is_cached and number > 0)
            runtime.clear_cache()
        assert after.accepted < after.drafted


async def test_a_draft_model_draws_as_the_request_does(checkpoint):
    """On the torch back end the two are equal, and so must agree however the draws are made."""
    settings = {"draft_model": checkpoint, "backend": "torch", "device": "cpu", "threads": 1}
    sampling = {"seed": 3, "temperature": 0.9, "top_k": 5, "frequency_penalty": 0.5}
    async with triolet.open_runtime(checkpoint, **settings) as runtime:
        await runtime.generate([[5, 6], [7] * 90], max_tokens=40, ignore_eos=True, **sampling)
        tokens = runtime.statistics().tokens
    assert tokens.accepted == tokens.drafted > 40


async def test_stored_blocks_are_shared_with_a_server_that_has_no_draft_model(checkpoint, tmp_path):
    prompt, replies = random_tokens(100), []
    for draft_model in None, checkpoint:
        settings = {"cache_dir": tmp_path, "cache_timeout": "never", "draft_model": draft_model}
        async with triolet.open_runtime(checkpoint, **settings) as runtime:
            replies.append(await runtime.generate(prompt, max_tokens=40, temperature=0))
            num_accepted = runtime.statistics().tokens.accepted
            await runtime.drain(60)
    assert [reply.usage.cached_tokens for reply in replies] == [0, 96]
    assert replies[0].token_ids == replies[1].token_ids
    assert num_accepted > 20  # So the draft model has read the part that came from the disk.


@pytest.mark.parametrize("sizes", [(49152, 49280), (49280, 49152)], ids=str)
async def test_vocabularies_may_differ_by_padding(sizes, tmp_path):
    model, draft_model = (make_tiny_checkpoint(tmp_path / str(n), vocab_size=n) for n in sizes)
    async with triolet.open_runtime(model, draft_model=draft_model) as runtime:
        await runtime.generate("Hi", max_tokens=9, seed=0, ignore_eos=True)
        assert runtime.statistics().tokens.drafted > 0


async def test_a_gguf_file_and_a_folder_draft_for_each_other(checkpoint, tmp_path):
    file = write_gguf(tmp_path / "model.gguf", *convert(checkpoint))
    for model, draft_model in (checkpoint, file), (file, checkpoint):
        async with triolet.open_runtime(model, draft_model=draft_model) as runtime:
            await runtime.generate("Hi", max_tokens=40, temperature=0, ignore_eos=True)
            assert runtime.statistics().tokens.accepted > 20


@contextmanager
def loaded_pair(checkpoint, backend):
    with (
        loaded(checkpoint, backend=backend, device="cpu") as served,
        loaded(checkpoint, backend=backend, device="cpu") as draft_model,
    ):
        limits = DraftLimits(max_context=99, vocab_size=49152)
        yield DraftedModel(served, draft_model, limits), served, draft_model


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_reply_that_leaves_stops_both_models_and_its_neighbour_goes_on(checkpoint, backend):
    prompts = [random_tokens(16, seed) for seed in range(2)]
    with loaded_pair(checkpoint, backend) as (pair, served, draft_model):
        expected = greedy(served, prompts[1], 2 + DRAFT_LENGTH)
        firsts = pair.run(step(span(prompts[0], blocks=10), span(prompts[1], blocks=20)))
        both = step(
            *(
                attrs.evolve(span([*prompt, *first.tokens], 16, at), drafting=DraftRequest(9, 1))
                for prompt, first, at in zip(prompts, firsts, (10, 20), strict=True)
            )
        )
        run, flags = draft_model.run, []

        def leave_and_run(own):
            both.left[0] = 1
            flags.append(own.left)
            return run(own)

        draft_model.run = leave_and_run
        _, result = pair.run(both)
        assert result.tokens == expected[1:]
        assert all(each is both.left for each in flags)  # So a flag is seen within a step too.
        for model in served, draft_model:
            assert set(block_bytes(model, 11)) == {0xFF}


async def refusal(model, **settings):
    with pytest.raises(triolet.StartupError) as caught:
        async with triolet.open_runtime(model, **settings):
            pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


async def test_another_vocabulary_is_refused(checkpoint, tmp_path):
    other = make_tiny_checkpoint(tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    cause = f"2 of 49,152 tokens differ, and token {ids['b']} is 'b' instead of 'a'"
    assert cause in await refusal(checkpoint, draft_model=other)

    smaller = make_tiny_checkpoint(tmp_path / "smaller", vocab_size=40000)
    assert "token 40000 is missing" in await refusal(checkpoint, draft_model=smaller)


async def test_an_error_says_that_it_is_about_the_draft_model(checkpoint, tmp_path):
    assert (await refusal(checkpoint, draft_model=tmp_path)).startswith("draft_model=")


async def test_a_gpu_is_refused(checkpoint, monkeypatch):
    monkeypatch.setattr(_choice, "_count_cuda_devices", lambda: 1)
    assert "only on the CPU" in await refusal(checkpoint, draft_model=checkpoint, dtype="float16")


async def test_the_draft_model_is_quantized_and_the_served_one_is_not(checkpoint, caplog):
    with caplog.at_level(logging.INFO, "triolet"):
        async with triolet.open_runtime(checkpoint, draft_model=checkpoint):
            pass
    served, draft_model = (line for line in caplog.messages if line.startswith("loaded"))
    assert "bfloat16" in served
    assert "int8" in draft_model


FILL_THE_POOL = """
import itertools, json, math, sys, trio
from pathlib import Path
from triolet._open import open_with_settings
from triolet._settings import RuntimeSettings
from triolet.model._drafting import _model, _policy

_policy.MIN_TIMINGS, _model.CATCH_UP_ROWS = math.inf, 512

async def main(model, draft_model, budget):
    settings = RuntimeSettings(draft_model=draft_model, memory_budget=budget, threads=1)
    async with open_with_settings(model, settings, owns_process=True) as runtime:
        for first in itertools.count():
            await runtime.generate(list(range(first, first + 509)), max_tokens=3, ignore_eos=True)
            peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
            if runtime.statistics().blocks.free < 32 or peak > settings.memory_budget:
                break
        print(json.dumps([peak, runtime.statistics().memory.cached_bytes]))

trio.run(main, *sys.argv[1:])
"""


def test_both_pools_fit_the_budget_when_they_are_full(tiny_checkpoint, tmp_path):
    """The draft model has nearly all the keys and values here, so that they can't go unnoticed."""
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    wide = make_tiny_checkpoint(tmp_path, num_hidden_layers=4, **sizes)
    command = [sys.executable, "-c", FILL_THE_POOL, tiny_checkpoint, wide, "700MiB"]
    peak, cached = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert cached > 100 * MIB
    assert cached < peak < 700 * MIB


async def test_a_budget_with_no_room_for_the_draft_model_is_refused(tiny_checkpoint):
    settings = {"draft_model": REAL_MODEL, "memory_budget": "1MiB"}
    needs = []
    for chosen in settings | {"draft_model": tiny_checkpoint}, settings:
        message = await refusal(tiny_checkpoint, **chosen)
        needs.append(int(re.findall(r"(\d+)MiB", message)[-1]))
    assert needs[1] - needs[0] > 80


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_5"])
def test_a_draft_model_that_sees_no_image_changes_no_reply(tmp_path, model_type):
    """It has the served model's weights, so the images are all that can make it guess wrong."""
    chat = chat_with_images(save_vision_model(model_type, tmp_path))
    prompt, num_right, num_drafted = chat.tokens[:-REPLY_TOKENS], 0, 0

    def next_step(model, tokens, start, drafting=None):
        plain = with_state(model, with_media(span(tokens, start, range(16)), chat))
        return model.run(step(own := attrs.evolve(plain, drafting=drafting)))[0], own

    with loaded(tmp_path, 64) as served:
        expected, start = list(prompt), 0
        for _ in range(40):
            result, _ = next_step(served, expected, start)
            expected, start = [*expected, *result.tokens], len(expected)
        with loaded(tmp_path, 64 + count_state_blocks(served)) as draft_model:
            pair = DraftedModel(served, draft_model, DraftLimits(max_context=512, vocab_size=320))
            tokens = [*prompt, *next_step(pair, prompt, 0)[0].tokens]
            while len(tokens) < len(expected):
                result, own = next_step(pair, tokens, len(tokens) - 1, DraftRequest(3, 1.0))
                accepted = count_accepted(own, result)
                tokens += result.tokens[: accepted + 1]
                num_right, num_drafted = num_right + accepted, num_drafted + len(result.draft)
    assert tokens[: len(expected)] == expected
    assert 0 < num_right < num_drafted
