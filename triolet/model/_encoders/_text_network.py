"""Runs a batch of texts through an embedding model or a rerank model."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triolet._protocol import Floats, TextItem
from triolet.model._encoders._heads import POOLINGS, Normalize
from triolet.model._encoders._network import PassMemory, add_pauses
from triolet.model._encoders._pauses import pausing_with
from triolet.model._encoders._pipeline import Pipeline

BATCH_TOKENS = 512  # A CPU gains next to nothing from more.


class TextNetwork:
    """The `Encoder` of a text model. It can run passes once `attach` has given it weights."""

    def __init__(self, skeleton: Any, pipeline: Pipeline, max_tokens: int) -> None:
        """*skeleton* is the library's network, with weights that have only shapes."""
        self._pipeline = pipeline
        self._memory = PassMemory.of(skeleton, skeleton.config)
        self._network: Any = None
        padding = getattr(skeleton.config, "pad_token_id", None)
        self._padding: int = padding or 0
        self._normalizes = any(isinstance(layer, Normalize) for layer in pipeline.layers[-1:])
        self.max_tokens = max_tokens
        # A decoder that scores finds the end of each text by the padding token.
        self.batch_tokens = BATCH_TOKENS if pipeline.poolings or padding is not None else 0

    def attach(self, network: Any) -> None:
        add_pauses(network)
        self._network = network

    def close(self) -> None:
        self._network = None

    def pass_bytes(self, num_tokens: int) -> int:
        return self._memory.count_bytes(num_tokens, self.max_tokens)

    def encode(self, items: Sequence[TextItem], pause: Callable[[], None]) -> list[Floats]:
        assert self._network is not None
        with pausing_with(pause):
            output = self._network(**self._pad(items))
        if self._pipeline.poolings:
            results = torch.stack(list(map(self._pool, items, output.last_hidden_state)))
        else:
            results = output.logits  # [items, 1]
        for layer in self._pipeline.layers:
            results = layer(results)
        if not results.isfinite().all():
            raise FloatingPointError("the result has NaN or infinity in it")
        return list(map(self._shorten, items, results))

    def _pad(self, items: Sequence[TextItem]) -> dict[str, Tensor]:
        """Padding goes on the right, where it moves no token's position."""
        shape = len(items), max(map(len, items))
        tokens = np.full(shape, self._padding, np.int64)
        mask, segments = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for row, item in enumerate(items):
            tokens[row, : len(item)] = item.tokens
            mask[row, : len(item)] = 1
            segments[row, : len(item.segments)] = np.frombuffer(item.segments, np.uint8)
        inputs = {"input_ids": tokens, "attention_mask": mask}
        if any(item.segments for item in items):
            inputs["token_type_ids"] = segments
        return {name: torch.from_numpy(values) for name, values in inputs.items()}

    def _pool(self, item: TextItem, padded: Tensor) -> Tensor:
        vectors, names = padded[: len(item)], self._pipeline.poolings
        return torch.cat([POOLINGS[name](vectors, item.num_unpooled) for name in names])

    def _shorten(self, item: TextItem, result: Tensor) -> Floats:
        kept = result[: item.dimensions or self._pipeline.dimensions]
        if self._normalizes and len(kept) < len(result):
            kept = torch.nn.functional.normalize(kept, dim=0)
        return array("f", kept.numpy().tobytes())
