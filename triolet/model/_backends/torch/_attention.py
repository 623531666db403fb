"""Paged attention, one span at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from triolet._protocol import BLOCK_TOKENS, Span
from triolet.model._backends._media import axis_shifts, embedded_rows
from triolet.model._backends.torch._sizes import PAGE_TOKENS
from triolet.model._backends.torch._softmax import RunningSoftmax, quarantine
from triolet.model._backends.torch._weights import Weights
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import Attention, Rope


def count_block_values(model: Architecture) -> int:
    return sum(_block_shape(attention).numel() for attention in model.attentions)


def view_blocks(model: Architecture, values: Tensor) -> dict[Attention, Tensor]:
    """See a pool as each layer's ``[blocks, keys or values, positions, KV heads, dim]``."""
    views, start = {}, 0
    for attention in model.attentions:
        shape = _block_shape(attention)
        views[attention] = values[:, start : start + shape.numel()].view(len(values), *shape)
        start += shape.numel()
    return {each: views[each.keys_from or each] for each in model.sublayers_of(Attention)}


def to_device(ids: Sequence[int], device: torch.device) -> Tensor:
    """The copy is queued, so the host doesn't wait for the layers before it."""
    return torch.from_numpy(np.array(ids, np.int64)).to(device, non_blocking=True)


def place_embeddings(x: Tensor, spans: Iterable[Span]) -> None:
    """Overwrite the rows of *x* for which the spans bring embeddings."""
    for first, values in embedded_rows(spans, x.shape[-1]):
        x[first : first + len(values)] = torch.from_numpy(values)


def attend(
    weights: Weights, attention: Attention, x: Tensor, spans: Sequence[Span], kv: Tensor
) -> Tensor:
    """Store the spans' new keys and values in *kv*, and attend over all that each one has."""
    qkv = weights.linear(x, attention.qkv).view(len(x), -1, attention.head_dim)
    width = attention.num_heads * (1 + attention.is_gated)
    sizes, results = [len(span.tokens) - span.start for span in spans], []
    for span, own in zip(spans, torch.split(qkv, sizes), strict=True):
        positions = torch.arange(len(span.tokens), device=x.device)
        blocks = to_device(span.blocks, x.device)[positions // BLOCK_TOKENS]
        new = positions[span.start :]
        angles = _angles(weights, attention.rope, span, new)
        if attention.keys_from is None:
            keys_and_values = _keys_and_values(weights, attention, own[:, width:], angles)
            kv[blocks[new], :, new % BLOCK_TOKENS] = keys_and_values
        queries = own[:, : width : 1 + attention.is_gated]
        queries = _rotate(weights.norm(queries, attention.query_norm), angles, attention.rope)
        results.append(_read(weights, attention, queries, positions, blocks, kv))
    attended = torch.cat(results)
    if attention.is_gated:
        attended *= qkv[:, 1:width:2].flatten(1).sigmoid()
    return weights.linear(attended, attention.output)


def _keys_and_values(
    weights: Weights, attention: Attention, heads: Tensor, angles: Tensor
) -> Tensor:
    k, v = heads.chunk(2, dim=1)
    k = _rotate(weights.norm(k, attention.key_norm), angles, attention.rope).to(v.dtype)
    v = weights.norm(v, attention.value_norm)
    return torch.stack(quarantine(k, v), dim=1)


def _read(
    weights: Weights, attention: Attention, q: Tensor, positions: Tensor, blocks: Tensor, kv: Tensor
) -> Tensor:
    """Attend from the last of the *positions*, given the block that each position is in."""
    start, window = len(positions) - len(q), attention.window or len(positions)
    new = positions[start:]
    if growth := attention.query_growth:
        q *= 1 + growth.rate * (new // growth.period).log1p()[:, None, None]
    q = (q * attention.scale).view(len(q), attention.num_kv_heads, -1, attention.head_dim)
    sinks = weights[attention.sinks] if attention.sinks else None
    softmax = RunningSoftmax(q, attention.head_dim, sinks)
    for page in torch.split(positions[max(0, start - window + 1) :], PAGE_TOKENS):
        k, v = kv[blocks[page], :, page % BLOCK_TOKENS].float().unbind(1)
        ages = new[:, None] - page
        softmax.add_page(k, v, is_seen=(ages >= 0) & (ages < window))
    return softmax.attended.flatten(1).to(kv.dtype)


def _angles(weights: Weights, rope: Rope, span: Span, new: Tensor) -> Tensor:
    """Return ``[tokens, 1, pairs]``, given the positions that the span computes."""
    positions = new[:, None]
    if rope.axes and span.media:
        shifts = torch.from_numpy(axis_shifts(span)).to(new.device, non_blocking=True)
        positions = positions + shifts[:, weights.axes[rope]]
    return (positions * weights[rope])[:, None]


def _rotate(x: Tensor, angles: Tensor, rope: Rope) -> Tensor:
    cos, sin, pairs = angles.cos() * rope.scale, angles.sin() * rope.scale, angles.shape[-1]
    a, b, rest = torch.split(x.float(), [pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def _block_shape(attention: Attention) -> torch.Size:
    return torch.Size((2, BLOCK_TOKENS, attention.num_kv_heads, attention.head_dim))
