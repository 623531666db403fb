"""Chooses a back end, loads a checkpoint into it, and presents the two as a `Model`."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import math
import os
import re
import sys
import traceback
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet._protocol import BLOCK_TOKENS, Sampling, Span, SpanResult, Step
from triolet._system._cgroups import usable_cores
from triolet.model._backends._backend import MAX_STEP_DRAWS, MAX_STEP_TOKENS, Backend, Pool, Sampler
from triolet.model._sampling._host import HostSampler
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._spec._architecture import Architecture

if TYPE_CHECKING:
    from triolet.model._backends._torch import TorchBackend

logger = logging.getLogger("triolet")

Logits = TypeVar("Logits")

_VALUE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_MIB = 1 << 20
_NUMBA_BYTES = 64 * _MIB  # To load compiled kernels, beyond importing it.
_COMPILER_BYTES = 128 * _MIB
_TRITON_BYTES = 768 * _MIB  # Its compiler, and what a step may take.


@attrs.frozen(kw_only=True)
class Compute:
    """How to compute, as the user asked for it."""

    device: str = "auto"
    dtype: str = "auto"
    threads: int | None = None
    backend: str = "auto"
    quantize: str | None = None
    gpu_memory_budget: int | None = None


class LoadedModel:
    """A warm model. It can run steps once `allocate` has given it a pool."""

    compute: Compute  # What it turned out to be, with no "auto". Set by `load_model`.

    def __init__(
        self,
        architecture: Architecture,
        backend: Backend[Logits],
        sampler: Sampler[Logits],
        max_step_tokens: int = MAX_STEP_TOKENS,
        max_step_draws: int = MAX_STEP_DRAWS,
    ) -> None:
        self._backend, self._sampler = backend, sampler
        self.max_step_tokens, self.max_step_draws = max_step_tokens, max_step_draws
        self._pool: Pool | None = None
        self.num_blocks = 0
        self.block_bytes = backend.block_bytes
        self.weight_bytes = backend.weight_bytes
        self.transient_bytes = backend.transient_bytes + sampler.transient_bytes
        self.max_blocks = backend.max_blocks
        self.pool_on_host = self.max_blocks is None
        self.description = backend.description
        self.attention_break_even = architecture.attention_break_even

    def allocate(self, num_blocks: int) -> None:
        self._pool = self._backend.allocate(num_blocks)
        self.num_blocks = num_blocks

    def run(self, step: Step) -> Sequence[SpanResult]:
        return self._sampler.draw(step, self._backend.forward(step))

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Run a step, but return the logits of its draws: ``[draws, vocabulary]``."""
        return self._sampler.read(self._backend.forward(step))

    def trim(self, blocks: Sequence[int]) -> None:
        assert self._pool is not None
        self._pool.trim(blocks)

    def read_block(self, block: int, into: memoryview) -> None:
        assert self._pool is not None
        self._pool.read_block(block, into)

    def write_block(self, block: int, data: memoryview) -> None:
        assert self._pool is not None
        self._pool.write_block(block, data)

    def close(self) -> None:
        """End the back end's threads, and free the weights and the pool."""
        self._pool = None
        self._backend.close()


def estimate_bytes(checkpoint: Checkpoint, compute: Compute) -> int:
    """How far `load_model` will raise the process's resident memory, at its peak."""
    compute, model = _settle(compute), checkpoint.architecture
    if compute.backend == "cpu":
        from triolet.model._backends.cpu._backend import measure

        threads = compute.threads or usable_cores()
        size, is_compiled = measure(model, bool(compute.quantize), threads)
        size += 5 * MAX_STEP_DRAWS * model.vocab_size  # Scores are made from a copy of the logits.
        return size + _NUMBA_BYTES + (0 if is_compiled else _COMPILER_BYTES)
    library = 0 if "torch" in sys.modules else 260 * _MIB
    library += _TRITON_BYTES if compute.backend == "triton" else 0
    if compute.device != "cpu":
        return library + 1536 * _MIB  # CUDA's libraries and context.
    values = sum(math.prod(shape) for _, shape in model.tensor_shapes())
    logits = 4 * MAX_STEP_DRAWS * model.vocab_size
    return library + 160 * _MIB + values * _VALUE_BYTES[compute.dtype] + logits


def load_model(
    checkpoint: Checkpoint, compute: Compute, check_cancelled: Callable[[], None]
) -> LoadedModel:
    """Load and warm a model. *check_cancelled* is called often, and may raise to stop that.

    Raises:
        StartupError: If the settings don't go together, or don't suit this machine.
    """
    is_default, compute = compute.backend == "auto", _settle(compute)
    sampler = HostSampler(checkpoint.architecture.vocab_size)
    with contextlib.ExitStack() as on_failure:
        # An exception's frames would keep the weights for as long as anyone keeps the exception.
        on_failure.push(lambda _, __, frames: traceback.clear_frames(frames))
        backend = _open_backend(checkpoint, compute, check_cancelled)
        on_failure.callback(backend.close)
        check_cancelled()
        _warm_up(backend, sampler)
        model = None
        if compute.backend == "triton":
            model = _try_triton(cast("TorchBackend", backend), sampler, check_cancelled, is_default)
            compute = compute if model else attrs.evolve(compute, backend="torch")
        model = model or LoadedModel(checkpoint.architecture, backend, sampler)
        on_failure.pop_all()
    model.compute = compute
    return model


