"""Chooses a back end, a device and a type, by what each back end says that it supports."""

from __future__ import annotations

import os
from collections.abc import Mapping

import attrs

from triolet._errors import StartupError
from triolet.model._backends._provider import Compute, Provider
from triolet.model._backends.cpu._provider import CpuProvider
from triolet.model._backends.torch._provider import TorchProvider
from triolet.model._backends.transformers._provider import TransformersProvider
from triolet.model._backends.triton._provider import TritonProvider

PROVIDERS: Mapping[str, Provider] = {
    each.name: each
    for each in (TritonProvider(), CpuProvider(), TorchProvider(), TransformersProvider())
}
"""Every back end by its name. ``--backend auto`` takes the first that suits."""


def choose(asked: Compute, *, has_family: bool = True) -> Compute:
    """Replace each "auto" by a choice. Only one back end runs a model that has no family.

    Raises:
        StartupError: If the settings don't go together, or don't suit this machine.
    """
    backend = asked.backend if has_family else TransformersProvider.name
    candidates = [each for each in PROVIDERS.values() if backend in ("auto", each.name)]
    device = asked.device
    if device == "auto":
        may_use_cuda = any(each.uses_cuda and _can_quantize(each, asked) for each in candidates)
        device = "cuda" if may_use_cuda and _count_cuda_devices() else "cpu"
    elif device != "cpu" and int(device.partition(":")[2] or 0) >= _count_cuda_devices():
        raise StartupError(
            f"there is no CUDA device that PyTorch can use as {device}; check the driver and that "
            "PyTorch was built for CUDA, or use --device cpu"
        )
    provider = next((each for each in candidates if each.suits(device, asked.dtype)), candidates[0])
    provider.check(asked, device)
    if not _can_quantize(provider, asked):
        names = " or ".join(name for name, each in PROVIDERS.items() if _can_quantize(each, asked))
        raise StartupError(
            f"--quantize needs the {names} back end; leave out --backend, --device and --dtype"
        )
    dtype = provider.default_dtype(device) if asked.dtype == "auto" else asked.dtype
    return attrs.evolve(asked, backend=provider.name, device=device, dtype=dtype)


def _can_quantize(provider: Provider, asked: Compute) -> bool:
    return asked.quantize is None or asked.quantize in provider.quantizations


def _count_cuda_devices() -> int:
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):  # The second is WSL's.
        return 0  # Without importing PyTorch, which takes seconds and hundreds of megabytes.
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
