"""The reference back end: the forward pass in plain PyTorch, on any device."""

from __future__ import annotations

import mmap
import traceback
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from triolet._errors import StartupError
from triolet._protocol import BLOCK_TOKENS, Span, Step
from triolet.model._backends._backend import LOGITS_MULTIPLE, MAX_STEP_DRAWS, MAX_STEP_TOKENS, Pool
from triolet.model._backends._device_memory import DeviceBudget, DevicePool, too_little_memory
from triolet.model._backends._pool import HostPool, round_up
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._spec._architecture import Layer, Linear, Rope

_PAGE_TOKENS = 256  # Attention reads this many positions at a time, whatever the context.
_LIBRARY_BYTES = 96 << 20  # What the allocator and the BLAS library keep for themselves.


class TorchBackend:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str,
        dtype: str,
        threads: int,
        gpu_memory_budget: int | None,
        check_cancelled: Callable[[], None],
    ) -> None:
        self.architecture = model = checkpoint.architecture
        self.device = _open_device(device)
        self.dtype: torch.dtype = getattr(torch, dtype)
        torch.set_num_threads(threads)
        self.budget = None if device == "cpu" else DeviceBudget(self.device, gpu_memory_budget)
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
            for rope in {layer.rope for layer in model.layers}
        }
        width = round_up(model.vocab_size, LOGITS_MULTIPLE)
        self._logits = torch.ones(MAX_STEP_DRAWS, width, device="cpu", dtype=torch.float32)
        self._kv = torch.empty(0)  # [blocks, layers, keys or values, positions, KV heads, head_dim]
        self._block_shape = (len(model.layers), 2, BLOCK_TOKENS, model.num_kv_heads, model.head_dim)

        self.description = f"torch back end, {dtype}, {device}"
        self.weight_bytes = sum(weight.nbytes for weight in self.weights.values())
        block_bytes = torch.Size(self._block_shape).numel() * self.dtype.itemsize
        self.block_bytes = round_up(block_bytes, mmap.PAGESIZE)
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
        for name in self.architecture.norm_sizes:
            weights[name] = torch.from_numpy(checkpoint.read_norm(name)).to(self.device)
        for linear in dict.fromkeys((self.architecture.embedding, *self.architecture.linears)):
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
        """A bound on the tensors that are alive at once in a step, were all of them float32."""
        model = self.architecture
        attention = model.num_heads * (3 * _PAGE_TOKENS + 12 * model.head_dim)
        row = 6 * model.hidden_size + 4 * model.mlp_size + attention
        return 4 * (MAX_STEP_TOKENS * row + MAX_STEP_DRAWS * model.vocab_size)

    def allocate(self, num_blocks: int) -> Pool:
        pool: HostPool | DevicePool
        if self.device.type == "cpu":
            pool = HostPool(num_blocks, self.block_bytes)
        else:
            pool = DevicePool(num_blocks, self.block_bytes, self.device)
        self._kv = self.view_blocks(torch.as_tensor(pool.blocks))
        return pool

    def view_blocks(self, blocks: Tensor) -> Tensor:
        """See a pool's bytes in the shape of `_kv`."""
        used = torch.Size(self._block_shape).numel()
        return blocks.view(self.dtype)[:, :used].view(len(blocks), *self._block_shape)

    def close(self) -> None:
        self.weights.clear()
        self._kv = self._logits = torch.empty(0)
        if self.budget is not None:
            self.budget.close()

    @torch.inference_mode()
    def forward(self, step: Step) -> NDArray[np.float32]:
        model = self.architecture
        embedding = self.weights[model.embedding]
        states = {  # Of the spans that are still here, by index: [tokens, hidden_size].
            i: embedding[self._ids(span.tokens[span.start :])] * model.embedding_scale
            for i, span in enumerate(step.spans)
        }
        for number, layer in enumerate(model.layers):
            states = {i: state for i, state in states.items() if not step.left[i]}
            if not states:
                break
            spans = [step.spans[i] for i in states]
            x = self._layer(number, layer, torch.cat(list(states.values())), spans)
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

    def _layer(self, number: int, layer: Layer, x: Tensor, spans: Sequence[Span]) -> Tensor:
        qkv = self.linear(self._norm(x, layer.attention_norm), layer.qkv)
        qkv = qkv.view(len(x), -1, self.architecture.head_dim)
        pieces = torch.split(qkv, [len(span.tokens) - span.start for span in spans])
        attended = [self._attend(number, *pair) for pair in zip(spans, pieces, strict=True)]
        after_attention, after_mlp = layer.post_norms or (None, None)
        x = x + self._norm(self.linear(torch.cat(attended), layer.output), after_attention)
        gate, up = self.linear(self._norm(x, layer.mlp_norm), layer.gate_up).chunk(2, dim=-1)
        if self.architecture.activation == "gelu":
            gate = functional.gelu(gate, approximate="tanh")
        else:
            gate = functional.silu(gate)
        return x + self._norm(self.linear(gate * up, layer.down), after_mlp)

    def _attend(self, number: int, span: Span, qkv: Tensor) -> Tensor:
        """Store one span's new keys and values, then attend over all that it has."""
        model, kv = self.architecture, self._kv[:, number]
        layer, window = model.layers[number], model.layers[number].window or len(span.tokens)
        positions = torch.arange(len(span.tokens), device=self.device)
        blocks, slots = self._ids(span.blocks)[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
        new = positions[span.start :]
        q, k, v = torch.split(qkv, [model.num_heads, model.num_kv_heads, model.num_kv_heads], dim=1)
        q_norm, k_norm = layer.head_norms or (None, None)
        kv[blocks[new], 0, slots[new]] = self._rotate(self._norm(k, k_norm), new, layer.rope).to(
            self.dtype
        )
        kv[blocks[new], 1, slots[new]] = v

        q = self._rotate(self._norm(q, q_norm), new, layer.rope) * model.attention_scale
        q = q.view(len(q), model.num_kv_heads, -1, model.head_dim)  # [tokens, KV heads, group, dim]
        attended = torch.zeros_like(q)
        # Of the softmax's denominator so far. Finite, since a token may see nothing in a page.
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

    def _norm(self, x: Tensor, name: str | None) -> Tensor:
        if name is None:
            return x
        epsilon = self.architecture.norm_epsilon
        return functional.rms_norm(x.float(), x.shape[-1:], self.weights[name], epsilon).to(x.dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return functional.linear(x, self.weights[linear], self.weights.get((linear, "bias")))

    def _ids(self, ids: Sequence[int]) -> Tensor:
        return torch.tensor(np.asarray(ids), dtype=torch.int64, device=self.device)


def _open_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise StartupError(
            f"PyTorch finds no device {name}; check the driver and that PyTorch was built for "
            "CUDA, or use --device cpu"
        )
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device
