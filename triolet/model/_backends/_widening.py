"""Tells the user what it costs when a back end can't compute from a file's quantized weights."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from triolet._units import format_size
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._spec._weights import Linear

_logger = logging.getLogger("triolet")

_VALUE_BYTES = {"int8": 1 + 4 / 64, "bfloat16": 2, "float16": 2, "float32": 4}


def report_widening(checkpoint: Checkpoint, dtype: str, kept: Iterable[Linear] = ()) -> None:
    """Log one line about the quantized weights, besides those *kept*, that become *dtype*."""
    kept_parts = {part for linear in kept for part in linear.parts}
    widened = [
        (
            checkpoint.source.format_of(f"{module}.weight"),
            linear.num_experts * outputs * linear.inputs,
        )
        for linear in checkpoint.architecture.linears
        for module, outputs in linear.parts
        if (module, outputs) not in kept_parts
    ]
    if widened := [(stored, count) for stored, count in widened if stored.is_quantized]:
        _logger.warning(
            "the weights in %s are widened to %s, so they take %s of memory and not %s, and every "
            "step reads that much",
            ", ".join(sorted({stored.name for stored, _ in widened})),
            dtype,
            format_size(int(_VALUE_BYTES[dtype] * sum(count for _, count in widened))),
            format_size(sum(stored.size_of(count) for stored, count in widened)),
        )
