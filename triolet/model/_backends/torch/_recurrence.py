"""The Gated DeltaNet, one span and one token at a time.

A layer's share of a state fills a few of the state's blocks, in float32. It is the heads'
matrices, ``[heads, key_dim, value_dim]``, followed by the convolution's last inputs,
``[taps - 1, channels]``.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from triolet._protocol import Span
from triolet.model._backends.torch._attention import to_device
from triolet.model._backends.torch._sizes import count_state_values
from triolet.model._backends.torch._weights import Weights
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import DeltaNet


def place_layers(model: Architecture, block_bytes: int) -> dict[DeltaNet, slice]:
    """Say which of a state's blocks each recurrent layer has."""
    nets = model.sublayers_of(DeltaNet)
    counts = (-(-4 * count_state_values(net) // block_bytes) for net in nets)
    edges = list(itertools.accumulate(counts, initial=0))
    return {net: slice(*edges[i : i + 2]) for i, net in enumerate(nets)}


def find_state_ends(model: Architecture, block_bytes: int) -> dict[int, int]:
    """Return the byte at which each layer's share of a state ends, by its last block."""
    return {
        place.stop - 1: (4 * count_state_values(net) - 1) % block_bytes + 1
        for net, place in place_layers(model, block_bytes).items()
    }


class Recurrence:
    """Computes a model's recurrent layers.

    Attributes:
        places: Which of a state's blocks each layer has.
        pool: ``[blocks, floats]``, once there is one.
    """

    def __init__(self, weights: Weights, model: Architecture, block_bytes: int) -> None:
        self.places = place_layers(model, block_bytes)
        self.blocks_per_state = max((place.stop for place in self.places.values()), default=0)
        self.pool = torch.empty(0)
        self._weights = weights
        self._drafts: dict[tuple[DeltaNet, int], Tensor] = {}  # Projections, by span's index.

    def mix(self, net: DeltaNet, x: Tensor, spans: dict[int, Span]) -> Tensor:
        """Advance the states of the spans, which are given by their indices in the step."""
        projected = self._weights.linear(x, net.projection)
        sizes, results = [len(span.tokens) - span.start for span in spans.values()], []
        for (index, span), own in zip(spans.items(), torch.split(projected, sizes), strict=True):
            results.append(self._advance(net, span, own))
            if span.num_drafted:
                self._drafts[net, index] = own[-span.num_drafted :].clone()
        z = projected[:, net.num_channels : -2 * net.num_heads]
        normed = self._weights.norm(torch.cat(results), net.head_norm).flatten(1)
        return self._weights.linear((normed * functional.silu(z.float())).to(x.dtype), net.output)

    def settle(self, spans: Sequence[Span]) -> None:
        """See `Backend.settle`."""
        drafts, self._drafts = self._drafts, {}
        for (net, index), projected in drafts.items():
            if spans[index].start < len(spans[index].tokens) - spans[index].num_drafted:
                self._advance(net, spans[index], projected)

    def forget_drafts(self) -> None:
        self._drafts.clear()

    def _advance(self, net: DeltaNet, span: Span, projected: Tensor) -> Tensor:
        """Return ``[tokens, heads, value_dim]``, and store the state from before the draft."""
        assert span.state is not None
        source, target = (ids[self.places[net]] for ids in (span.state.source, span.state.target))
        state = projected.new_zeros(len(target) * self.pool.shape[1], dtype=torch.float32)
        if span.start:
            state = self.pool[to_device(source, state.device)].flatten()
        shape = torch.Size((net.num_heads, net.key_dim, net.value_dim))
        matrices = state[: shape.numel()].view(shape)
        recent = state[shape.numel() : count_state_values(net)].view(-1, net.num_channels)

        inputs = torch.cat([recent, projected[:, : net.num_channels].float()])
        q, k, v = self._convolve(net, inputs)
        b, a = projected[:, -2 * net.num_heads :].float().chunk(2, dim=1)
        rates = self._weights[net.log_rates].exp()
        decays = torch.exp(-rates * functional.softplus(a + self._weights[net.rate_biases]))
        strengths, results = b.sigmoid(), torch.empty_like(v)
        for t in range(len(projected)):
            matrices *= decays[t, :, None, None]
            correction = strengths[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ matrices)
            matrices += k[t, :, :, None] * correction
            results[t] = (q[t, :, None] @ matrices)[:, 0]
            if t + 1 == len(projected) - span.num_drafted:
                recent[:] = inputs[t + 1 : t + net.num_taps]
                self.pool[to_device(target, state.device)] = state.view(len(target), -1)
        return results

    def _convolve(self, net: DeltaNet, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries, keys and values, each ``[tokens, heads, dim]``."""
        windows = inputs.unfold(0, net.num_taps, 1)  # [tokens, channels, taps]
        mixed = functional.silu((windows * self._weights[net.convolution][:, 0]).sum(-1))
        width = 2 * net.num_key_heads * net.key_dim
        heads = mixed[:, :width].view(len(mixed), -1, net.key_dim)
        heads = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        times, axis = net.num_heads // net.num_key_heads, 1 if net.key_heads_take_turns else 2
        q, k = (torch.stack([each] * times, axis).flatten(1, 2) for each in heads.chunk(2, dim=1))
        return q * net.key_dim**-0.5, k, mixed[:, width:].view(len(mixed), -1, net.value_dim)
