"""What is done about a GPU that is old or broken, with stand-ins for PyTorch's account of it."""

import pytest
import torch

from tests.model.steps import loaded, span, step
from triolet._protocol import BrokenModelError
from triolet.model._backends import _choice
from triolet.model._load import Compute


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_a_device_with_no_bfloat16_gets_float16(monkeypatch, backend, capability, dtype):
    monkeypatch.setattr(_choice, "_count_cuda_devices", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", {"cuda:1": capability}.get)
    assert _choice.choose(Compute(backend=backend, device="cuda:1")).dtype == dtype
    assert (
        _choice.choose(Compute(backend=backend, device="cuda:1", dtype="float32")).dtype
        == "float32"
    )


@pytest.mark.parametrize(
    ("num_errors", "raised", "message"),
    [
        (0, RuntimeError, "the step failed"),
        (1, RuntimeError, "the step failed"),
        (99, BrokenModelError, r"cuda:0 refuses all work \(CUDA error: an illegal address\)$"),
    ],
)
def test_only_an_error_that_stays_breaks_the_model(
    odd_checkpoint, monkeypatch, num_errors, raised, message
):
    errors = [RuntimeError("CUDA error: an illegal address\nSome advice.")] * num_errors

    def synchronize(device):
        if errors:
            raise errors.pop()

    def fail(step):
        raise RuntimeError("the step failed")

    with loaded(odd_checkpoint, backend="torch", device="cpu") as model:
        monkeypatch.setattr(model._backend, "device", torch.device("cuda:0"))
        monkeypatch.setattr(model._backend, "forward", fail)
        monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
        with pytest.raises(raised, match=message):
            model.run(step(span([1])))
