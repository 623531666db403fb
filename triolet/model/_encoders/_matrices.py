"""The matrix products of encoders, in the type and the layout that are fastest."""

from __future__ import annotations

import attrs
import torch
from torch import Tensor, nn

from triolet.model._backends._pool import round_up
from triolet.model._encoders._crew import Crew

# What oneDNN calls some activations, by how they print.
_FUSED = {
    "GELU(approximate='none')": ("gelu", "none"),
    "GELUActivation()": ("gelu", "none"),
    "GELUTanh()": ("gelu", "tanh"),
}


@attrs.frozen
class Arithmetic:
    """Says where and how matrices are multiplied. All else is in float32."""

    device: torch.device
    dtype: torch.dtype
    crew: Crew
    piece_rows: int  # The most tokens that go through a matrix together.
    may_round: bool  # Whether other parts may be rounded to bfloat16, where that saves time.

    @property
    def is_on_host(self) -> bool:
        return self.device.type == "cpu"

    @property
    def packs(self) -> bool:
        """Whether oneDNN keeps the weights in a layout of its own, and multiplies them."""
        return self.is_on_host and _has("avx2") and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}, {self.device}"


def fastest_host_type() -> torch.dtype:
    """Without instructions for bfloat16, a CPU multiplies it slower than float32."""
    return torch.bfloat16 if _has("avx512_bf16") else torch.float32


def _has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


class Matrix(nn.Module):
    """Takes the place of an ``nn.Linear``. Its result is in the type of its weights."""

    def __init__(self, weight: Tensor, bias: Tensor | None, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._most_rows, self._is_packed = arithmetic.piece_rows, arithmetic.packs
        self._activation = "none", ""
        self._bias = None if bias is None else bias.to(arithmetic.device, arithmetic.dtype)
        self._weight = weight.to(arithmetic.device, arithmetic.dtype)
        if self._is_packed:
            pack = torch.ops.mkldnn._reorder_linear_weight
            self._weight = pack(self._weight, arithmetic.piece_rows)

    def absorb(self, activation: nn.Module) -> nn.Module:
        """Make what follows this matrix part of it, if oneDNN can. Return what is left to do."""
        fused = _FUSED.get(repr(activation))
        if fused is None or not self._is_packed:
            return activation
        self._activation = fused
        return nn.Identity()

    @property
    def kind(self) -> tuple[object, ...]:
        """Matrices of one kind share their kernels."""
        return self._weight.shape, self._bias is None, self._activation

    def compile_kernels(self) -> None:
        for count in set(map(_pad, range(1, self._most_rows + 1))) if self._is_packed else ():
            self(torch.zeros(count, self._weight.shape[1]))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2).to(self._weight.dtype)
        if not self._is_packed:
            product = nn.functional.linear(rows, self._weight, self._bias)
        else:
            multiply, (kind, variant) = torch.ops.mkldnn._linear_pointwise, self._activation
            missing = _pad(len(rows)) - len(rows)
            padded = nn.functional.pad(rows, (0, 0, 0, missing)) if missing else rows
            product = multiply(padded, self._weight, self._bias, kind, [], variant)[: len(rows)]
        return product.view(*inputs.shape[:-1], -1)


def _pad(num_rows: int) -> int:
    """oneDNN compiles a kernel for each shape that it meets, and keeps it. So it meets only few."""
    return round_up(num_rows, 8 if num_rows <= 32 else 32)


def compile_kernels(network: nn.Module, crew: Crew) -> None:
    """Have oneDNN make all the kernels that a network can need, so that it takes no more later."""
    kinds = {each.kind: each for each in network.modules() if isinstance(each, Matrix)}
    crew.share(Matrix.compile_kernels, kinds.values())
