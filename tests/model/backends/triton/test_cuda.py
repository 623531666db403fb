"""What only a real device can show: its memory, and that it is idle when a step returns."""

import pytest
import torch

from tests.model.steps import greedy, loaded, random_tokens, span, step
from triolet._errors import StartupError
from triolet.model._backends.torch._device_memory import CONTEXT_BYTES
from triolet.model._backends.triton import _decoder

pytestmark = pytest.mark.gpu

BUDGET = CONTEXT_BYTES + (512 << 20)
BACKENDS = pytest.mark.parametrize("backend", ["triton", "torch"])


def test_triton_is_the_default(small_checkpoint):
    with loaded(small_checkpoint) as model:
        assert model.description.startswith("triton back end")


@BACKENDS
def test_the_pool_gets_the_rest_of_the_budget_and_closing_frees_it(small_checkpoint, backend):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with loaded(small_checkpoint, 1, backend=backend, gpu_memory_budget=BUDGET) as model:
        model.allocate(model.max_blocks)
        greedy(model, random_tokens(400), 3)
        assert 256 << 20 < torch.cuda.memory_reserved() - before <= 512 << 20
    assert torch.cuda.memory_reserved() - before < 128 << 20  # cuBLAS keeps its workspaces.
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(1)


@BACKENDS
def test_too_small_a_budget_is_refused(small_checkpoint, backend):
    compute = {"backend": backend, "gpu_memory_budget": 1 << 20}
    with (
        pytest.raises(StartupError, match="gpu-memory-budget"),
        loaded(small_checkpoint, **compute),
    ):
        pass


def test_running_out_of_memory_fails_one_step(small_checkpoint, monkeypatch):
    prompt = random_tokens(200)
    with loaded(small_checkpoint, backend="triton", gpu_memory_budget=BUDGET) as model:
        expected, before = greedy(model, prompt, 3), torch.cuda.memory_allocated()
        with monkeypatch.context() as patch:
            patch.setattr(_decoder, "activate", lambda x, *_: x.new_empty(BUDGET))
            with pytest.raises(torch.OutOfMemoryError):
                greedy(model, prompt, 1)
        assert torch.cuda.memory_allocated() <= before
        assert greedy(model, prompt, 3) == expected


@pytest.mark.parametrize("length", [1, 200])
def test_a_step_returns_only_once_the_device_is_idle(small_checkpoint, length):
    with loaded(small_checkpoint, backend="triton") as model:
        for has_left in 0, 1:
            batch = step(span(random_tokens(length), draws=0))
            batch.left[0] = has_left
            torch.cuda._sleep(200_000_000)  # Clock cycles.
            model.run(batch)
            assert torch.cuda.current_stream().query()
