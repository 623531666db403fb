"""The vocabulary in which families are written. With no options, these functions make Llama."""

from triolet.model._spec._builders._feed_forwards import experts, gated_mlp, read_activation
from triolet.model._spec._builders._mixers import (
    attention,
    delta_net,
    read_rope,
    sliding_layers,
    special_layers,
)
from triolet.model._spec._builders._parts import ByLayer, linear, rms_norm
from triolet.model._spec._builders._stack import decoder, text_part

__all__ = [
    "ByLayer",
    "attention",
    "decoder",
    "delta_net",
    "experts",
    "gated_mlp",
    "linear",
    "read_activation",
    "read_rope",
    "rms_norm",
    "sliding_layers",
    "special_layers",
    "text_part",
]
