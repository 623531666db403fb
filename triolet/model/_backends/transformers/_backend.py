"""The fall-back for a model with no family: steps, as passes of the library's own model code."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from triolet._protocol import Step
from triolet.model._backends._provider import Compute
from triolet.model._backends.torch._base import DeviceBackend
from triolet.model._backends.transformers._paging import PagedAttention
from triolet.model._backends.transformers._plug import PluggedModel
from triolet.model._backends.transformers._survey import survey
from triolet.model._backends.transformers._trial import NUM_TRIAL_BLOCKS, compare_with_plain_pass
from triolet.model._backends.transformers._weights import load_weights
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._sources._library import LibraryOutline, calling_library


class _RequestLeft(BaseException):
    """Abandons a pass. It is no `Exception`, so that no model's code catches it on the way out."""


class TransformersBackend(DeviceBackend):
    """Computes all the spans of a step in one pass, or one by one if the model needs that."""

    name = "transformers"
    blocks_per_state = 0

    def __init__(
        self, checkpoint: Checkpoint, compute: Compute, check_cancelled: Callable[[], None]
    ) -> None:
        outline, files = checkpoint.outline, checkpoint.source.files
        assert isinstance(outline, LibraryOutline)
        super().__init__(outline.vocab_size, compute)
        self._vocab_size = vocab_size = outline.vocab_size
        self._weights: list[Tensor] = []
        with self._loading():
            module = load_weights(
                outline.model_class, outline.config, files, self.device, self.dtype, check_cancelled
            )
            self._weights = [*module.parameters(), *module.buffers()]
            with calling_library("its code fails with our attention"):
                self._model = PluggedModel(module, outline.max_context)
                self._survey = survey(self._model, vocab_size, check_cancelled)
                self.block_bytes = self._survey.layout.block_bytes
                self.allocate(NUM_TRIAL_BLOCKS)
                compare_with_plain_pass(self._model, self.forward, vocab_size, check_cancelled)
        self.weight_bytes = sum(weight.nbytes for weight in self._weights)
        if self._survey.reads_cached_length:
            self.description += ", one pass for each reply"

    def _temporary_bytes(self) -> int:
        """The survey doesn't see what PyTorch's functions take within themselves."""
        return 2 * self._survey.pass_bytes + self._survey.layout.temporary_bytes

    def _drop_weights(self) -> None:
        """Forgetting them would not be enough, since a model may have reference cycles."""
        for weight in self._weights:
            weight.data = weight.new_empty(0)

    def _use_pool(self, blocks: Tensor) -> None:
        self._memory = self._survey.layout.view(blocks)

    def settle(self, drafts: Step) -> None:
        """A model that has a state is refused, so there is never anything to settle."""

    def forward(self, step: Step) -> NDArray[np.float32]:
        busy = [index for index, span in enumerate(step.spans) if span.start < len(span.tokens)]
        groups = [[index] for index in busy] if self._survey.reads_cached_length else [busy]
        for group in groups:
            # Rows can't be dropped from within the library's code. So when a request leaves, the
            # pass starts again without it, and stores the others' keys and values once more.
            while staying := [index for index in group if not step.left[index]]:
                with contextlib.suppress(_RequestLeft):
                    self._run_pass(step, staying)
                    break
        self._wait()
        return self._logits.numpy()[: sum(span.num_draws for span in step.spans)]

    def _run_pass(self, step: Step, indices: Sequence[int]) -> None:
        """Compute these spans of the step, and put their logits in their places."""

        def check_flags() -> None:
            if any(step.left[index] for index in indices):
                raise _RequestLeft

        spans = [step.spans[index] for index in indices]
        ends = np.cumsum([span.num_draws for span in step.spans]).tolist()
        tokens, positions, drawn_rows, places = array("i"), array("i"), array("i"), list[int]()
        for index, span in zip(indices, spans, strict=True):
            tokens += span.tokens[span.start :]
            positions.extend(range(span.start, len(span.tokens)))
            drawn_rows.extend(range(len(tokens) - span.num_draws, len(tokens)))
            places += range(ends[index] - span.num_draws, ends[index])
        attention = PagedAttention(spans, self._memory, check_flags)
        cached_length = spans[0].start if self._survey.reads_cached_length else 0
        logits = self._model.run(tokens, positions, drawn_rows, attention, cached_length, spans)
        attention.finish()
        self._logits[places, : self._vocab_size] = logits.to(self._logits)
