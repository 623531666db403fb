"""Makes any network of ``transformers`` pause within its layers, and bounds what a pass takes."""

from __future__ import annotations

from typing import Any

import attrs
from torch import nn

from triolet.model._encoders._pauses import pause

VALUE_BYTES = 4  # All is in float32, but for some matrices.


def add_pauses(network: nn.Module) -> None:
    """Have a network pause before each of its modules that has a matrix."""
    for module in network.modules():
        if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
            module.register_forward_pre_hook(lambda module, inputs: pause())


@attrs.frozen
class PassMemory:
    """An upper bound on the memory of a pass. The tests hold it against what networks take."""

    token_bytes: int
    pair_bytes: int  # For each two tokens of one item.

    @classmethod
    def of(cls, network: nn.Module, config: Any) -> PassMemory:
        matrices = [
            weight
            for module in network.modules()
            if not isinstance(module, nn.Embedding)
            for weight in module.parameters(recurse=False)
            if weight.ndim > 1
        ]
        widest = max(max(weight.shape) for weight in matrices)
        token_values = 5 * widest + 12 * config.hidden_size
        pair_values = 4  # For masks. Fused attention never holds all of its scores.
        if choose_attention(network) != "sdpa" or hasattr(config, "relative_attention_num_buckets"):
            pair_values += 8 + 6 * config.num_attention_heads
        if getattr(config, "relative_attention", False):  # DeBERTa also scores each distance.
            token_values += 4 * config.num_attention_heads * config.max_position_embeddings
        return cls(VALUE_BYTES * token_values, VALUE_BYTES * pair_values)

    def count_bytes(self, num_tokens: int, longest: int) -> int:
        return num_tokens * (self.token_bytes + self.pair_bytes * min(num_tokens, longest))


def choose_attention(network: nn.Module) -> str:
    """Return the library's name for PyTorch's fused attention, or else that for the plain one."""
    return "sdpa" if getattr(network, "_supports_sdpa", False) else "eager"
