"""Finds out whether a checkpoint can see. For one that can't, no heavy library is imported."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from triolet.model._backends._provider import Compute
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._sources._files import read_optional_json

if TYPE_CHECKING:
    from triolet.model._encoders.vision._checkpoint import TowerCheckpoint

_logger = logging.getLogger("triolet")

# For each model type whose tower we have, what the names of that tower's tensors start with.
_TOWERS = {
    "idefics3": "model.vision_model.",
    "smolvlm": "model.vision_model.",
    "qwen2_vl": "model.visual.",
    "qwen2_5_vl": "model.visual.",
    "qwen3_5": "model.visual.",
    "qwen3_5_moe": "model.visual.",
}
# A GGUF file has only the text part of a model. These architectures are published with a tower.
_GGUF_WITH_TOWER = ("gemma3", "gemma4", "mistral3", "qwen35", "qwen35moe")


def open_tower(
    checkpoint: Checkpoint, compute: Compute, max_image_tokens: int
) -> TowerCheckpoint | None:
    """Return the checkpoint's tower, or None if it is to serve only text.

    Raises:
        StartupError: If the tower is damaged, or *max_image_tokens* is too small for any image.
    """
    if max_image_tokens == 0 or not _is_made_to_see(checkpoint):
        return None
    if cause := _find_what_lacks(checkpoint):
        _logger.warning("this model serves only text, and takes no images: %s", cause)
        return None
    from triolet.model._encoders.vision._checkpoint import TowerCheckpoint

    return TowerCheckpoint(checkpoint, _read_preprocessing(checkpoint), compute, max_image_tokens)


def _is_made_to_see(checkpoint: Checkpoint) -> bool:
    if (metadata := checkpoint.gguf_metadata) is not None:
        return metadata.get("general.architecture", str) in _GGUF_WITH_TOWER
    config = checkpoint.config
    return bool(config.get("vision_config")) or config.get("model_type") in _TOWERS


def _find_what_lacks(checkpoint: Checkpoint) -> str | None:
    model_type = checkpoint.config.get("model_type")
    if checkpoint.gguf_metadata is not None:
        return "a GGUF file has no vision tower, and no mmproj file is read"
    if model_type not in _TOWERS:
        return f"the vision tower of {model_type!r} is not supported"
    if not any(name.startswith(_TOWERS[model_type]) for name in checkpoint.source.shapes):
        return "its files lack the weights of its vision tower"
    if not _read_preprocessing(checkpoint):
        return "it has no preprocessor_config.json"
    return None


def _read_preprocessing(checkpoint: Checkpoint) -> Any:
    """The library's newer releases save these settings within those of the whole processor."""
    nested = read_optional_json(checkpoint.folder / "processor_config.json").get("image_processor")
    return nested or read_optional_json(checkpoint.folder / "preprocessor_config.json")
