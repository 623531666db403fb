"""Turns the entries of a checkpoint's files into the tensors that an `Architecture` names."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from triolet.model._sources._files import unreadable
from triolet.model._sources.safetensors import _experts
from triolet.model._sources.safetensors._scaled import FP8, open_fp8, open_mxfp4
from triolet.model._sources.safetensors._tensor import Entry, Tensor

# Families and releases have had several names for the parts of a mixture of experts.
_SYNONYMS = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.mlp\.router(\.layer)?\.": ".mlp.gate.",
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+\.weight)")
_ALL_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_bias|_blocks)?")
_NUM_AXES = {"_bias": 2, None: 3, "_blocks": 4}  # By that suffix. The first axis is the expert.


def usual_name(name: str) -> str:
    """Return what a model of text alone calls the tensor.

    A model that was saved without its head has no prefix. One that was saved beside a vision
    tower has ``language_model`` before or after ``model``, by the release that saved it, or
    else ``text_model``.
    """
    bare = re.sub(r"^(model\.|language_model\.|text_model\.)*", "", name)
    for pattern, replacement in _SYNONYMS.items():
        bare = re.sub(pattern, replacement, bare)
    return bare if bare.startswith("lm_head.") else f"model.{bare}"


def translate(entries: Mapping[str, Entry], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Join values to their scales and experts to each other, given entries by their usual names."""
    tensors, experts = dict[str, Tensor](), dict[str, dict[int, Tensor]]()
    scales = {name: own for name in entries if (own := _find_scales(name, entries))}
    for name in entries.keys() - scales.values():
        entry, of_all = entries[name], _ALL_EXPERTS.fullmatch(name)
        if name not in scales:
            tensor = entry.open(2 if of_all else 1)
        elif entry.dtype == FP8.name:
            tensor = open_fp8(entry, entries[scales[name]], config)
        else:
            tensor = open_mxfp4(entry, entries[scales[name]])
        if of_all and len(entry.shape) == _NUM_AXES[of_all[3]] and entry.shape[0]:
            is_gpt_oss = config.get("model_type") == "gpt_oss"
            tensors.update(_separate(of_all, tensor, entry.shape[0], is_gpt_oss))
        elif of_one := _ONE_EXPERT.fullmatch(name):
            experts.setdefault(f"{of_one[1]}.{of_one[3]}", {})[int(of_one[2])] = tensor
        else:
            tensors[name] = tensor
    for name, numbered in experts.items():
        if (missing := next(n for n in itertools.count() if n not in numbered)) < len(numbered):
            raise unreadable(numbered[max(numbered)].path, f"{name} lacks expert {missing}")
        tensors[name] = _experts.stack([numbered[number] for number in sorted(numbered)])
    return tensors


def _find_scales(name: str, entries: Mapping[str, Entry]) -> str | None:
    candidates = []
    if entries[name].dtype == FP8.name and len(entries[name].shape) > 1:
        candidates = [f"{name}_scale_inv", f"{name}_scale"]  # Values are multiplied by either.
    elif name.endswith("_blocks"):
        candidates = [f"{name.removesuffix('_blocks')}_scales"]
    return next((each for each in candidates if each in entries), None)


def _separate(
    name: re.Match[str], tensor: Tensor, num_experts: int, is_gpt_oss: bool
) -> Iterator[tuple[str, Tensor]]:
    module, projection, suffix = name.groups()
    kind = "bias" if suffix == "_bias" else "weight"
    if is_gpt_oss and not suffix:
        tensor = _experts.transpose(tensor, num_experts)
    if projection == "down_proj":
        yield f"{module}.down_proj.{kind}", tensor
    else:
        gate, up = _experts.split(tensor, num_experts, by_turns=is_gpt_oss)
        yield f"{module}.gate_proj.{kind}", gate
        yield f"{module}.up_proj.{kind}", up
