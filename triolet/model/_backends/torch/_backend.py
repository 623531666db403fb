"""The reference back end: the forward pass in plain PyTorch, on any device."""

from __future__ import annotations

import contextlib
import mmap
import traceback
from collections.abc import Callable, Sequence
from typing import assert_never

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from triolet._protocol import BLOCK_TOKENS, BrokenModelError, Span, Step
from triolet.model._backends._backend import LOGITS_MULTIPLE, MAX_STEP_DRAWS, MAX_STEP_TOKENS, Pool
from triolet.model._backends._pool import HostPool, round_up
from triolet.model._backends._provider import Compute
from triolet.model._backends.torch._device_memory import DeviceBudget, DevicePool, too_little_memory
from triolet.model._sampling._host import HostSampler
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._spec._layers import Attention, GatedMlp, Linear, RmsNorm, Rope, Sublayer

_PAGE_TOKENS = 256  # Attention reads this many positions at a time, whatever the context.
_LIBRARY_BYTES = 96 << 20  # What the allocator and the BLAS library keep for themselves.


class TorchBackend:
    """Computes a step one layer at a time, and attention one span at a time."""

    name = "torch"
    max_step_tokens, max_step_draws = MAX_STEP_TOKENS, MAX_STEP_DRAWS

    def __init__(
        self, checkpoint: Checkpoint, compute: Compute, check_cancelled: Callable[[], None]
    ) -> None:
        self.architecture = model = checkpoint.architecture
        self.sampler = HostSampler(model.vocab_size)
        self.device = torch.device("cuda:0" if compute.device == "cuda" else compute.device)
        self.dtype: torch.dtype = getattr(torch, compute.dtype)
        torch.set_num_threads(compute.num_threads)
        self.budget: DeviceBudget | None = None
        if self.device.type == "cuda":
            self.budget = DeviceBudget(self.device, compute.gpu_memory_budget)
        try:
            self.weights = self._load(checkpoint, check_cancelled)
            if self.budget is not None:  # Or a first step would run out, with a less helpful error.
                self.budget.count_blocks(1, self._temporary_bytes())
        except BaseException as error:
            self.weights = {}
            if self.budget is not None:
                traceback.clear_frames(error.__traceback__)  # They hold what has been loaded.
                self.budget.close()
            if isinstance(error, torch.OutOfMemoryError):
                raise too_little_memory("the model") from None
            raise
        self.frequencies = {
            rope: torch.tensor(rope.frequencies, dtype=torch.float32, device=self.device)
            for rope in {attention.rope for attention in model.attentions}
        }
        width = round_up(model.vocab_size, LOGITS_MULTIPLE)
        self._logits = torch.ones(MAX_STEP_DRAWS, width, device="cpu", dtype=torch.float32)
        self._kv: dict[Attention, Tensor] = {}

        self.description = f"torch back end, {compute.dtype}, {compute.device}"
        self.weight_bytes = sum(weight.nbytes for weight in self.weights.values())
        block_values = sum(_block_shape(attention).numel() for attention in model.attentions)
        self.block_bytes = round_up(block_values * self.dtype.itemsize, mmap.PAGESIZE)
        self.transient_bytes = _LIBRARY_BYTES
        if self.device.type == "cpu":
            self.transient_bytes += self._temporary_bytes()

    @property
    def max_blocks(self) -> int | None:
        if self.budget is None:
            return None
        return self.budget.count_blocks(self.block_bytes, self._temporary_bytes())

    def _load(
        self, checkpoint: Checkpoint, check_cancelled: Callable[[], None]
    ) -> dict[object, Tensor]:
        weights: dict[object, Tensor] = {}
        for norm in self.architecture.norms:
            weights[norm] = torch.from_numpy(checkpoint.read_norm(norm)).to(self.device)
        for linear in self.architecture.linears:
            weight = torch.empty(
                linear.outputs, linear.inputs, device=self.device, dtype=self.dtype
            )
            for first, piece in checkpoint.read_weight(linear):
                check_cancelled()
                weight[first : first + len(piece)] = torch.from_numpy(piece)
            weights[linear] = weight
            if linear.bias:
                weights[linear, "bias"] = torch.from_numpy(checkpoint.read_bias(linear)).to(weight)
        return weights

    def _temporary_bytes(self) -> int:
        """Return a bound on the tensors that are alive at once in a step, were all float32."""
        model = self.architecture
        row = 6 * model.hidden_size + max(
            _temporary_values(layer.mixer) + _temporary_values(layer.feed_forward)
            for layer in model.layers
        )
        return 4 * (MAX_STEP_TOKENS * row + MAX_STEP_DRAWS * model.vocab_size)

    def allocate(self, num_blocks: int) -> Pool:
        pool: HostPool | DevicePool
        if self.device.type == "cpu":
            pool = HostPool(num_blocks, self.block_bytes)
        else:
            pool = DevicePool(num_blocks, self.block_bytes, self.device)
        self._kv = self.view_blocks(torch.as_tensor(pool.blocks))
        return pool

    def view_blocks(self, blocks: Tensor) -> dict[Attention, Tensor]:
        """See a pool as each layer's ``[blocks, keys or values, positions, KV heads, dim]``."""
        values, views, start = blocks.view(self.dtype), {}, 0
        for attention in self.architecture.attentions:
            shape = _block_shape(attention)
            views[attention] = values[:, start : start + shape.numel()].view(len(blocks), *shape)
            start += shape.numel()
        return views

    def check_usable(self) -> None:
        """After some errors, such as an illegal address, CUDA refuses all work from the process."""
        if self.device.type != "cuda":
            return
        with contextlib.suppress(RuntimeError):  # Other errors are reported once, and then gone.
            torch.cuda.synchronize(self.device)
        try:
            torch.cuda.synchronize(self.device)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise BrokenModelError(f"{self.device} refuses all work ({cause})") from error

    def close(self) -> None:
        self.weights.clear()
        self._kv, self._logits = {}, torch.empty(0)
        if self.budget is not None:
            self.budget.close()

    @torch.inference_mode()
    def forward(self, step: Step) -> NDArray[np.float32]:
        model = self.architecture
        embedding = self.weights[model.embedding]
        states = {  # Of the spans that are still here, by index: [tokens, hidden_size].
            i: embedding[self._ids(span.tokens[span.start :])] * model.embedding_scale
            for i, span in enumerate(step.spans)
            if span.start < len(span.tokens)
        }
        for layer in model.layers:
            states = {i: state for i, state in states.items() if not step.left[i]}
            if not states:
                break
            spans = [step.spans[i] for i in states]
            x = torch.cat(list(states.values()))
            x = x + self._update(layer.mixer, x, spans)
            x = x + self._update(layer.feed_forward, x, spans)
            sizes = [len(state) for state in states.values()]
            states = dict(zip(states, torch.split(x, sizes), strict=True))

        ends = np.cumsum([span.num_draws for span in step.spans]).tolist()
        draws = {i: step.spans[i].num_draws for i in states if step.spans[i].num_draws}
        if draws:
            x = torch.cat([states[i][-count:] for i, count in draws.items()])
            logits = self.linear(self._norm(x, model.final_norm), model.head)
            for i, rows in zip(draws, torch.split(logits, list(draws.values())), strict=True):
                self._logits[ends[i] - len(rows) : ends[i], : model.vocab_size] = rows
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # Only now may the blocks go to someone else.
        return self._logits.numpy()[: ends[-1]]

    def _update(self, sublayer: Sublayer, x: Tensor, spans: Sequence[Span]) -> Tensor:
        """Return what a sublayer adds to the residual stream *x*."""
        x = self._norm(x, sublayer.input_norm)
        match sublayer:
            case Attention():
                x = self._attention(sublayer, x, spans)
            case GatedMlp():
                x = self._gated_mlp(sublayer, x)
            case _:
                assert_never(sublayer)
        return self._norm(x, sublayer.output_norm)

    def _gated_mlp(self, mlp: GatedMlp, x: Tensor) -> Tensor:
        gate, up = self.linear(x, mlp.gate_up).chunk(2, dim=-1)
        if mlp.activation == "gelu":
            gate = functional.gelu(gate, approximate="tanh")
        else:
            gate = functional.silu(gate)
        return self.linear(gate * up, mlp.down)

    def _attention(self, attention: Attention, x: Tensor, spans: Sequence[Span]) -> Tensor:
        qkv = self.linear(x, attention.qkv).view(len(x), -1, attention.head_dim)
        heads = [attention.num_heads, attention.num_kv_heads, attention.num_kv_heads]
        q, k, v = torch.split(qkv, heads, dim=1)
        # Earlier positions weigh a value by zero, which would not hide NaN or infinity. So such a
        # value is stored as zeros under a key of NaN, which only later positions see.
        is_spoiled = ~v.isfinite().all(-1, keepdim=True)
        k.masked_fill_(is_spoiled, torch.nan)
        v.masked_fill_(is_spoiled, 0)
        sizes = [len(span.tokens) - span.start for span in spans]
        pieces = zip(spans, *(torch.split(each, sizes) for each in (q, k, v)), strict=True)
        attended = torch.cat([self._attend(attention, *piece) for piece in pieces])
        return self.linear(attended, attention.output)

    def _attend(self, attention: Attention, span: Span, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store one span's new keys and values, then attend over all that it has."""
        kv, window = self._kv[attention], attention.window or len(span.tokens)
        positions = torch.arange(len(span.tokens), device=self.device)
        blocks, slots = self._ids(span.blocks)[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
        new = positions[span.start :]
        q_norm, k_norm = attention.head_norms or (None, None)
        k = self._rotate(self._norm(k, k_norm), new, attention.rope)
        kv[blocks[new], 0, slots[new]] = k.to(self.dtype)
        kv[blocks[new], 1, slots[new]] = v

        q = self._rotate(self._norm(q, q_norm), new, attention.rope) * attention.scale
        q = q.view(len(q), attention.num_kv_heads, attention.group_size, attention.head_dim)
        attended = torch.zeros_like(q)
        # The log of the softmax's denominator. It starts finite, since a page may be out of sight.
        log_total = torch.full_like(q[..., :1], -1e30)
        for page in torch.split(positions[max(0, span.start - window + 1) :], _PAGE_TOKENS):
            k, v = kv[blocks[page], :, slots[page]].float().unbind(1)  # [page, KV heads, dim]
            scores = torch.einsum("thgd,phd->thgp", q, k)
            ages = new[:, None, None, None] - page
            scores.masked_fill_((ages < 0) | (ages >= window), -torch.inf)
            before, log_total = log_total, log_total.logaddexp(scores.logsumexp(-1, keepdim=True))
            attended *= (before - log_total).exp()
            attended += torch.einsum("thgp,phd->thgd", scores.sub_(log_total).exp_(), v)
        return attended.flatten(1).to(self.dtype)

    def _rotate(self, x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
        angles = positions[:, None, None] * self.frequencies[rope]  # [tokens, 1, pairs]
        cos, sin, pairs = angles.cos() * rope.scale, angles.sin() * rope.scale, angles.shape[-1]
        a, b, rest = torch.split(x.float(), [pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

    def _norm(self, x: Tensor, norm: RmsNorm | None) -> Tensor:
        if norm is None:
            return x
        normed = functional.rms_norm(x.float(), [norm.size], self.weights[norm], norm.epsilon)
        return normed.to(x.dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return functional.linear(x, self.weights[linear], self.weights.get((linear, "bias")))

    def _ids(self, ids: Sequence[int]) -> Tensor:
        return torch.tensor(np.asarray(ids), dtype=torch.int64, device=self.device)


def _block_shape(attention: Attention) -> torch.Size:
    return torch.Size((2, BLOCK_TOKENS, attention.num_kv_heads, attention.head_dim))


def _temporary_values(sublayer: Sublayer) -> int:
    """Return a bound on the values that a sublayer holds at once for each token."""
    match sublayer:
        case Attention():
            return sublayer.num_heads * (3 * _PAGE_TOKENS + 12 * sublayer.head_dim)
        case GatedMlp():
            return 4 * sublayer.size
        case _:
            assert_never(sublayer)
