"""Outlines a model that has no family here, by asking ``transformers`` what its config means.

This module imports PyTorch and ``transformers``, so it is imported only for such a model. Only the
library's own code is run, and never any that a checkpoint brings or names.
"""

from __future__ import annotations

import copy
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers
from torch import nn
from transformers import cache_utils
from transformers.utils import logging as library_logging

from triolet._errors import StartupError
from triolet.model._spec._config import Config
from triolet.model._spec._rope import served_context

# A config may name other implementations, which the library would download from the hub and run.
PLAIN_CODE = {"attn_implementation": "eager", "experts_implementation": "eager"}

# The library has no class for the text part of these alone. We list them, since some other models
# that see let a whole prompt attend both ways, which no trial on plain tokens would show.
_ONLY_WITH_A_TOWER = frozenset(
    {"idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "llava"}
)

CANNOT_BE_BUILT = "the library can't build it from its config.json"
HAS_STATE = "it has recurrent or convolutional state, which can't be paged"
HAS_OWN_ATTENTION = "it doesn't use the library's attention interface"
SELECTS_KEYS = "it compresses or selects its keys, which can't be paged"


class RefusedModelError(StartupError):
    """The transformers back end would not compute this model correctly."""

    def __init__(self, cause: str, detail: object = None) -> None:
        self.cause = cause
        self.explained = cause if detail is None else f"{cause} ({detail})"
        super().__init__(
            f"the transformers back end can't run this model: {self.explained}; choose another "
            "model"
        )


@attrs.frozen(kw_only=True, eq=False)
class LibraryOutline:
    """The outline of a model whose layers only ``transformers`` knows."""

    model_class: Any
    config: Any  # The library's own object.
    vocab_size: int
    max_context: int
    attention_break_even: int
    num_values: int  # Of all its weights.
    num_expert_values: int  # Of the largest weight that stacks the matrices of several experts.
    width: int  # The most inputs or outputs that a matrix has, apart from the vocabulary.


def outline_model(folder: Path, values: Mapping[str, Any], context: int | None) -> LibraryOutline:
    """Outline the model whose ``config.json`` is in *folder* and holds *values*.

    This needs no weights, so most models that can't be run are refused before their download.

    Args:
        context: The context to serve, or None for the model's own.

    Raises:
        StartupError: If the library lacks the model, or it is plain that we can't page it.
    """
    check_architecture(values)
    with calling_library(CANNOT_BE_BUILT):
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
        _check_config(config)
        skeleton = _make_skeleton(copy.deepcopy(config))
        _check_layers(skeleton)
        text = skeleton.config.get_text_config(decoder=True)
        matrices = _inner_matrices(skeleton)
        return LibraryOutline(
            model_class=type(skeleton),
            config=skeleton.config,
            vocab_size=text.vocab_size,
            max_context=_read_context(text, context),
            attention_break_even=_estimate_break_even(text, matrices),
            num_values=sum(each.numel() for each in (*skeleton.parameters(), *skeleton.buffers())),
            num_expert_values=max((it.numel() for it in matrices if it.ndim == 3), default=0),
            width=max(max(each.shape) for each in matrices),
        )


def check_architecture(values: Mapping[str, Any]) -> None:
    """Raise `StartupError` unless the library has the model that a ``config.json`` describes."""
    name = str(values.get("model_type"))
    if name not in transformers.CONFIG_MAPPING:
        raise StartupError(
            f"the architecture {name!r} is not supported, either here or by transformers "
            f"{transformers.__version__}, and a checkpoint's own code is never run; upgrade "
            "transformers, or choose another model"
        )


@contextmanager
def calling_library(cause: str) -> Iterator[None]:
    """Keep the library's progress bars and advice off the terminal, and explain what it raises.

    Raises:
        RefusedModelError: With this *cause*, in place of any error that is not already ours.
    """
    verbosity = library_logging.get_verbosity()
    library_logging.set_verbosity(logging.ERROR)
    hook = library_logging.set_tqdm_hook(
        lambda make_bar, args, options: make_bar(*args, **options | {"disable": True})
    )
    try:
        yield
    except (StartupError, InterruptedError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each of hundreds of models fails in its own way.
        message = " ".join(str(error).split())[:300]
        raise RefusedModelError(cause, f"{type(error).__name__}: {message}") from None
    finally:
        library_logging.set_tqdm_hook(hook)
        library_logging.set_verbosity(verbosity)


def _check_config(config: Any) -> None:
    text = config.get_text_config(decoder=True)
    if any(getattr(each, "quantization_config", None) for each in (config, text)):
        raise RefusedModelError("the checkpoint is already quantized")
    # Of a model with an encoder, the library would load the decoder alone, without a word.
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not (is_causal or config.model_type in _ONLY_WITH_A_TOWER) or config.is_encoder_decoder:
        raise RefusedModelError("it is not a causal language model", config.model_type)


def _make_skeleton(config: Any) -> Any:
    """Build the model with weights that have shapes, but take no memory."""
    auto: Any = transformers.AutoModelForCausalLM
    if config.model_type in _ONLY_WITH_A_TOWER:
        auto = transformers.AutoModelForImageTextToText
        config.vision_config.num_hidden_layers = 0  # Steps never run it.
    with torch.device("meta"):
        return auto.from_config(config, trust_remote_code=False, **PLAIN_CODE)


def _check_layers(skeleton: Any) -> None:
    """Go by the cache that the library would make for the model, and by its code's imports."""
    kind = f"its architecture is {skeleton.config.model_type!r}"
    for layer in transformers.DynamicCache(config=skeleton.config).layers:
        if isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin):
            raise RefusedModelError(HAS_STATE, kind)
        if isinstance(layer, cache_utils.DynamicCompressedLayer):
            raise RefusedModelError(SELECTS_KEYS, kind)
    sources = {sys.modules[type(module).__module__] for module in skeleton.modules()}
    if not any(hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in sources):
        raise RefusedModelError(HAS_OWN_ATTENTION, kind)


def _read_context(text: Any, asked: int | None) -> int:
    own = getattr(text, "max_position_embeddings", None)
    longest = own or getattr(text, "max_target_positions", None) or asked
    if not longest:
        raise StartupError(
            "config.json doesn't say how long a text the model was made for; give --max-context"
        )
    return served_context(
        Config(text.to_dict(), asked).with_values(max_position_embeddings=longest)
    )


def _inner_matrices(skeleton: Any) -> list[torch.Tensor]:
    """Return the weights that tokens are multiplied by, which leaves out tables and the head."""
    head = skeleton.get_output_embeddings()
    return [
        weight
        for module in skeleton.modules()
        if module is not head and not isinstance(module, nn.Embedding)
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1
    ]


def _estimate_break_even(text: Any, matrices: list[torch.Tensor]) -> int:
    """This only sizes the chunks of a prompt, so it takes heads to fill the hidden size."""
    num_chosen = getattr(text, "num_experts_per_tok", None) or 1
    products = sum(it[0].numel() * num_chosen if it.ndim == 3 else it.numel() for it in matrices)
    return max(1, int(products // (2 * text.hidden_size * text.num_hidden_layers)))
