"""The triton back end as users meet it: chosen, tried at start-up, and serving."""

import gc
import importlib.util
import weakref

import pytest
import torch
import trio

import triolet
from tests.model.backends.triton.models import DEVICE, SMALL_MIXTURE, save_checkpoint
from tests.model.steps import greedy, loaded, random_tokens
from triolet.model._backends import _choice
from triolet.model._backends.triton import _backend, _decoder, _device, _provider, _sampler, _trial

pytestmark = pytest.mark.triton


def test_replies_match_the_torch_back_end_and_survive_a_failed_step(small_checkpoint, monkeypatch):
    prompt = random_tokens(18)
    requests = [
        (prompt, {"temperature": 0, "logprobs": 2}),
        (prompt[:3], {"seed": 1, "top_p": 0.8, "repetition_penalty": 1.5}),
        (prompt[:1], {"temperature": 0, "regex": "[a-f]{9}"}),
    ]

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    async def replies(backend):
        found = {}

        async def ask(number, prompt, options):
            reply = await runtime.generate(prompt, max_tokens=3, ignore_eos=True, **options)
            found[number] = reply.token_ids

        settings = {"backend": backend, "device": DEVICE, "dtype": "float32", "threads": 1}
        settings["gpu_memory_budget"] = "1.5GiB"
        async with triolet.open_runtime(small_checkpoint, **settings) as runtime:
            if backend == "triton":
                with monkeypatch.context() as patch:
                    patch.setattr(_backend, "make_batch", run_out_of_memory)
                    with pytest.raises(triolet.GenerationError, match="out of memory"):
                        await runtime.generate(prompt)
            async with trio.open_nursery() as nursery:
                for number, request in enumerate(requests):
                    nursery.start_soon(ask, number, *request)
            await ask("cached", *requests[0])
            statistics = runtime.statistics()
            assert (statistics.blocks.leased, statistics.tokens.cached) == (0, 16)
        return found

    assert trio.run(replies, "triton") == trio.run(replies, "torch")


def test_blocks_come_back_from_the_disk_tier(small_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(_trial, "_trial_steps", lambda *_: ())  # They are slow when interpreted.
    settings = {"backend": "triton", "dtype": "float32", "gpu_memory_budget": "1.5GiB"}
    settings |= {"cache_dir": tmp_path, "cache_timeout": 60, "threads": 1}

    async def ask():
        async with triolet.open_runtime(small_checkpoint, **settings) as runtime:
            reply = await runtime.generate(random_tokens(17), max_tokens=2, temperature=0)
            return reply.token_ids, runtime.statistics().tokens.cached

    tokens, num_cached = trio.run(ask)
    assert num_cached == 0
    assert trio.run(ask) == (tokens, 16)


def spoil_attention(patch):
    patch.setattr(_decoder, "attend", lambda attention, batch, queries, *_: queries.flatten(1))


def spoil_graphs(patch):
    patch.setattr(_device.Graphs, "replay", lambda self, key: None)


def spoil_sampler(patch):
    patch.setattr(_sampler, "_edits", lambda *_: [])


def spoil_compiler(patch):
    def fail(*_):
        raise RuntimeError("Failed to find\nC compiler")

    patch.setattr(_decoder, "add_and_norm", fail)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (spoil_attention, "logits of a prefill"),
        (spoil_graphs, "logits of a graph"),
        (spoil_sampler, "its sampler drew"),
        (spoil_compiler, "Failed to find C compiler"),
    ],
)
def test_the_default_warns_and_falls_back(small_checkpoint, monkeypatch, caplog, spoil, cause):
    allocate, pools = _backend.TritonBackend.allocate, []

    def allocate_and_watch(self, num_blocks):
        pools.append(weakref.ref((pool := allocate(self, num_blocks)).blocks))
        return pool

    monkeypatch.setattr(_provider.TritonProvider, "suits", lambda *_: True)
    monkeypatch.setattr(_backend.TritonBackend, "allocate", allocate_and_watch)
    spoil(monkeypatch)
    gc.disable()
    try:
        with loaded(small_checkpoint, 4, threads=1) as model:
            assert not any(pool() is not None for pool in pools)
            assert model.description.startswith("torch back end")
            assert len(greedy(model, [1, 2, 3], 2)) == 2
    finally:
        gc.enable()
    assert cause in caplog.text
    assert "serving with the slower torch back end" in caplog.text


@pytest.fixture(scope="module")
def mixture_checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("mixture"), "qwen3.5-moe", **SMALL_MIXTURE)


def test_a_hybrid_with_experts_is_tried_and_then_serves_from_a_snapshot(mixture_checkpoint):
    async def replies(backend):
        settings = {"backend": backend, "device": DEVICE, "dtype": "float32", "threads": 1}
        settings["gpu_memory_budget"] = "1.5GiB"
        async with triolet.open_runtime(mixture_checkpoint, **settings) as runtime:
            options = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}
            found = [await runtime.generate(random_tokens(33), **options) for _ in range(2)]
            return [reply.token_ids for reply in found], runtime.statistics().tokens.cached

    tokens, num_cached = trio.run(replies, "triton")
    assert (tokens, num_cached) == trio.run(replies, "torch")
    assert num_cached == 32


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "cause"),
    [
        (_decoder.Decoder, "settle", lambda *_: None, "logits of a step after a draft"),
        (_decoder, "combine", lambda *arguments: arguments[-2], "logits of a prefill"),
    ],
    ids=["drafts are not settled", "only the shared expert counts"],
)
def test_the_trial_covers_states_and_experts(
    mixture_checkpoint, monkeypatch, owner, name, stand_in, cause
):
    monkeypatch.setattr(owner, name, stand_in)
    assert_refused(cause, mixture_checkpoint, backend="triton", dtype="float32", threads=1)


def assert_refused(cause, checkpoint, **compute):
    with pytest.raises(triolet.StartupError, match=cause) as error, loaded(checkpoint, **compute):
        pass
    assert "\n" not in str(error.value)


def test_asking_for_what_cannot_work_is_a_one_line_error(small_checkpoint, monkeypatch):
    spoil_compiler(monkeypatch)
    assert_refused("C compiler.*use --backend torch", small_checkpoint, backend="triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert_refused("needs a CUDA device", small_checkpoint, backend="triton", device="cpu")
    monkeypatch.setattr(_choice, "_count_cuda_devices", lambda: 1)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert_refused("Triton is not installed", small_checkpoint, device="cuda")
