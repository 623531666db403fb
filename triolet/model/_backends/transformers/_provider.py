"""Says what the transformers back end supports and needs."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import Any

from triolet._errors import StartupError
from triolet._units import MIB
from triolet.model._backends._backend import MAX_STEP_DRAWS, MAX_STEP_TOKENS, Backend, warmed
from triolet.model._backends._provider import Compute
from triolet.model._backends.torch._provider import CUDA_BYTES, VALUE_BYTES, TorchProvider
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._sources.safetensors._tensor import read_header

_logger = logging.getLogger("triolet")

_WARM_UP_BYTES = 192 * MIB  # The sampler's compiler, the BLAS library, and pieces of files.


class TransformersProvider(TorchProvider):
    """The transformers back end has the devices and types of the torch one, and needs no family."""

    name = "transformers"
    revision = 1

    def check(self, asked: Compute, device: str) -> None:
        if asked.quantize is not None:
            raise StartupError(
                "the transformers back end, which runs the models that have no family here, can't "
                "quantize; leave out --quantize, or halve the memory with --dtype bfloat16"
            )

    def estimate_bytes(self, checkpoint: Checkpoint, compute: Compute) -> int:
        """Opening the checkpoint has already imported the libraries."""
        from triolet.model._sources._library import LibraryOutline

        outline = checkpoint.outline
        assert isinstance(outline, LibraryOutline)
        if compute.device != "cpu":
            return CUDA_BYTES
        # Experts are stacked and joined by copying. A head that is tied may still be in the files,
        # and is then loaded before it is dropped.
        copies = 2 * outline.num_expert_values
        if getattr(outline.config, "tie_word_embeddings", False):
            entries = (entry for path in checkpoint.source.files for entry in read_header(path))
            copies += sum(math.prod(it.shape) for it in entries if "lm_head." in it.name)
        trial = 12 * MAX_STEP_TOKENS * outline.width + 6 * MAX_STEP_DRAWS * outline.vocab_size
        value_bytes = VALUE_BYTES[compute.dtype]
        weights = outline.num_values * value_bytes
        return _WARM_UP_BYTES + weights + max(copies * value_bytes, 4 * trial)

    def open(
        self,
        checkpoint: Checkpoint,
        compute: Compute,
        check_cancelled: Callable[[], None],
        *,
        may_fall_back: bool,
    ) -> Backend[Any]:
        from triolet.model._backends.transformers._backend import TransformersBackend

        _logger.warning(
            "the architecture %r runs on the model code of transformers, which is the slower path; "
            "checking it against that library's plain forward pass",
            checkpoint.config["model_type"],
        )
        return warmed(TransformersBackend(checkpoint, compute, check_cancelled), check_cancelled)

    def describe_machine(self, device: str) -> list[str]:
        """A release of the library may compute long texts differently, which no sample shows."""
        import transformers

        return [*super().describe_machine(device), transformers.__version__]
