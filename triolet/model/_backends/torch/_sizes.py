"""How much memory a step takes. It needs no PyTorch, so a budget can be checked before loading."""

from __future__ import annotations

from typing import assert_never

from triolet._protocol import MAX_DRAFT_ROWS
from triolet.model._backends._backend import MAX_STEP_DRAWS, MAX_STEP_TOKENS
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import (
    Attention,
    DeltaNet,
    Experts,
    GatedMlp,
    LayerEmbedding,
    Sublayer,
)

PAGE_TOKENS = 256  # Attention reads this many positions at a time, whatever the context.


def count_state_values(net: DeltaNet) -> int:
    return net.num_heads * net.key_dim * net.value_dim + (net.num_taps - 1) * net.num_channels


def temporary_bytes(model: Architecture) -> int:
    """Return a bound on the tensors that are alive at once in a step, were all float32."""
    row = 6 * model.hidden_size + max(
        sum(map(_temporary_values, layer.sublayers)) for layer in model.layers
    )
    if model.layer_embeddings:
        row += 4 * model.layer_embeddings.projection.outputs
    nets = model.sublayers_of(DeltaNet)
    drafts = MAX_DRAFT_ROWS * sum(net.projection.outputs for net in nets)
    state = 3 * max(map(count_state_values, nets), default=0)
    logits = MAX_STEP_DRAWS * model.vocab_size * (2 if model.logit_cap else 1)
    return 4 * (MAX_STEP_TOKENS * row + drafts + state + logits)


def _temporary_values(sublayer: Sublayer) -> int:
    """Return a bound on the values that a sublayer holds at once for each token."""
    match sublayer:
        case Attention():
            return sublayer.num_heads * (3 * PAGE_TOKENS + 12 * sublayer.head_dim)
        case DeltaNet():
            return (6 + sublayer.num_taps) * sublayer.projection.outputs
        case GatedMlp() | LayerEmbedding():
            return 4 * sublayer.size
        case Experts(routed=routed, shared=shared):
            one_expert = 8 * routed.size + 4 * routed.down.outputs
            own = sublayer.num_chosen * one_expert + 3 * sublayer.num_experts
            return own + (_temporary_values(shared) if shared else 0)
        case _:
            assert_never(sublayer)
