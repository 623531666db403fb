"""The sublayers that work on each position alone.

Rows are sorted by expert on the device. Only where PyTorch has no kernel for a grouped product, as
on older GPUs, does it read the groups' sizes back.
"""

from __future__ import annotations

from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from triolet.model._backends.torch._weights import Weights
from triolet.model._spec._architecture import LayerEmbeddings
from triolet.model._spec._layers import Activation, ClampedSwish, Experts, GatedMlp, LayerEmbedding
from triolet.model._spec._weights import Linear


def gated_mlp(weights: Weights, mlp: GatedMlp, x: Tensor) -> Tensor:
    gate, up = weights.linear(x, mlp.gate_up).chunk(2, dim=-1)
    return weights.linear(activate(gate, up, mlp.activation), mlp.down)


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    match activation:
        case "silu":
            return functional.silu(gate) * up
        case "gelu":
            return functional.gelu(gate, approximate="tanh") * up
        case ClampedSwish(slope=slope, limit=limit):
            gate = gate.clamp(max=limit)
            return gate * torch.sigmoid(slope * gate) * (up.clamp(-limit, limit) + 1)
        case _:
            assert_never(activation)


def mixture(weights: Weights, experts: Experts, x: Tensor, stream: Tensor) -> Tensor:
    """The router reads *x*, and the experts read the residual *stream* through their own norms."""
    scores, routed = weights.linear(x, experts.router).float(), experts.routed
    shares, chosen = route(weights, experts, scores)
    # Each pair of a token and one of its experts gets a row, and the rows are sorted by expert.
    owners, pairs = chosen.flatten().sort(stable=True)
    rows = weights.norm(stream, routed.input_norm)[pairs // experts.num_chosen]
    gate, up = _grouped(weights, routed.gate_up, rows, owners).chunk(2, dim=-1)
    rows = _grouped(weights, routed.down, activate(gate, up, routed.activation), owners)
    results = rows[pairs.argsort()].view(*chosen.shape, -1)  # [tokens, chosen, hidden_size]
    total = weights.norm((results * shares[..., None]).sum(1).to(x.dtype), routed.output_norm)
    if (shared := experts.shared) is None:
        return total
    result = gated_mlp(weights, shared, weights.norm(stream, shared.input_norm))
    result = weights.norm(result, shared.output_norm)
    return total + (
        result * scores[:, -1:].sigmoid().to(x.dtype) if experts.weighs_shared else result
    )


def route(weights: Weights, experts: Experts, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and the numbers of each token's experts, both ``[tokens, chosen]``."""
    shares, chosen = scores[:, : experts.num_experts].softmax(-1).topk(experts.num_chosen)
    if experts.normalizes:
        shares = shares / shares.sum(-1, keepdim=True)
    if experts.expert_scales:
        shares = shares * weights[experts.expert_scales][chosen]
    return shares, chosen


def _grouped(weights: Weights, linear: Linear, rows: Tensor, owners: Tensor) -> Tensor:
    """Multiply each row by the matrix of the expert that owns it. The owners are in order."""
    if linear.num_experts == 1:
        return weights.linear(rows, linear)
    matrices, numbers = weights[linear], torch.arange(linear.num_experts, device=rows.device)
    ends = torch.searchsorted(owners, numbers, right=True, out_int32=True)
    padded = functional.pad(rows, (0, matrices.shape[-1] - linear.inputs))
    products = functional.grouped_mm(padded, matrices.mT, offs=ends)
    return products + weights.biases[linear][owners] if linear.bias else products


def embed_for_layers(weights: Weights, extra: LayerEmbeddings, tokens: Tensor, x: Tensor) -> Tensor:
    """Return the embeddings for all layers, given the tokens and their ordinary embeddings."""
    projected = weights.linear(x, extra.projection).view(len(x), -1, extra.norm.size)
    looked_up = weights[extra.table].index_select(0, tokens) * extra.table_scale
    return weights.norm(projected, extra.norm).flatten(1) + looked_up


def layer_embedding(
    weights: Weights, sublayer: LayerEmbedding, x: Tensor, embeddings: Tensor
) -> Tensor:
    own = embeddings[:, sublayer.start : sublayer.start + sublayer.size]
    gated = activate(weights.linear(x, sublayer.gate), own, sublayer.activation)
    return weights.linear(gated, sublayer.down)
