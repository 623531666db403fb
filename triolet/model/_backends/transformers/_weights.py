"""Has ``transformers`` build a model, from weights that we read for it.

The library gets no folder to look in, so it finds no adapter, pickle or code there. It still does
all the renaming and joining of tensors that a model needs.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any

import attrs
import numpy as np
import safetensors
import torch
from torch import Tensor

from triolet._errors import StartupError
from triolet.model._backends._pool import mapped_zeros
from triolet.model._sources._checkpoint import drop_expected, list_some
from triolet.model._sources._library import PLAIN_CODE, calling_library

_logger = logging.getLogger("triolet")

_PIECE_VALUES = 1 << 21
_FLOATS = ("F64", "F32", "F16", "BF16")


@attrs.frozen
class _UnreadTensor:
    """Stands for a tensor in a file, until the library asks for ``tensor[...].to(device, dtype)``.

    The library's own way maps whole files, whose pages would count against the budget beside the
    weights, and it can't be cancelled.
    """

    _path: Path
    _name: str
    _shape: Sequence[int]
    _format: str
    _device: torch.device
    _check_cancelled: Callable[[], None]

    def __getitem__(self, everything: EllipsisType) -> _UnreadTensor:
        return self

    def to(self, device: object, dtype: torch.dtype) -> Tensor:
        """Read the tensor onto our own device. The library would need ``accelerate`` for a GPU."""
        if dtype.is_floating_point and self._format not in _FLOATS:
            raise StartupError(
                f"{self._path} stores {self._name} as {self._format}; use a checkpoint in "
                "bfloat16, float16 or float32"
            )
        tensor = self._allocate(dtype)
        pieces: list[Any] = [...]
        if tensor.numel() > _PIECE_VALUES:
            rows = max(1, _PIECE_VALUES // tensor[0].numel())
            starts = range(0, len(tensor), rows)
            pieces = [slice(start, min(start + rows, len(tensor))) for start in starts]
        for piece in pieces:
            self._check_cancelled()
            with safetensors.safe_open(self._path, "pt") as file:  # Closing it unmaps the piece.
                tensor[piece] = file.get_slice(self._name)[piece]
        return tensor

    def _allocate(self, dtype: torch.dtype) -> Tensor:
        size = math.prod(self._shape) * dtype.itemsize
        if self._device.type != "cpu" or not size:
            return torch.empty(self._shape, dtype=dtype, device=self._device)
        # The heap would keep the memory of each expert after the library has stacked them.
        return torch.from_numpy(mapped_zeros(size, dtype=np.uint8)).view(dtype).view(self._shape)


def load_weights(
    model_class: Any,
    config: Any,
    files: Sequence[Path],
    device: torch.device,
    dtype: torch.dtype,
    check_cancelled: Callable[[], None],
    **options: object,
) -> Any:
    """Return the library's model, with the weights of these safetensors files.

    Any *options* go to the library's ``from_pretrained``.

    Raises:
        StartupError: If a tensor is missing or has another shape. The library would make one up.
    """
    tensors = {}
    for path in files:
        with safetensors.safe_open(path, "pt") as file:
            for name in file.offset_keys():
                stored = file.get_slice(name)
                tensors[name] = _UnreadTensor(
                    path, name, stored.get_shape(), stored.get_dtype(), device, check_cancelled
                )
    with calling_library("the library can't load its weights"):
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            use_kernels=False,  # They are code from the hub.
            ignore_mismatched_sizes=True,  # So that they are reported, with their names.
            output_loading_info=True,
            **PLAIN_CODE | options,
        )
    _check_report(report["missing_keys"], report["mismatched_keys"], report["unexpected_keys"])
    return model.requires_grad_(False).to(device)


def _check_report(
    missing: Collection[str],
    misshapen: Collection[tuple[str, Sequence[int], Sequence[int]]],
    unused: Collection[str],
) -> None:
    if missing:
        raise StartupError(
            f"the checkpoint lacks the tensor {list_some(missing)}; download or export it again"
        )
    if misshapen:
        name, stored, needed = min(misshapen)
        raise StartupError(
            f"the checkpoint has {name} in the shape {list(stored)}, but its config.json implies "
            f"{list(needed)}; use the config.json that belongs to these weights"
        )
    if unused := drop_expected(unused):
        _logger.warning(
            "the checkpoint has tensors that its config.json has no use for, and they are "
            "ignored: %s",
            list_some(unused),
        )
