"""Reads what a model's sentence-transformers files say should happen before and after its network.

They list *modules*: first the network, and for embeddings then a pooling, which makes one vector
of those of all tokens, and any dense layers and normalizations. Whatever else they ask for is
refused, because leaving it out would give wrong results without a sign of it.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from triolet._errors import StartupError
from triolet.model._encoders._heads import POOLINGS, Dense, Normalize, make_activation
from triolet.model._sources._files import ModelFiles, read_json, read_optional_json
from triolet.model._sources._purpose import Purpose, list_modules

_logger = logging.getLogger("triolet")

# Older files have a switch for each pooling. Those that are on are joined in this order.
_POOLING_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_NETWORK_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_TASKS = {"embedding": "feature-extraction", "rerank": "sequence-classification"}
# Any other setting of the network is refused, unless it is empty.
_NETWORK_SETTINGS = {
    "max_seq_length",
    "do_lower_case",
    "transformer_task",
    "modality_config",
    "module_output_name",
    "unpad_inputs",
}


@attrs.frozen(kw_only=True, eq=False)
class Pipeline:
    """All that surrounds a text encoder's network."""

    max_tokens: int | None  # None leaves it to the tokenizer and the network.
    lowers_case: bool
    prompts: Mapping[str, str]
    default_prompt: str
    poolings: Sequence[str] = ()  # Their results are joined. A rerank model has none.
    pools_prompt: bool = True
    layers: Sequence[nn.Module] = ()  # They follow the pooling, or a rerank model's network.
    dimensions: int | None = None  # If only a vector's first numbers are meant to be used.


def read_pipeline(files: ModelFiles, config: Mapping[str, Any], purpose: Purpose) -> Pipeline:
    """Read the modules of the model whose ``config.json`` holds *config*.

    Raises:
        StartupError: If a file is damaged, or asks for something that is not supported.
    """
    modules = [(_kind_of(name), _check_folder(folder)) for name, folder in list_modules(files)]
    if modules and modules[0] != ("Transformer", ""):
        raise StartupError("its first module must be a Transformer, in the model's own folder")
    settings = _read_optional(files, "config_sentence_transformers.json")
    network = _read_network_settings(files, purpose) if modules else {}
    prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    default = settings.get("default_prompt_name")
    if default is not None and default not in prompts:
        raise StartupError(f"its default_prompt_name, {default!r}, is not among its prompts")
    pipeline = Pipeline(
        max_tokens=network.get("max_seq_length"),
        lowers_case=bool(network.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
    )
    if purpose == "rerank":
        if modules[1:]:
            raise StartupError(f"a rerank model with a {modules[1][0]} module is not supported")
        return attrs.evolve(pipeline, layers=[_score_activation(settings, config)])
    if not modules:
        pooling = "lasttoken" if "ForCausalLM" in str(config.get("architectures")) else "mean"
        _logger.warning("the embedding model has no modules.json; assuming %s pooling", pooling)
        return attrs.evolve(pipeline, poolings=[pooling])
    if [kind for kind, _ in modules[1:2]] != ["Pooling"]:
        raise StartupError("its second module must be a Pooling, which makes one vector of a text")
    files.fetch(name := f"{modules[1][1]}/config.json")
    pooling_settings = read_json(files.folder / name)
    return attrs.evolve(
        pipeline,
        poolings=_read_poolings(pooling_settings),
        pools_prompt=pooling_settings.get("include_prompt", True),
        layers=[_read_layer(files, *module) for module in modules[2:] if module[0] != "Dropout"],
        dimensions=settings.get("truncate_dim"),
    )


def _kind_of(class_name: str) -> str:
    """The library has moved its classes between releases, but has kept their names."""
    if not class_name.startswith("sentence_transformers."):
        raise StartupError(
            f"its module {class_name} is not part of sentence-transformers, and a checkpoint's "
            "own code is never run"
        )
    kind = class_name.rpartition(".")[2]
    if kind not in ("Transformer", "Pooling", "Dense", "Normalize", "Dropout"):
        raise StartupError(f"its module {kind} is not supported")
    return kind


def _check_folder(folder: str) -> str:
    if not re.fullmatch(r"(\w[\w.-]*)?", folder):
        raise StartupError(f"its modules.json names {folder!r}, which is not a folder beside it")
    return folder


def _read_optional(files: ModelFiles, name: str) -> dict[str, Any]:
    files.fetch(name)
    return read_optional_json(files.folder / name)


def _read_network_settings(files: ModelFiles, purpose: Purpose) -> dict[str, Any]:
    settings = next(filter(None, (_read_optional(files, name) for name in _NETWORK_FILES)), {})
    if unknown := sorted(key for key in settings.keys() - _NETWORK_SETTINGS if settings[key]):
        raise StartupError(f"its Transformer module sets {unknown[0]}, which is not supported")
    if (task := settings.get("transformer_task", _TASKS[purpose])) != _TASKS[purpose]:
        raise StartupError(f"its network is for {task}, and only {_TASKS[purpose]} is supported")
    inputs = settings.get("modality_config") or {"text": {}}
    if inputs.keys() != {"text"}:
        raise StartupError(f"it takes {', '.join(inputs)}, and only plain text is supported")
    output = inputs["text"].get("method_output_name", "logits")
    if output not in ("last_hidden_state", "logits"):
        raise StartupError(f"it uses its network's {output}, which is not supported")
    return settings


def _read_poolings(settings: Mapping[str, Any]) -> list[str]:
    switched_on = [name for name, switch in _POOLING_SWITCHES.items() if settings.get(switch)]
    names = settings.get("pooling_mode") or switched_on or "mean"
    names = [names] if isinstance(names, str) else names
    for name in set(names) - POOLINGS.keys():
        raise StartupError(f"its pooling {name!r} is not one of {', '.join(POOLINGS)}")
    return list(names)


def _read_layer(files: ModelFiles, kind: str, folder: str) -> nn.Module:
    if kind not in ("Dense", "Normalize"):
        raise StartupError(f"it has a {kind} module after its pooling, which is not supported")
    settings = _read_optional(files, f"{folder}/config.json")
    for key in "module_input_name", "module_output_name":
        if settings.get(key) not in (None, "sentence_embedding"):
            raise StartupError(f"its {kind} module has {settings[key]} as its {key}")
    if kind == "Normalize":
        return Normalize()
    if not files.fetch(name := f"{folder}/model.safetensors"):
        raise StartupError(f"it lacks {name}; weights are read only in the safetensors format")
    return Dense(settings, files.folder / name)


def _score_activation(settings: Mapping[str, Any], config: Mapping[str, Any]) -> nn.Module:
    """Each release of the library has kept its name in another place."""
    return make_activation(
        settings.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
