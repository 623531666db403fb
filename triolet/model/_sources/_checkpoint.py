"""Finds a checkpoint, and checks that its tensors are those that its config describes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet.model._sources._files import LocalFiles, ModelFiles, read_json
from triolet.model._sources._hub import HubFiles
from triolet.model._sources._safetensors import SafetensorsSource
from triolet.model._sources._source import TensorSource
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import Linear, RmsNorm
from triolet.model._spec.families import describe

_SIDE_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_PIECE_VALUES = 1 << 17  # A piece of a weight stays in the L2 cache while it is converted.


@attrs.frozen(kw_only=True, eq=False)
class Checkpoint:
    """An architecture, and a source that has every tensor for it. Back ends load from this."""

    folder: Path  # The tokenizer's files are here too.
    config: Mapping[str, Any] = attrs.field(repr=False)
    architecture: Architecture = attrs.field(repr=False)
    source: TensorSource = attrs.field(repr=False)
    end_tokens: frozenset[int]

    def read_weight(self, linear: Linear) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yield a stacked weight in small pieces, each with the index of its first row."""
        first, rows = 0, max(1, _PIECE_VALUES // linear.inputs)
        for module, outputs in linear.parts:
            for start in range(0, outputs, rows):
                yield first + start, self.source.read(f"{module}.weight", start, start + rows)
            first += outputs

    def read_bias(self, linear: Linear) -> NDArray[np.float32]:
        return np.concatenate([self.source.read(f"{module}.bias") for module, _ in linear.parts])

    def read_norm(self, norm: RmsNorm) -> NDArray[np.float32]:
        return self.source.read(f"{norm.module}.weight") + np.float32(norm.offset)


def open_checkpoint(name: str, max_context: int | None = None) -> Checkpoint:
    """Open a folder, or a model on the hub, whose files are downloaded unless they are cached.

    Raises:
        StartupError: If the checkpoint can't be found, is damaged or is not supported.
    """
    path = Path(name).expanduser()
    files: ModelFiles = LocalFiles(path) if name and os.path.isdir(path) else HubFiles(name)
    config = read_json(files.folder / "config.json")
    architecture = describe(config, max_context)
    for file in _SIDE_FILES:
        files.fetch(file)
    source = SafetensorsSource(files)  # The large downloads come last, once all else is right.
    _check_tensors(name, architecture, source)
    generation = files.folder / "generation_config.json"
    configs = [config, read_json(generation) if generation.exists() else {}]
    ends = [token for each in configs for token in np.ravel(each.get("eos_token_id", ())).tolist()]
    return Checkpoint(
        folder=files.folder,
        config=config,
        architecture=architecture,
        source=source,
        end_tokens=frozenset(token for token in ends if isinstance(token, int)),
    )


def _check_tensors(model: str, architecture: Architecture, source: TensorSource) -> None:
    for name, shape in architecture.tensor_shapes():
        if name not in source.shapes:
            raise StartupError(f"{model} lacks the tensor {name}; download or export it again")
        source.check(name)
        if source.shapes[name] != shape:
            raise StartupError(
                f"{model} has {name} in the shape {list(source.shapes[name])}, but its config.json "
                f"implies {list(shape)}; use the config.json that belongs to these weights"
            )
