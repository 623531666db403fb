"""A model's ``config.json``, whose values are checked as they are read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs

from triolet._checks import check_integer, check_number, check_object


@attrs.frozen
class Config:
    """The values of a config, and the context that the user asked to serve, if any.

    Reading a value raises `KeyError` if it is missing, and `ValueError` if it is wrong.
    """

    values: Mapping[str, Any]
    max_context: int | None = None

    def with_defaults(self, **defaults: object) -> Config:
        """Fill in the keys that the file leaves out. A key that it sets to null stays null."""
        return attrs.evolve(self, values={**defaults, **self.values})

    def with_values(self, **values: object) -> Config:
        return attrs.evolve(self, values={**self.values, **values})

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def count(self, key: str, default: int | None = None) -> int:
        """Return a positive integer, or *default* in place of one that is missing or null."""
        if default is not None and not self.get(key):
            return check_integer(key, default, 1)
        return check_integer(key, self.values[key], 1)

    def number(self, key: str) -> float:
        """Return a number that is not negative."""
        return check_number(key, self.values[key], 0, math.inf)

    def section(self, key: str) -> Config:
        """Return a nested object, which is empty if it is missing or null."""
        return attrs.evolve(self, values=check_object(key, self.get(key) or {}))
