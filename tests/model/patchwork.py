"""A model whose layers come from different families, so that no two have the same shapes."""

import attrs
import torch
import transformers

from tests.families import FAMILIES, SHAPE, randomized
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._sources._formats import FLOAT32
from triolet.model._spec.families import describe

# Each layer's family, and how it differs from that family's usual test checkpoint.
LAYERS = [
    ("qwen2", {"num_attention_heads": 6, "num_key_value_heads": 1, "rms_norm_eps": 0.3}),
    ("gemma3", {"head_dim": 80, "intermediate_size": 130, "num_attention_heads": 2}),
    ("mistral", {"num_attention_heads": 3, "num_key_value_heads": 3, "intermediate_size": 20}),
    ("qwen3", {"rms_norm_eps": 0.1, "attention_bias": True}),
]


class MemorySource:
    """Serves tensors from a dictionary, in place of files."""

    def __init__(self, tensors):
        self.tensors = tensors

    def read(self, name, start=0, stop=None):
        return self.tensors[name][start:stop].numpy().copy()

    def format_of(self, name):
        return FLOAT32


class Skip(torch.nn.Module):
    def forward(self, hidden_states, *args, **kwargs):
        return hidden_states


def make_patchwork():
    """Return the checkpoint, and a function that computes its logits with ``transformers``."""
    layers, tensors, models = [], {}, []
    for number, (family, changes) in enumerate(LAYERS):
        model_type, extra = FAMILIES[family]
        values = SHAPE | extra | changes | {"num_hidden_layers": len(LAYERS)}
        if "layer_types" in values:
            values["layer_types"] = ["sliding_attention"] * (len(LAYERS) - 1) + ["full_attention"]
        config = transformers.AutoConfig.for_model(model_type, **values)
        model = randomized(transformers.AutoModelForCausalLM.from_config(config))
        for other in set(range(len(LAYERS))) - {number}:
            model.model.layers[other] = Skip()
        architecture = describe(config.to_dict())
        layers.append(architecture.layers[number])
        tensors |= model.state_dict()  # So the last model gives the embedding and the head.
        models.append(model)
    for model in models[:-1]:
        model.model.norm = Skip()

    @torch.inference_mode()
    def reference(tokens):
        x = models[-1].model.embed_tokens(torch.tensor([tokens]))
        for model in models:
            x = model.model(inputs_embeds=x, use_cache=False).last_hidden_state
        return models[-1].lm_head(x)[0].numpy()

    checkpoint = Checkpoint(
        folder=None,
        config={},
        outline=attrs.evolve(architecture, layers=tuple(layers)),
        source=MemorySource(tensors),
        end_tokens=frozenset(),
    )
    return checkpoint, reference
