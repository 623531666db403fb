"""Describes the sublayers that move information between positions."""

from __future__ import annotations

from triolet._errors import StartupError
from triolet.model._spec._builders._parts import ByLayer, linear, rms_norm
from triolet.model._spec._config import Config
from triolet.model._spec._layers import Attention, DeltaNet, QueryGrowth, Rope
from triolet.model._spec._rope import make_rope
from triolet.model._spec._weights import Parameter, RmsNorm


def attention(
    config: Config,
    *,
    slides: ByLayer[bool] = lambda number: False,
    rope: ByLayer[Rope] | None = None,
    scale: float | None = None,
    query_growth: QueryGrowth | None = None,
    qkv_bias: bool = False,
    output_bias: bool = False,
    fused: bool = False,
    gated: bool = False,
    sinks: bool = False,
    head_norms: bool = False,
    output_norm: str | None = None,
    norm_offset: float = 0,
) -> ByLayer[Attention]:
    """Describe each layer's attention.

    Args:
        slides: Whether a layer sees only the config's ``sliding_window``.
        rope: A layer's rotary positions, if they are not those of `read_rope`.
        scale: What scores are multiplied by, if it is not ``head_dim ** -0.5``.
        fused: Whether queries, keys and values are stored as one matrix.
        head_norms: Whether each head's queries and keys are normed.
        output_norm: The name of the norm that the result goes through, if there is one.
    """
    hidden_size, num_heads = config.count("hidden_size"), config.count("num_attention_heads")
    num_kv_heads, head_dim = config.count("num_key_value_heads", num_heads), _head_dim(config)
    if num_heads % num_kv_heads or head_dim % 2:
        raise ValueError(
            f"{num_heads} heads of size {head_dim} can't share {num_kv_heads} rotary KV heads"
        )
    queries, keys = num_heads * head_dim, num_kv_heads * head_dim
    parts = {"q_proj": 2 * queries if gated else queries, "k_proj": keys, "v_proj": keys}
    if fused:
        parts = {"qkv_proj": sum(parts.values())}

    def describe(number: int) -> Attention:
        def norm(name: str, size: int = hidden_size) -> RmsNorm:
            return rms_norm(config, f"model.layers.{number}.{name}", size, norm_offset)

        module = f"model.layers.{number}.self_attn"
        return Attention(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5 if scale is None else scale,
            window=config.count("sliding_window") if slides(number) else None,
            rope=rope(number) if rope else read_rope(config),
            input_norm=norm("input_layernorm"),
            qkv=linear(module, parts, hidden_size, qkv_bias),
            output=linear(module, {"o_proj": hidden_size}, queries, output_bias),
            output_norm=norm(output_norm) if output_norm else None,
            query_norm=norm("self_attn.q_norm", head_dim) if head_norms else None,
            key_norm=norm("self_attn.k_norm", head_dim) if head_norms else None,
            query_growth=query_growth,
            is_gated=gated,
            sinks=Parameter(f"{module}.sinks", (num_heads,)) if sinks else None,
        )

    return describe


def delta_net(config: Config, *, norm_offset: float = 0) -> ByLayer[DeltaNet]:
    """Describe each layer's Gated DeltaNet. The offset does not apply to the norm of its heads."""
    hidden_size, num_taps = config.count("hidden_size"), config.count("linear_conv_kernel_dim")
    num_heads, value_dim = map(config.count, ("linear_num_value_heads", "linear_value_head_dim"))
    num_key_heads, key_dim = map(config.count, ("linear_num_key_heads", "linear_key_head_dim"))
    if num_heads % num_key_heads:
        raise ValueError(f"{num_heads} value heads can't share {num_key_heads} key heads")
    if (activation := config.values.get("hidden_act", "silu")) != "silu":
        raise StartupError(f"the activation {activation!r} is not supported; choose another model")
    values = num_heads * value_dim
    channels = 2 * num_key_heads * key_dim + values
    sizes = {"qkv": channels, "z": values, "b": num_heads, "a": num_heads}
    parts = {f"in_proj_{name}": size for name, size in sizes.items()}

    def describe(number: int) -> DeltaNet:
        layer = f"model.layers.{number}"
        module = f"{layer}.linear_attn"
        return DeltaNet(
            num_heads=num_heads,
            num_key_heads=num_key_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            input_norm=rms_norm(config, f"{layer}.input_layernorm", offset=norm_offset),
            projection=linear(module, parts, hidden_size),
            convolution=Parameter(f"{module}.conv1d.weight", (channels, 1, num_taps)),
            log_rates=Parameter(f"{module}.A_log", (num_heads,)),
            rate_biases=Parameter(f"{module}.dt_bias", (num_heads,)),
            head_norm=rms_norm(config, f"{module}.norm", value_dim),
            output=linear(module, {"out_proj": hidden_size}, values),
            key_heads_take_turns=bool(config.get("linear_key_heads_take_turns")),  # As in GGUF.
        )

    return describe


def special_layers(config: Config, special: str, *, otherwise: ByLayer[bool]) -> ByLayer[bool]:
    """Read from ``layer_types`` which layers are of that type, and not plain attention.

    For older configs, *otherwise* says so.
    """
    if not (kinds := config.get("layer_types")):
        return otherwise
    for kind in kinds:
        if kind not in ("full_attention", special):
            raise StartupError(f"the layer type {kind!r} is not supported; choose another model")
    return lambda number: bool(kinds[number] == special)


def sliding_layers(config: Config, *, otherwise: ByLayer[bool]) -> ByLayer[bool]:
    return special_layers(config, "sliding_attention", otherwise=otherwise)


def read_rope(config: Config, *, may_be_partial: bool = False) -> Rope:
    """Read the rotary positions. If *may_be_partial*, they may leave a part of each head alone."""
    return make_rope(config, _head_dim(config), may_be_partial)


def _head_dim(config: Config) -> int:
    usual = config.count("hidden_size") // config.count("num_attention_heads")
    return config.count("head_dim", usual)
