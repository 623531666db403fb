"""The settings in a GGUF file, whose types are checked as they are read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import attrs

from triolet._errors import StartupError
from triolet.model._sources._files import unreadable

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@attrs.frozen
class StoredList:
    """A list that stays in the file until it is needed, since a vocabulary takes much memory."""

    read: Callable[[], list[Any]]


@attrs.frozen(eq=False)
class Metadata:
    """Values by key. Each method raises `StartupError` for a value of the wrong type."""

    path: Path
    _values: Mapping[str, object] = attrs.field(repr=False)
    _asked: set[str] = attrs.field(factory=set, init=False, repr=False)

    def get(self, key: str, kind: type[T]) -> T | None:
        self._asked.add(key)
        if (value := self._values.get(key)) is None:
            return None
        if not _is_of(kind, type(value)):
            raise self.damaged(f"its {key} must be {_KINDS[kind]}")
        return cast(T, value)

    def require(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise self.damaged(f"it lacks {key}")
        return value

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), StoredList)

    def require_list(self, key: str, kind: type[T]) -> list[T]:
        self._asked.add(key)
        if not isinstance(stored := self._values.get(key), StoredList):
            raise self.damaged(f"it lacks the list {key}")
        values = stored.read()
        if values and not _is_of(kind, type(values[0])):
            raise self.damaged(f"each item of its {key} must be {_KINDS[kind]}")
        return values

    def unread(self, prefix: str) -> list[str]:
        """Return the keys with this prefix that nobody has asked for."""
        return [key for key in self._values if key.startswith(prefix) and key not in self._asked]

    def damaged(self, cause: str) -> StartupError:
        return unreadable(self.path, cause)

    def unsupported(self, what: str, remedy: str = "choose another model") -> StartupError:
        return StartupError(f"{self.path} has {what}, which is not supported; {remedy}")


def _is_of(kind: type, actual: type) -> bool:
    return actual is kind or (kind is float and actual is int)
