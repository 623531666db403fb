"""A model's weights on a device, with the operations that need nothing else."""

from __future__ import annotations

from collections.abc import Callable
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from triolet.model._backends._pool import round_up
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._sources._reading import read_bias, read_weight, read_whole
from triolet.model._spec._layers import Attention, Rope
from triolet.model._spec._weights import Linear, Parameter, RmsNorm, Weight

_ALIGNMENT = 8  # PyTorch's grouped products need rows that start at multiples of 16 bytes.


class Weights:
    """Has a tensor for each weight, and the frequencies and axes of each RoPE.

    A matrix is ``[outputs, inputs]``, and its bias ``[outputs]``. Those of experts have one more
    axis in front, and their inputs are padded with zeros.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.biases: dict[Linear, Tensor] = {}
        self.axes: dict[Rope, Tensor] = {}
        self._tensors: dict[Weight | Rope, Tensor] = {}

    def __getitem__(self, weight: Weight | Rope) -> Tensor:
        return self._tensors[weight]

    @property
    def num_bytes(self) -> int:
        return sum(each.nbytes for each in (*self._tensors.values(), *self.biases.values()))

    def load(self, checkpoint: Checkpoint, check_cancelled: Callable[[], None]) -> None:
        model, source = checkpoint.architecture, checkpoint.source
        for weight in model.weights:
            match weight:
                case Linear():
                    self._load_linear(checkpoint, weight, check_cancelled)
                case RmsNorm() | Parameter():
                    self._tensors[weight] = torch.from_numpy(read_whole(source, weight)).to(
                        self.device
                    )
                case _:
                    assert_never(weight)
        for rope in {attention.rope for attention in model.sublayers_of(Attention)}:
            self._tensors[rope] = torch.tensor(
                rope.frequencies, dtype=torch.float32, device=self.device
            )
            if rope.axes:
                self.axes[rope] = torch.tensor(rope.axes, dtype=torch.int32, device=self.device)

    def clear(self) -> None:
        self._tensors.clear()
        self.biases.clear()
        self.axes.clear()

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return functional.linear(x, self[linear], self.biases.get(linear))

    def norm(self, x: Tensor, norm: RmsNorm | None) -> Tensor:
        if norm is None:
            return x
        return functional.rms_norm(x.float(), [norm.size], self[norm], norm.epsilon).to(x.dtype)

    def _load_linear(
        self, checkpoint: Checkpoint, linear: Linear, check_cancelled: Callable[[], None]
    ) -> None:
        width = round_up(linear.inputs, _ALIGNMENT if linear.num_experts > 1 else 1)
        shape = linear.num_experts, linear.outputs, width
        experts = torch.zeros(shape, device=self.device, dtype=self.dtype)
        for expert, matrix in enumerate(experts):
            for first, piece in read_weight(checkpoint.source, linear, expert):
                check_cancelled()
                matrix[first : first + len(piece), : linear.inputs] = torch.from_numpy(piece)
        self._tensors[linear] = experts.squeeze(0)
        if linear.bias:
            bias = torch.from_numpy(read_bias(checkpoint.source, linear))
            self.biases[linear] = bias.squeeze(0).to(experts)
