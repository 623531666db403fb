"""Says what the triton back end supports and needs, without importing PyTorch or Triton."""

from __future__ import annotations

import importlib.util
import logging
import os
from collections.abc import Callable
from typing import Any

from triolet._errors import StartupError
from triolet._units import MIB
from triolet.model._backends._backend import Backend, warmed
from triolet.model._backends._provider import Compute
from triolet.model._backends.torch._provider import TorchProvider, open_torch
from triolet.model._sources._checkpoint import Checkpoint

_logger = logging.getLogger("triolet")

_TRITON_BYTES = 768 * MIB  # This covers its compiler, and what a step may take.


class TritonProvider(TorchProvider):
    """The triton back end runs its kernels over the torch back end's weights, and needs CUDA."""

    name = "triton"
    revision = 1

    def suits(self, device: str, dtype: str) -> bool:
        return device != "cpu"

    def check(self, asked: Compute, device: str) -> None:
        is_asked_for = (asked.backend, asked.device) != ("auto", "auto")
        if is_asked_for and importlib.util.find_spec("triton") is None:
            raise StartupError(
                "Triton is not installed; pip install triton, or use --backend torch"
            )
        if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            raise StartupError(
                "the triton back end needs a CUDA device that PyTorch can use; leave out --backend"
            )

    def estimate_bytes(self, checkpoint: Checkpoint, compute: Compute) -> int:
        return super().estimate_bytes(checkpoint, compute) + _TRITON_BYTES

    def open(
        self,
        checkpoint: Checkpoint,
        compute: Compute,
        check_cancelled: Callable[[], None],
        *,
        may_fall_back: bool,
    ) -> Backend[Any]:
        """Open the torch back end, and put this one over it if it passes its trial here."""
        reference = open_torch(checkpoint, compute, check_cancelled)
        try:
            from triolet.model._backends.triton._trial import open_triton

            return open_triton(reference, check_cancelled)
        except Exception as error:
            _logger.debug("the trial of the triton back end failed", exc_info=True)
            cause = " ".join(str(error).split())[-400:] or type(error).__name__  # On one line.
        except BaseException:
            reference.close()
            raise
        failure = f"the triton back end does not work here ({cause})"
        # This raises again if the trial was only cancelled. After some errors, it finds that CUDA
        # refuses all work from the process. Either way it closes the reference.
        try:
            warmed(reference, check_cancelled)
        except RuntimeError:
            raise StartupError(f"{failure}; use --backend torch") from None
        if not may_fall_back:
            reference.close()
            raise StartupError(f"{failure}; use --backend torch")
        _logger.warning("%s; serving with the slower torch back end", failure)
        return reference
