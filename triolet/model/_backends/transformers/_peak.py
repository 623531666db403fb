"""Measures the memory that code which we don't know takes for its tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class PeakMeter(TorchFunctionMode):
    """Within its ``with``, finds the most bytes that new tensors hold at once.

    It sees what PyTorch's functions return, and not what they take and free within themselves.
    """

    def __init__(self, existing: Iterable[Tensor]) -> None:
        """Views of the *existing* tensors are not counted."""
        super().__init__()
        self.peak_bytes = 0
        self._existing = {tensor.untyped_storage().data_ptr() for tensor in existing}
        self._sizes: dict[int, int] = {}  # Of each storage that is alive, by its address.

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), options: Any = None
    ) -> Any:
        result = function(*args, **(options or {}))
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor):
                self._count(each)
        return result

    def _count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if address not in self._existing and address not in self._sizes:
            self._sizes[address] = storage.nbytes()
            weakref.finalize(storage, self._sizes.pop, address)
            self.peak_bytes = max(self.peak_bytes, sum(self._sizes.values()))
