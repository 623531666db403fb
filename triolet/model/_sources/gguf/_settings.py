"""The part of a GGUF file's metadata that describes the model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import attrs

from triolet.model._sources.gguf._metadata import Metadata

T = TypeVar("T")


@attrs.frozen
class Settings:
    """The metadata under one architecture's name, which a key has as ``{arch}``."""

    metadata: Metadata
    name: str
    tensors: Collection[str]  # Some facts show only in which tensors a file has.

    def key(self, pattern: str) -> str:
        return pattern.format(arch=self.name)

    def get(self, pattern: str, kind: type[T]) -> T | None:
        return self.metadata.get(self.key(pattern), kind)

    def count(self, pattern: str) -> int:
        if (value := self.metadata.require(self.key(pattern), int)) < 1:
            raise self.metadata.damaged(f"its {self.key(pattern)} is {value}")
        return value

    def by_layer(self, pattern: str, kind: type[T], num_layers: int) -> list[T] | None:
        """Return a value for each layer, if the key holds a list."""
        if not self.metadata.is_list(key := self.key(pattern)):
            return None
        if len(values := self.metadata.require_list(key, kind)) < num_layers:
            raise self.metadata.damaged(f"its {key} covers {len(values)} of {num_layers} layers")
        return values[:num_layers]

    def counts(self, pattern: str, num_layers: int) -> list[int]:
        """Return a number for each layer, whether the key holds a list or one for all."""
        values = self.by_layer(pattern, int, num_layers) or [self.count(pattern)] * num_layers
        if min(values) < 1:
            raise self.metadata.damaged(f"its {self.key(pattern)} is {min(values)} for a layer")
        return values


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
