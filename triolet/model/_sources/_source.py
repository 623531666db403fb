"""What a source of tensors is. Back ends never see files, only what a source reads from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class TensorSource(Protocol):
    """A model's tensors, under the names that an `Architecture` uses."""

    @property
    def files(self) -> Sequence[Path]:
        """The files that hold the tensors, in a fixed order."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of every tensor that is there, whether the model needs it or not."""

    def check(self, name: str) -> None:
        """Raise `StartupError` if the tensor is stored in a format that `read` doesn't know."""

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Return ``tensor[start:stop]`` as a new array, widened from the format it is stored in."""