def _warm_up(backend: Backend[Logits], sampler: Sampler[Logits]) -> None:
    backend.allocate(1)
    span = Span(array("i", [0] * BLOCK_TOKENS), 0, array("i", [0]), 1, 1, Sampling())
    step = Step((span,), bytearray(1))
    [result] = sampler.draw(step, backend.forward(step))
    if result.error:
        raise StartupError(
            "the model computes NaN; download it again, or try --dtype bfloat16 or float32"
        )


def _open_backend(
    checkpoint: Checkpoint, compute: Compute, check_cancelled: Callable[[], None]
) -> Backend[NDArray[np.float32]]:
    threads = compute.threads or usable_cores()
    if compute.backend == "cpu":
        from triolet.model._backends.cpu._backend import CpuBackend

        return CpuBackend(checkpoint, bool(compute.quantize), threads, check_cancelled)
    from triolet.model._backends._torch import TorchBackend

    return TorchBackend(
        checkpoint,
        compute.device,
        compute.dtype,
        threads,
        compute.gpu_memory_budget,
        check_cancelled,
    )


def _try_triton(
    reference: TorchBackend,
    sampler: HostSampler,
    check_cancelled: Callable[[], None],
    is_default: bool,
) -> LoadedModel | None:
    """Put the triton back end over the reference's weights, if it works on this machine."""
    try:
        from triolet.model._backends.triton._trial import open_triton

        backend = open_triton(reference, sampler, check_cancelled)
    except Exception as error:
        check_cancelled()
        logger.debug("the trial of the triton back end failed", exc_info=True)
        cause = " ".join(str(error).split())[-400:] or type(error).__name__  # On one line.
    else:
        limits = backend.max_step_tokens, backend.max_step_draws
        return LoadedModel(reference.architecture, backend, backend.sampler, *limits)
    failure = f"the triton back end does not work here ({cause})"
    if not is_default:
        raise StartupError(f"{failure}; use --backend torch")
    try:
        _warm_up(reference, sampler)
    except RuntimeError:  # After some errors, CUDA refuses all work from the process.
        raise StartupError(f"{failure}; use --backend torch") from None
    logger.warning("%s; serving with the slower torch back end", failure)
    return None


def _settle(compute: Compute) -> Compute:
    """Check the settings, and replace each "auto" by a choice."""
    device, dtype, backend = compute.device, compute.dtype, compute.backend
    for flag, value, choices in (
        ("backend", backend, ("auto", "torch", "cpu", "triton")),
        ("dtype", dtype, ("auto", *_VALUE_BYTES)),
        ("quantize", compute.quantize or "int8", ("int8",)),
    ):
        if value not in choices:
            raise StartupError(f"--{flag} can't be {value!r}; choose from {', '.join(choices)}")
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise StartupError(f"--device can't be {device!r}; choose from auto, cpu, cuda, cuda:N")
    if compute.threads is not None and not 1 <= compute.threads <= 1024:
        raise StartupError(f"--threads can't be {compute.threads}; choose from 1 to 1024")

    if device == "auto":
        device = "cuda" if backend != "cpu" and not compute.quantize and _has_cuda() else "cpu"
    elif device != "cpu" and not _has_cuda():
        raise StartupError(
            "there is no CUDA device that PyTorch can use; check the driver and that PyTorch was "
            "built for CUDA, or use --device cpu"
        )
    suits_cpu_backend = device == "cpu" and dtype in ("auto", "bfloat16")
    if backend == "auto":
        backend = "cpu" if suits_cpu_backend else "torch" if device == "cpu" else "triton"
    if backend == "triton":
        _check_triton(device, is_asked_for=(compute.backend, compute.device) != ("auto", "auto"))
    if backend == "cpu" and not suits_cpu_backend:
        raise StartupError(
            "the cpu back end computes in bfloat16 on the CPU; leave out --device and --dtype, "
            "or use --backend torch"
        )
    if compute.quantize and backend != "cpu":
        raise StartupError(
            "--quantize needs the cpu back end; leave out --backend, --device and --dtype"
        )
    if dtype == "auto":  # On most CPUs, PyTorch is slow in anything but float32.
        dtype = "float32" if backend != "cpu" and device == "cpu" else "bfloat16"
    return attrs.evolve(compute, device=device, dtype=dtype, backend=backend)


def _check_triton(device: str, *, is_asked_for: bool) -> None:
    if is_asked_for and importlib.util.find_spec("triton") is None:
        raise StartupError("Triton is not installed; pip install triton, or use --backend torch")
    if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError(
            "the triton back end needs a CUDA device that PyTorch can use; leave out --backend"
        )


def _has_cuda() -> bool:
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):  # The second is WSL's.
        return False  # Without importing PyTorch, which takes seconds and hundreds of megabytes.
    import torch

    return torch.cuda.is_available()
