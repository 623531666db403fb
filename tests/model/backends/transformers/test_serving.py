"""The fall-back through the real runtime."""

import gc
import itertools
import math
import shutil

import psutil
import pytest
import transformers
import trio

import triolet
from tests.checkpoints import GPT2, make_tiny_checkpoint
from tests.model.backends.transformers.parts import save
from triolet._units import MIB
from triolet.model._drafting import _policy
from triolet.model._load import Compute, load_model
from triolet.model._sources._checkpoint import open_checkpoint

# In float32 a family runs on the torch back end, which has no kernels to compile.
ON_ONE_CORE = {"device": "cpu", "dtype": "float32", "threads": 1}
STORY = (
    "The lighthouse stood at the end of the island, and its keeper had not seen a ship for days."
)
PROMPT = list(range(300, 340))


async def greedy_tokens(runtime, prompt, count=8):
    options = {"temperature": 0, "ignore_eos": True}
    reply = await runtime.generate(prompt, max_tokens=count, **options)
    return reply.token_ids


async def test_gpt2_gives_the_librarys_replies_batched_and_cached(caplog):
    folder = open_checkpoint(GPT2).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [STORY, "Once upon a time", f"{STORY} One morning"]
    replies = {}

    async def ask(prompt):
        replies[prompt] = (await runtime.generate(prompt, max_tokens=8, temperature=0)).text

    async with triolet.open_runtime(GPT2, **ON_ONE_CORE) as runtime:
        async with trio.open_nursery() as nursery:
            for prompt in prompts[:2]:
                nursery.start_soon(ask, prompt)
        await ask(prompts[2])
        assert runtime.statistics().tokens.cached == 16
        async with runtime.stream(STORY, max_tokens=500) as stream:
            await anext(aiter(stream))
        assert runtime.statistics().blocks.leased == 0
    assert "'gpt2' runs on the model code of transformers, which is the slower path" in caplog.text

    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt")
        tokens = reference.generate(**ids, do_sample=False, max_new_tokens=8)[0, -8:]
        assert replies[prompt] == tokenizer.decode(tokens)


async def test_stored_blocks_are_found_again_but_not_by_another_back_end(tmp_path):
    folder, replies, cached = make_tiny_checkpoint(tmp_path / "model"), [], []
    for backend in "transformers", "torch", "transformers":
        settings = {"backend": backend, "cache_dir": tmp_path / "blocks", **ON_ONE_CORE}
        async with triolet.open_runtime(folder, **settings) as runtime:
            replies.append(await greedy_tokens(runtime, PROMPT))
            cached.append(runtime.statistics().tokens.cached)
    assert cached == [0, 0, 32]
    assert replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize("pair", ["twins", "a family drafts", "a family is served"])
async def test_a_draft_model_changes_no_reply(pair, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(_policy, "MIN_TIMINGS", math.inf)  # So that drafts don't depend on time.
    save(tmp_path, "olmo", vocab_size=49152)
    for file in tiny_checkpoint.glob("token*.json"):
        shutil.copy(file, tmp_path)
    served = tiny_checkpoint if pair == "a family is served" else tmp_path
    draft = tiny_checkpoint if pair == "a family drafts" else tmp_path
    async with triolet.open_runtime(served, no_speculate=True, **ON_ONE_CORE) as runtime:
        expected = await greedy_tokens(runtime, PROMPT, 16)
    async with triolet.open_runtime(served, draft_model=draft, **ON_ONE_CORE) as runtime:
        assert await greedy_tokens(runtime, PROMPT, 16) == expected
        counts = runtime.statistics().tokens
    assert counts.drafted > 0
    assert pair != "twins" or counts.accepted == counts.drafted


@pytest.mark.parametrize("num_checks", [120, 190], ids=["in the weights", "in the survey"])
def test_a_cancelled_load_gives_its_memory_back_at_once(num_checks):
    checkpoint, checks = open_checkpoint(GPT2), itertools.count()

    def check_cancelled():
        if next(checks) >= num_checks:
            raise InterruptedError

    gc.collect()
    before = psutil.Process().memory_info().rss
    gc.disable()
    try:
        with pytest.raises(InterruptedError) as still_held:
            load_model(checkpoint, Compute(**ON_ONE_CORE), check_cancelled)
        assert psutil.Process().memory_info().rss < before + 100 * MIB  # Its weights take 475.
    finally:
        gc.enable()
    assert still_held.traceback
