"""Runs a model of ``transformers`` with a function of ours in place of its attention.

A *pass* is one call of the model. Its *rows* are tokens, each with its own position, which may
belong to different texts. They go in as one long text, and only our attention knows better.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np
import torch
import transformers
from torch import Tensor

from triolet._protocol import Span
from triolet.model._backends._media import axis_shifts
from triolet.model._backends.torch._attention import place_embeddings, to_device
from triolet.model._backends.transformers._masks import MaskFunction, Sight, recognize
from triolet.model._backends.transformers._rope import pin_long_rope
from triolet.model._sources._library import RefusedModelError

_NAME = "triolet"  # What the library's registries call our attention and our masks.

# Models pass these to their attention, but they change nothing in the library's plain one. The
# window is among them, because that attention goes by the mask alone.
_IDLE_OPTIONS = frozenset({"dropout", "position_ids", "sliding_window", "logits_to_keep"})


@attrs.frozen(kw_only=True, eq=False)
class AttentionCall:
    """What one of a model's layers asks of our attention, for the rows of a pass."""

    queries: Tensor  # [rows, heads, key size]
    keys: Tensor  # [rows, KV heads, key size]
    values: Tensor  # [rows, KV heads, value size]
    sight: Sight
    scale: float
    soft_cap: float | None  # `RunningSoftmax` explains these two.
    sinks: Tensor | None


Attend = Callable[[AttentionCall], Tensor]
"""Answers a call with ``[rows, heads, value size]``. It may raise to abandon the pass."""

# Not all models hand their keyword arguments down to their attention and their masks.
_running: ContextVar[tuple[PluggedModel, Attend]] = ContextVar("_running")


class PluggedModel:
    """A model of the library, whose attention each pass supplies."""

    def __init__(self, model: Any, context: int) -> None:
        self.module = model
        self.context = context
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self._cache = _LengthOnlyCache(model.config, context)
        self._has_axes = any(hasattr(each, "mrope_section") for each in model.modules())
        pin_long_rope(model, context)
        model.set_attn_implementation(_NAME)

    @torch.inference_mode()
    def run(
        self,
        tokens: Sequence[int],
        positions: Sequence[int] | None,
        drawn_rows: Sequence[int],
        attend: Attend,
        cached_length: int = 0,
        spans: Sequence[Span] = (),
    ) -> Tensor:
        """Run a pass, and return the logits of *drawn_rows* alone: ``[draws, vocabulary]``.

        Args:
            positions: With None, the model numbers the rows itself.
            cached_length: What the model is told if it asks how many positions its cache holds.
            spans: Those that the rows come from, for the sake of their images.
        """
        self._cache.length = cached_length
        earlier = _running.set((self, attend))
        hook = self.module.get_input_embeddings().register_forward_hook(
            lambda module, inputs, embeddings: place_embeddings(embeddings[0], spans)
        )
        try:
            output = self.module(
                input_ids=to_device(tokens, self.device)[None],
                position_ids=None if positions is None else self._position_ids(positions, spans),
                logits_to_keep=to_device(drawn_rows, self.device),
                cache=self._cache,
                use_cache=True,
                return_dict=True,
            )
        except (TypeError, AttributeError) as error:
            if Sight.__name__ not in str(error):
                raise
            raise RefusedModelError("it changes its attention mask, as ALiBi does") from None
        finally:
            hook.remove()
            _running.reset(earlier)
        logits: Tensor = output.logits[0]
        return logits

    def _position_ids(self, positions: Sequence[int], spans: Sequence[Span]) -> Tensor:
        """Return ``[1, rows]``, or ``[axes, 1, rows]`` where an image makes the axes differ."""
        ids = to_device(positions, self.device)[None]
        if not (self._has_axes and any(span.media for span in spans)):
            return ids
        shifts = np.concatenate([axis_shifts(span) for span in spans])
        return ids + torch.from_numpy(shifts.T[:, None]).to(self.device)

    @torch.inference_mode()
    def run_plain(self, tokens: Sequence[int]) -> Tensor:
        """Return the logits after each token of a text, from the library's own attention."""
        self.module.set_attn_implementation("eager")
        try:
            output = self.module(
                input_ids=to_device(tokens, self.device)[None], use_cache=False, return_dict=True
            )
        finally:
            self.module.set_attn_implementation(_NAME)
        logits: Tensor = output.logits[0]
        return logits


class _LengthOnlyCache(transformers.DynamicCache):
    """Stores nothing, so attention gets the keys and values of the pass's own rows."""

    def __init__(self, config: Any, context: int) -> None:
        super().__init__(config=config)
        self.length = 0
        self._context = context

    def update(self, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Have the library describe its masks for the whole context, from position 0."""
        return max(query_length, self._context), 0


def _make_mask(
    *, mask_function: MaskFunction, config: Any, local_size: int | None = None, **options: Any
) -> Sight | None:
    """The model hands this to its attention as the mask. If it treats it as a tensor, it fails."""
    model, _ = _running.get()
    likely_size = local_size or getattr(config, "sliding_window", None)
    return recognize(mask_function, likely_size, model.context, model.device)


def _attention(
    module: object,
    query: Tensor,  # [1, heads, rows, key size]
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The library calls this in each layer. It refuses whatever it would otherwise leave out."""
    _check_options(options)
    if not isinstance(attention_mask, Sight):
        raise RefusedModelError("its attention mask is not causal, a window or chunks")
    call = AttentionCall(
        queries=query[0].transpose(0, 1),
        keys=key[0].transpose(0, 1),
        values=value[0].transpose(0, 1),
        sight=attention_mask,
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        soft_cap=softcap,
        sinks=s_aux,
    )
    if len(query) != 1 or len(call.queries) != len(call.keys):
        raise RefusedModelError("its attention doesn't have one key for each token")
    _, attend = _running.get()
    return attend(call)[None], None


def _check_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        # A switch says what to record or return, and is for other parts of the model.
        if not (value is None or isinstance(value, bool) or name in _IDLE_OPTIONS):
            raise RefusedModelError("its attention has a term that ours lacks", name)


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, _make_mask)
