"""The division of device memory, with a stand-in for PyTorch's account of it."""

from types import SimpleNamespace

import pytest
import torch

from tests.model.backends.triton.models import open_pair
from triolet._errors import StartupError
from triolet._units import MIB
from triolet.model._backends.torch._device_memory import DeviceBudget
from triolet.model._backends.triton import _backend, _trial


@pytest.fixture
def gpu(monkeypatch):
    """It has 8,000 MiB, of which the embedding program's tensors take 1,000."""
    gpu = SimpleNamespace(reserved=1000, fraction=1.0)
    for name, function in {
        "memory_reserved": lambda _: gpu.reserved * MIB,
        "mem_get_info": lambda _: ((8000 - gpu.reserved) * MIB, 8000 * MIB),
        "get_per_process_memory_fraction": lambda _: gpu.fraction,
        "set_per_process_memory_fraction": lambda fraction, _: setattr(gpu, "fraction", fraction),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return gpu


@pytest.mark.parametrize(
    ("mebibytes", "fraction", "num_blocks"),
    [(None, 1, 4500 - 196), (4024, 0.5, 1000 - 196), (99_000, 1, 5000 - 512 - 196)],
)
def test_the_pool_gets_what_is_left(gpu, mebibytes, fraction, num_blocks):
    budget = DeviceBudget(torch.device("cuda:0"), mebibytes and mebibytes * MIB)
    gpu.reserved += 2000
    assert (gpu.fraction, budget.count_blocks(MIB, 100 * MIB)) == (fraction, num_blocks)
    budget.close()
    assert gpu.fraction == 1


def test_a_budget_with_no_room_for_a_pool_says_what_is_missing(gpu):
    with pytest.raises(StartupError, match=r"112 MiB short.*--gpu-memory-budget"):
        DeviceBudget(torch.device("cuda:0"), 1124 * MIB).count_blocks(MIB, 100 * MIB)


@pytest.mark.triton
def test_the_real_pool_gets_the_room_of_the_trial_and_its_states(hybrid_checkpoint, monkeypatch):
    """The largest step is run first, here one of two tokens, and writes a state too."""
    sizes = _backend.StepSizes(step_tokens=2, graphs=(1,), programs=1)
    monkeypatch.setattr(_backend, "INTERPRETED", sizes)
    monkeypatch.setattr(_backend, "ON_GPU", sizes)
    with open_pair(hybrid_checkpoint, num_blocks=16, num_states=3) as pair:
        room = 100 * len(pair.nan) + pair.backend.sampler.transient_bytes
        budget = SimpleNamespace(
            used_bytes=0, count_blocks=lambda size, spare: (room - spare) // size
        )
        with monkeypatch.context() as patch:
            patch.setattr(pair.reference, "budget", budget)
            assert _trial._count_blocks(pair.backend, pair.reference) == 100 + 16 + 3 * 4
        written = [pair.block(number) != pair.nan for number in range(6)]
        assert written == [True] * 5 + [False]  # One block of keys and values, and one state.
