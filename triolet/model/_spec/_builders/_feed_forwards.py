"""Describes the sublayers that work on each position alone."""

from __future__ import annotations

from triolet._errors import StartupError
from triolet.model._spec._builders._parts import ByLayer, linear, rms_norm
from triolet.model._spec._config import Config
from triolet.model._spec._layers import Activation, Experts, GatedMlp
from triolet.model._spec._weights import RmsNorm

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu"}


def gated_mlp(
    config: Config,
    *,
    module: str = "mlp",
    size_key: str = "intermediate_size",
    activation: Activation | None = None,
    bias: bool = False,
    fused: bool = False,
    num_experts: int = 1,
    input_norm: str = "post_attention_layernorm",
    output_norm: str | None = None,
    norm_offset: float = 0,
) -> ByLayer[GatedMlp]:
    """Describe each layer's MLP. With *fused*, the gate and the up projection are one matrix."""
    hidden_size, size = config.count("hidden_size"), config.count(size_key)
    parts = {"gate_up_proj": 2 * size} if fused else {"gate_proj": size, "up_proj": size}
    gating = activation or read_activation(config, "hidden_act")

    def describe(number: int) -> GatedMlp:
        def norm(name: str) -> RmsNorm:
            return rms_norm(config, f"model.layers.{number}.{name}", offset=norm_offset)

        parent = f"model.layers.{number}.{module}"
        return GatedMlp(
            size=size,
            activation=gating,
            input_norm=norm(input_norm),
            gate_up=linear(parent, parts, hidden_size, bias, num_experts),
            down=linear(parent, {"down_proj": hidden_size}, size, bias, num_experts),
            output_norm=norm(output_norm) if output_norm else None,
        )

    return describe


def experts(
    config: Config,
    *,
    module: str = "mlp.experts",
    size_key: str = "intermediate_size",
    chosen_key: str = "num_experts_per_tok",
    normalizes: bool = True,
    activation: Activation | None = None,
    bias: bool = False,
    shared: ByLayer[GatedMlp] | None = None,
    input_norm: str = "post_attention_layernorm",
    sum_norm: str | None = None,
    norm_offset: float = 0,
) -> ByLayer[Experts]:
    """Describe each layer's mixture of experts. The router also weighs a *shared* expert."""
    count_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    num_experts, num_chosen = config.count(count_key), config.count(chosen_key)
    if num_chosen > num_experts:
        raise ValueError(f"a token can't have {num_chosen} of {num_experts} experts")
    scores = {"gate": num_experts} | ({"shared_expert_gate": 1} if shared else {})
    routed = gated_mlp(
        config,
        module=module,
        size_key=size_key,
        activation=activation,
        bias=bias,
        num_experts=num_experts,
        input_norm=input_norm,
        output_norm=sum_norm,
        norm_offset=norm_offset,
    )

    def describe(number: int) -> Experts:
        mlp = routed(number)
        return Experts(
            input_norm=mlp.input_norm,
            router=linear(f"model.layers.{number}.mlp", scores, mlp.gate_up.inputs, bias),
            num_chosen=num_chosen,
            normalizes=normalizes,
            routed=mlp,
            shared=shared(number) if shared else None,
        )

    return describe


def read_activation(config: Config, key: str) -> Activation:
    if (name := config.values.get(key, "silu")) not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported; choose another model")
    return _ACTIVATIONS[name]
