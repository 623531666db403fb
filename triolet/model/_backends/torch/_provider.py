"""Says what the torch back end supports and needs. Only a GPU makes it import PyTorch."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from triolet._units import MIB
from triolet.model._backends._backend import Backend, warmed
from triolet.model._backends._provider import Compute
from triolet.model._backends._widening import report_widening
from triolet.model._backends.torch._sizes import temporary_bytes
from triolet.model._sources._checkpoint import Checkpoint

if TYPE_CHECKING:
    from triolet.model._backends.torch._backend import TorchBackend

VALUE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_IMPORT_BYTES = 260 * MIB
CUDA_BYTES = 1536 * MIB  # CUDA's libraries and context take this much of the host's memory.
_WARM_UP_BYTES = 160 * MIB


class TorchProvider:
    """The torch back end computes in any floating-point type, on the CPU or with CUDA."""

    name = "torch"
    revision = 1
    uses_cuda = True
    quantizations = frozenset[str]()

    def suits(self, device: str, dtype: str) -> bool:
        return True

    def check(self, asked: Compute, device: str) -> None:
        """There is no device or type that it refuses."""

    def default_dtype(self, device: str) -> str:
        if device == "cpu":
            return "float32"  # On most CPUs, PyTorch is slow in anything else.
        import torch

        # Devices before Ampere have no bfloat16. PyTorch emulates it slowly, and Triton refuses.
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"

    def estimate_bytes(self, checkpoint: Checkpoint, compute: Compute) -> int:
        model = checkpoint.architecture
        library = 0 if "torch" in sys.modules else _IMPORT_BYTES
        if compute.device != "cpu":
            return library + CUDA_BYTES
        values = sum(math.prod(shape) for it in model.weights for _, shape in it.tensor_shapes())
        return (
            library + _WARM_UP_BYTES + temporary_bytes(model) + values * VALUE_BYTES[compute.dtype]
        )

    def open(
        self,
        checkpoint: Checkpoint,
        compute: Compute,
        check_cancelled: Callable[[], None],
        *,
        may_fall_back: bool,
    ) -> Backend[Any]:
        return open_torch(checkpoint, compute, check_cancelled)

    def describe_machine(self, device: str) -> list[str]:
        import torch

        if device == "cpu":
            return [torch.backends.cpu.get_cpu_capability()]
        return [torch.cuda.get_device_name(device)]


def open_torch(
    checkpoint: Checkpoint, compute: Compute, check_cancelled: Callable[[], None]
) -> TorchBackend:
    """Load and warm the torch back end, whose weights the triton back end computes with too."""
    from triolet.model._backends.torch._backend import TorchBackend

    report_widening(checkpoint, compute.dtype)
    return warmed(TorchBackend(checkpoint, compute, check_cancelled), check_cancelled)
