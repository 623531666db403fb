"""What a back end says about itself before a model is loaded into it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import attrs

from triolet._system._cgroups import usable_cores
from triolet.model._backends._backend import Backend
from triolet.model._sources._checkpoint import Checkpoint


@attrs.frozen(kw_only=True)
class Compute:
    """The settings that say how to compute. `RuntimeSettings` has checked each one by itself."""

    device: str = "auto"
    dtype: str = "auto"
    threads: int | None = None
    backend: str = "auto"
    quantize: str | None = None
    gpu_memory_budget: int | None = None

    @property
    def num_threads(self) -> int:
        return self.threads or usable_cores()


class Provider(Protocol):
    """Says what one back end supports and what memory it needs, and opens it.

    All providers are imported at every start, so one imports PyTorch or Numba only within the
    methods that are called once it has been chosen.
    """

    @property
    def name(self) -> str:
        """The value of ``--backend`` that asks for it."""

    @property
    def revision(self) -> int:
        """Raise this for a change in arithmetic that the identity's short sample doesn't show."""

    @property
    def uses_cuda(self) -> bool: ...

    @property
    def quantizations(self) -> frozenset[str]:
        """The values of ``--quantize`` that it supports."""

    def suits(self, device: str, dtype: str) -> bool:
        """Say whether ``--backend auto`` may choose it. *dtype* may still be "auto"."""

    def check(self, asked: Compute, device: str) -> None:
        """Raise `StartupError` if it can't do on *device* what the user asked for."""

    def default_dtype(self, device: str) -> str: ...

    def estimate_bytes(self, checkpoint: Checkpoint, compute: Compute) -> int:
        """Return how far `open` will raise the process's resident memory, at its peak."""

    def open(
        self,
        checkpoint: Checkpoint,
        compute: Compute,
        check_cancelled: Callable[[], None],
        *,
        may_fall_back: bool,
    ) -> Backend[Any]:
        """Load and warm the back end. With *may_fall_back*, a slower one may take its place."""

    def describe_machine(self, device: str) -> list[str]:
        """Return the facts about the hardware that can change the bytes of a block."""
