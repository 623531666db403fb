"""Finds out at start-up how a model must be paged, or why it can't be.

Paging is right only if attention is the one place where tokens meet. A comparison of logits could
miss a fault that is faint, or that needs a long text or a full batch. So the survey runs the model
with an attention in which each row sees only itself. Whatever a row then computes must follow from
its token and its position, and each experiment here changes something else to see that it does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from triolet.model._backends._backend import MAX_STEP_DRAWS, MAX_STEP_TOKENS
from triolet.model._backends.transformers._paging import BlockLayout
from triolet.model._backends.transformers._peak import PeakMeter
from triolet.model._backends.transformers._plug import AttentionCall, PluggedModel
from triolet.model._backends.transformers._trial import TOLERANCES, relative_errors, sample_text
from triolet.model._sources._library import HAS_OWN_ATTENTION, HAS_STATE, RefusedModelError

_NUM_ROWS = 8


@attrs.frozen(kw_only=True)
class Survey:
    """What the back end must know of a model.

    Attributes:
        reads_cached_length: It takes positions from its cache's length, so a pass can hold only
            one span.
        pass_bytes: The most that its own tensors take in the largest pass.
    """

    layout: BlockLayout
    reads_cached_length: bool
    pass_bytes: int


@attrs.frozen(eq=False)
class _Recording:
    """All that a pass gave its attention, and the logits of all its rows."""

    calls: list[AttentionCall]
    logits: Tensor

    def equals(self, other: _Recording, rows: slice = slice(None)) -> bool:
        pairs = zip(self.tensors(), other.tensors(), strict=True)
        return all(torch.equal(ours[rows], theirs[rows]) for ours, theirs in pairs)

    def tensors(self) -> list[Tensor]:
        """Queries and keys are among them because, in a survey, they don't reach the logits."""
        return [self.logits, *(it for call in self.calls for it in (call.queries, call.keys))]


def survey(model: PluggedModel, vocab_size: int, check_cancelled: Callable[[], None]) -> Survey:
    """Run the experiments.

    Raises:
        RefusedModelError: If one of them shows that the model can't be paged.
    """
    return _Surveyor(model, vocab_size, check_cancelled).run()


class _Surveyor:
    def __init__(
        self, model: PluggedModel, vocab_size: int, check_cancelled: Callable[[], None]
    ) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self._check_cancelled = check_cancelled
        self._tokens = sample_text(min(_NUM_ROWS, model.context - 1), vocab_size)
        self._rows = range(len(self._tokens))

    def run(self) -> Survey:
        usual = self._record(self._rows)
        if not usual.calls:
            raise RefusedModelError(HAS_OWN_ATTENTION)
        if usual.logits.shape != (len(self._rows), self._vocab_size):
            raise RefusedModelError("its logits are not one for each token of its vocabulary")
        if not usual.logits.isfinite().all():
            raise RefusedModelError(
                "it computes NaN", "its files are damaged, or try another --dtype"
            )
        self._check_that_rows_stay_apart()
        # Passes of one shape round alike, so these comparisons can be exact.
        if not usual.equals(self._record(None)):
            raise RefusedModelError("it doesn't count its positions from 0")
        last = self._model.context - 1
        if not usual.equals(self._record([*self._rows[:-1], last]), slice(-1)):
            raise RefusedModelError("its positions depend on the longest text in a batch")
        after_long_text = self._record(self._rows, self._model.context - len(self._rows))
        reads_cached_length = not usual.equals(after_long_text)
        return Survey(
            layout=BlockLayout(usual.calls, self._model.dtype),
            reads_cached_length=reads_cached_length,
            pass_bytes=self._run_largest_pass(reads_cached_length),
        )

    def _see_only_itself(self, call: AttentionCall) -> Tensor:
        self._check_cancelled()
        return call.values.repeat_interleave(call.queries.shape[1] // call.keys.shape[1], dim=1)

    def _record(self, positions: Sequence[int] | None, cached_length: int = 0) -> _Recording:
        calls = []

        def attend(call: AttentionCall) -> Tensor:
            calls.append(call)
            return self._see_only_itself(call)

        logits = self._model.run(self._tokens, positions, self._rows, attend, cached_length)
        return _Recording(calls, logits)

    def _check_that_rows_stay_apart(self) -> None:
        """Put NaN in one row. It spreads through any convolution or recurrence, however weak."""
        rows = torch.arange(len(self._rows), device=self._model.device)
        is_spoiled = rows == len(rows) // 2

        def spoil(module: object, inputs: object, embeddings: Tensor) -> Tensor:
            return embeddings.masked_fill(is_spoiled[:, None], torch.nan)

        with self._model.module.get_input_embeddings().register_forward_hook(spoil):
            recording = self._record(self._rows)
        if any(each[~is_spoiled].isnan().any() for each in recording.tensors()):
            raise RefusedModelError(HAS_STATE, "tokens meet outside its attention")

    def _run_largest_pass(self, reads_cached_length: bool) -> int:
        """Return the memory that it takes. Its rows are all alike, and so choose the same experts.

        That takes the most memory, and it overfills any expert that has a limited capacity.
        """
        model, module = self._model, self._model.module
        size = min(MAX_STEP_TOKENS, model.context) if reads_cached_length else MAX_STEP_TOKENS
        tokens, positions = [self._tokens[-1]] * size, [1] * size
        drawn = [index * size // MAX_STEP_DRAWS for index in range(MAX_STEP_DRAWS)]
        meter = PeakMeter([*module.parameters(), *module.buffers()])
        with meter:
            logits = model.run(tokens, positions, drawn, self._see_only_itself)
        if len(logits) != len(drawn):
            raise RefusedModelError("it can't limit its logits to the positions that are drawn")
        are_alike = relative_errors(logits, logits[:1]).max() <= TOLERANCES[model.dtype]
        if not (are_alike or reads_cached_length):
            raise RefusedModelError("a token's result depends on its place in the batch")
        return meter.peak_bytes
