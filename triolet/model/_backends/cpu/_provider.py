"""Says what the cpu back end supports and needs. Numba is imported only once it is chosen."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from triolet._errors import StartupError
from triolet._units import MIB
from triolet.model._backends._backend import MAX_STEP_DRAWS, Backend, warmed
from triolet.model._backends._provider import Compute
from triolet.model._backends._widening import report_widening
from triolet.model._sources._checkpoint import Checkpoint

if TYPE_CHECKING:
    from triolet.model._backends.cpu._layout import Layout

_NUMBA_BYTES = 64 * MIB  # Loading compiled kernels takes this much, beyond importing Numba.
_COMPILER_BYTES = 128 * MIB
# The features that can change arithmetic. The rest differ even between like machines of one cloud.
_VECTOR_FEATURE = re.compile(r"avx|amx|fma|f16c|s?sse|neon|sve|sme|bf16|dotprod|i8mm|fullfp16")


class CpuProvider:
    """The cpu back end computes from a file's quantized weights, or in bfloat16 or int8."""

    name = "cpu"
    revision = 1
    uses_cuda = False
    quantizations = frozenset({"int8"})

    def __init__(self) -> None:
        # An estimate leaves its layout here for the load that follows it, by the value of quantize.
        self._estimated = weakref.WeakKeyDictionary[Checkpoint, dict[str | None, "Layout"]]()

    def suits(self, device: str, dtype: str) -> bool:
        return device == "cpu" and dtype in ("auto", "bfloat16")

    def check(self, asked: Compute, device: str) -> None:
        if not self.suits(device, asked.dtype):
            raise StartupError(
                "the cpu back end computes in bfloat16 on the CPU; leave out --device and --dtype, "
                "or use --backend torch"
            )

    def default_dtype(self, device: str) -> str:
        return "bfloat16"

    def estimate_bytes(self, checkpoint: Checkpoint, compute: Compute) -> int:
        from triolet.model._backends.cpu._backend import measure

        model, layout = checkpoint.architecture, self._take_layout(checkpoint, compute.quantize)
        self._estimated[checkpoint] = {compute.quantize: layout}
        size, is_compiled = measure(layout, compute.num_threads)
        size += 5 * MAX_STEP_DRAWS * model.vocab_size  # Scores are made from a copy of the logits.
        return size + _NUMBA_BYTES + (0 if is_compiled else _COMPILER_BYTES)

    def open(
        self,
        checkpoint: Checkpoint,
        compute: Compute,
        check_cancelled: Callable[[], None],
        *,
        may_fall_back: bool,
    ) -> Backend[Any]:
        from triolet.model._backends.cpu._backend import CpuBackend

        layout = self._take_layout(checkpoint, compute.quantize)
        backend = CpuBackend(checkpoint, layout, compute.num_threads, check_cancelled)
        cuts = layout.formats.values()
        kept = (it for each in cuts for it, to in each.items() if to.stored_chunk_bytes)
        report_widening(checkpoint, compute.quantize or compute.dtype, kept)
        return warmed(backend, check_cancelled)

    def describe_machine(self, device: str) -> list[str]:
        from triolet.model._native._jit import CPU_FEATURES, UNLISTED_FEATURES

        return sorted(filter(_VECTOR_FEATURE.match, CPU_FEATURES - UNLISTED_FEATURES))

    def _take_layout(self, checkpoint: Checkpoint, quantize: str | None) -> Layout:
        """Loading writes to a layout, so no two models may share one."""
        from triolet.model._backends.cpu._layout import Layout
        from triolet.model._backends.cpu.formats._choice import choose_formats

        if estimated := self._estimated.pop(checkpoint, {}).get(quantize):
            return estimated
        return Layout(checkpoint.architecture, choose_formats(checkpoint, quantize))
