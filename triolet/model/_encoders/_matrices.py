"""The matrix products of encoders, in the type and the layout that are fastest."""

from __future__ import annotations

import attrs
import torch
from torch import Tensor, nn

from triolet.model._backends._pool import round_up
from triolet.model._encoders._crew import Crew

# How each kind of GELU approximates, by how its module prints.
_GELU_FORMS = {"GELU(approximate='none')": "none", "GELUActivation()": "none", "GELUTanh()": "tanh"}


@attrs.frozen
class Arithmetic:
    """Says where and how matrices are multiplied. All else is in float32."""

    device: torch.device
    dtype: torch.dtype  # Of the weights.
    crew: Crew
    piece_rows: int  # The most tokens that go through a matrix together.
    may_round: bool  # Whether other parts may be rounded to bfloat16, where that saves time.

    @property
    def is_on_host(self) -> bool:
        return self.device.type == "cpu"

    @property
    def float_type(self) -> torch.dtype:
        """What a matrix takes and gives. One of integers does its own rounding."""
        return self.dtype if self.dtype.is_floating_point else torch.float32

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}, {self.device}"


def fastest_host_type(*, with_integers: bool = False) -> torch.dtype:
    """Without instructions for bfloat16, a CPU multiplies it slower than float32.

    Args:
        with_integers: Whether our own kernel may be chosen, which needs Numba and a `Crew`.
    """
    if _has("avx512_bf16"):
        return torch.bfloat16
    return torch.int16 if with_integers and _has("avx2") and not _has("avx512_f") else torch.float32


def _has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


class Matrix(nn.Module):
    """Takes the place of an ``nn.Linear``. Its result is in the arithmetic's `float_type`."""

    def __init__(self, float_type: torch.dtype) -> None:
        super().__init__()
        self._float_type = float_type

    def absorb(self, activation: nn.Module) -> nn.Module:
        """Make what follows this matrix part of it, if it can. Return what is left to do."""
        return activation

    def forward(self, inputs: Tensor) -> Tensor:
        product = self._multiply(inputs.flatten(0, -2).to(self._float_type))
        return product.view(*inputs.shape[:-1], -1)

    def _multiply(self, rows: Tensor) -> Tensor:
        raise NotImplementedError


def make_matrix(weight: Tensor, bias: Tensor | None, arithmetic: Arithmetic) -> Matrix:
    weight = weight.to(arithmetic.device, arithmetic.float_type)
    bias = None if bias is None else bias.to(weight)
    if arithmetic.dtype == torch.int16:
        return _IntegerMatrix(weight, bias)
    # With only AVX2, oneDNN is slower on batches than PyTorch's usual product.
    if arithmetic.is_on_host and _has("avx512_f") and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return _OneDnnMatrix(weight, bias, arithmetic.piece_rows)
    return _PlainMatrix(weight, bias)


class _PlainMatrix(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.dtype)
        self._weight, self._bias = weight, bias

    def _multiply(self, rows: Tensor) -> Tensor:
        return nn.functional.linear(rows, self._weight, self._bias)


class _IntegerMatrix(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        from triolet.model._backends.cpu.formats._int16 import Int16Matrix  # It needs Numba.

        super().__init__(weight.dtype)
        self._inner = Int16Matrix(weight.numpy(), None if bias is None else bias.numpy())
        self._has_gelu = False

    def absorb(self, activation: nn.Module) -> nn.Module:
        self._has_gelu = _GELU_FORMS.get(repr(activation)) == "tanh"
        return nn.Identity() if self._has_gelu else activation

    def _multiply(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self._inner.multiply(rows.numpy(), with_gelu=self._has_gelu))


class _OneDnnMatrix(Matrix):
    """Keeps its weights in a layout of oneDNN's own."""

    def __init__(self, weight: Tensor, bias: Tensor | None, most_rows: int) -> None:
        super().__init__(weight.dtype)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, most_rows)
        self._bias, self._most_rows = bias, most_rows
        self._activation = "none", ""

    def absorb(self, activation: nn.Module) -> nn.Module:
        if (form := _GELU_FORMS.get(repr(activation))) is None:
            return activation
        self._activation = "gelu", form
        return nn.Identity()

    @property
    def kind(self) -> tuple[object, ...]:
        """Matrices of one kind share their kernels."""
        return self._weight.shape, self._bias is None, self._activation

    def compile_kernels(self) -> None:
        for count in set(map(_pad, range(1, self._most_rows + 1))):
            self(torch.zeros(count, self._weight.shape[1]))

    def _multiply(self, rows: Tensor) -> Tensor:
        multiply, (kind, variant) = torch.ops.mkldnn._linear_pointwise, self._activation
        missing = _pad(len(rows)) - len(rows)
        padded = nn.functional.pad(rows, (0, 0, 0, missing)) if missing else rows
        product: Tensor = multiply(padded, self._weight, self._bias, kind, [], variant)
        return product[: len(rows)]


def _pad(num_rows: int) -> int:
    """oneDNN compiles a kernel for each shape that it meets, and keeps it. So it meets only few."""
    return round_up(num_rows, 8 if num_rows <= 32 else 32)


class _Gelu(nn.Module):
    """PyTorch's own has oneDNN compile a kernel for each shape, and keeps some 40 MiB of those."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mul(0.5**0.5).erf_().add_(1).mul_(x).mul_(0.5)


def settle_kernels(network: nn.Module, arithmetic: Arithmetic) -> None:
    """Have oneDNN make all the kernels that a network will use, so that it takes no more later."""
    for path, module in list(network.named_modules(remove_duplicate=False)):
        is_leaf = not any(module.children())
        if arithmetic.is_on_host and is_leaf and _GELU_FORMS.get(repr(module)) == "none":
            network.set_submodule(path, _Gelu())
    kinds = {each.kind: each for each in network.modules() if isinstance(each, _OneDnnMatrix)}
    arithmetic.crew.share(_OneDnnMatrix.compile_kernels, kinds.values())
