"""Names a model's tensors as GGUF does, which goes by their roles and not by their family."""

from __future__ import annotations

from collections.abc import Iterator
from typing import assert_never

import attrs

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import (
    Attention,
    DeltaNet,
    Experts,
    GatedMlp,
    LayerEmbedding,
    Sublayer,
)
from triolet.model._spec._weights import Linear, Parameter, RmsNorm

EMBEDDING, HEAD = "token_embd", "output"
JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""A file may have one tensor in place of several, with their rows one after another."""


@attrs.frozen
class Role:
    """One tensor that a file is expected to have."""

    stored: str  # Its name in the file.
    name: str | None  # Its name in the architecture. None means that it goes unused if it is there.
    shape: tuple[int, ...]  # That of one expert's share.
    num_experts: int = 1


def list_roles(model: Architecture, feed_forward_norm: str) -> Iterator[Role]:
    """List the tensors, given what the file calls the norm before a feed-forward."""
    yield from _product(model.embedding, EMBEDDING)
    if model.head != model.embedding:
        yield from _product(model.head, HEAD)
    yield from _whole(model.final_norm, "output_norm.weight")
    if extra := model.layer_embeddings:
        yield from _product(extra.table, "per_layer_token_embd")
        yield from _product(extra.projection, "per_layer_model_proj")
        yield from _whole(extra.norm, "per_layer_proj_norm.weight")
    for number, layer in enumerate(model.layers):
        roles = [role for each in layer.sublayers for role in _sublayer(each, feed_forward_norm)]
        roles += _whole(layer.scale, "layer_output_scale.weight")
        yield from (attrs.evolve(role, stored=f"blk.{number}.{role.stored}") for role in roles)


def _sublayer(sublayer: Sublayer, feed_forward_norm: str) -> Iterator[Role]:
    match sublayer:
        case Attention():
            yield from _attention(sublayer)
        case DeltaNet():
            yield from _delta_net(sublayer)
        case GatedMlp():
            yield from _mlp(sublayer, "", feed_forward_norm, "post_ffw_norm")
        case Experts():
            yield from _experts(sublayer, feed_forward_norm)
        case LayerEmbedding():
            yield from _product(sublayer.gate, "inp_gate")
            yield from _product(sublayer.down, "proj")
            yield from _whole(sublayer.output_norm, "post_norm.weight")
        case _:
            assert_never(sublayer)


def _attention(attention: Attention) -> Iterator[Role]:
    qkv, names = attention.qkv, ("attn_q", "attn_k", "attn_v")
    if attention.keys_from:  # The checkpoint may have had projections that nothing reads.
        shape = attention.num_kv_heads * attention.head_dim, qkv.inputs
        yield from (Role(f"{name}.weight", None, shape) for name in names[1:])
        yield Role("attn_k_norm.weight", None, (attention.head_dim,))
        yield from _product(qkv, names[0])
    elif len(qkv.parts) == 1:
        yield from _product(qkv, "attn_qkv")
    else:  # Where the keys' projection gives the values too, it is stored once.
        yield from _product(attrs.evolve(qkv, parts=tuple(dict.fromkeys(qkv.parts))), *names)
    yield from _product(attention.output, "attn_output")
    yield from _whole(attention.input_norm, "attn_norm.weight")
    yield from _whole(attention.query_norm, "attn_q_norm.weight")
    yield from _whole(attention.key_norm, "attn_k_norm.weight")
    yield from _whole(attention.sinks, "attn_sinks.weight")
    yield from _whole(attention.output_norm, "post_attention_norm.weight")


def _delta_net(net: DeltaNet) -> Iterator[Role]:
    yield from _product(net.projection, "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")
    yield from _product(net.output, "ssm_out")
    yield from _whole(net.input_norm, "attn_norm.weight")
    yield from _whole(net.convolution, "ssm_conv1d.weight")
    yield from _whole(net.log_rates, "ssm_a")
    yield from _whole(net.rate_biases, "ssm_dt.bias")
    yield from _whole(net.head_norm, "ssm_norm.weight")


def _experts(experts: Experts, input_norm: str) -> Iterator[Role]:
    yield from _product(experts.router, "ffn_gate_inp", "ffn_gate_inp_shexp")
    yield from _whole(experts.expert_scales, "ffn_down_exps.scale")
    yield from _whole(experts.output_norm, "post_ffw_norm.weight")
    if experts.input_norm == experts.routed.input_norm:
        yield from _mlp(experts.routed, "_exps", input_norm)
        yield from _mlp(experts.shared, "_shexp", input_norm)
    else:  # Each part has its own norms, and the shared expert is named like a dense model's MLP.
        yield from _whole(experts.input_norm, "ffn_gate_inp.scale")
        yield from _mlp(experts.routed, "_exps", "pre_ffw_norm_2", "post_ffw_norm_2")
        yield from _mlp(experts.shared, "", input_norm, "post_ffw_norm_1")


def _mlp(
    mlp: GatedMlp | None, suffix: str, input_norm: str, output_norm: str = ""
) -> Iterator[Role]:
    if mlp is not None:
        names = ["ffn_up"] if len(mlp.gate_up.parts) == 1 else ["ffn_gate", "ffn_up"]
        yield from _product(mlp.gate_up, *(name + suffix for name in names))
        yield from _product(mlp.down, f"ffn_down{suffix}")
        yield from _whole(mlp.input_norm, f"{input_norm}.weight")
        yield from _whole(mlp.output_norm, f"{output_norm}.weight")


def _product(linear: Linear, *names: str) -> Iterator[Role]:
    """Name the parts in order. There may be more names than parts."""
    for (module, outputs), name in zip(linear.parts, names, strict=False):
        shape = outputs, linear.inputs
        yield Role(f"{name}.weight", f"{module}.weight", shape, linear.num_experts)
        if linear.bias:
            yield Role(f"{name}.bias", f"{module}.bias", (outputs,), linear.num_experts)


def _whole(weight: RmsNorm | Parameter | None, stored: str) -> Iterator[Role]:
    if weight is not None:
        yield from (Role(stored, name, shape) for name, shape in weight.tensor_shapes())
