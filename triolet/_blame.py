"""Makes an error name a setting as its user wrote it: as a flag, a variable or a keyword.

The code that raises a `StartupError` names settings by their flags, and need not know who called.
"""

from __future__ import annotations

import difflib
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from triolet._errors import StartupError
from triolet._settings import FIELDS, flag, is_given, read_variable, variable

logger = logging.getLogger("triolet")

# A flag, perhaps with a value that a remedy suggests.
_MENTION = re.compile(
    r"(?<![^\s(])--(?P<name>[a-z]+(?:-[a-z]+)*)(?![\w-])"
    r"(?: (?P<value>cpu|torch|triton|transformers|b?float\d+|int8|\d+MiB)\b)?"
)
_FILE_NAMES = "MODEL", "FILE", "FOLDER"  # An error about such a setting may name only its value.
# Kubernetes sets these in every pod if a service's name starts with "triolet".
_SERVICE_LINK = re.compile(r"\w+(_SERVICE_HOST|_SERVICE_PORT|_PORT_\d+_(TCP|UDP)|_PORT=tcp:)")


def blaming_keywords() -> AbstractContextManager[None]:
    """For callers in Python."""
    return _rewording(lambda message: _respell(message, _as_keyword))


def blaming_variables() -> AbstractContextManager[None]:
    """For a process that has no command line of its own."""
    flags = dict.fromkeys(("model", *FIELDS))
    return _rewording(lambda message: _name_sources(_respell(message, _as_variable), flags))


def blaming_flags(flags: Mapping[str, Any]) -> AbstractContextManager[None]:
    """For a command that was given *flags*. A setting that came from its variable is named so."""

    def spell(name: str, value: str | None) -> str:
        return (_as_variable if _is_from_variable(name, flags) else _as_flag)(name, value)

    return _rewording(lambda message: _name_sources(_respell(message, spell), flags))


def warn_of_unknown_variables() -> None:
    """A misspelt variable would otherwise do nothing, in silence. Its value may be a secret."""
    known = {name.upper(): variable(name) for name in ("model", *FIELDS)}
    for name in sorted(os.environ.keys() - known.values()):
        is_link = _SERVICE_LINK.match(f"{name}={os.environ[name]}")
        if name.upper().startswith("TRIOLET_") and not is_link:
            typed = name.upper().removeprefix("TRIOLET_")
            [nearest] = difflib.get_close_matches(typed, known, n=1, cutoff=0)
            message = "%s is not a setting, and is ignored; the nearest is %s"
            logger.warning(message, name, known[nearest])


@contextmanager
def _rewording(reword: Callable[[str], str]) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        error.args = (reword(str(error)),)
        raise


def _respell(message: str, spell: Callable[[str, str | None], str]) -> str:
    def replace(mention: re.Match[str]) -> str:
        name = mention["name"].replace("-", "_")
        return spell(name, mention["value"]) if name in FIELDS else mention[0]

    return _MENTION.sub(replace, message)


def _name_sources(message: str, flags: Mapping[str, Any]) -> str:
    """Say which variable a model or a file came from, since the command line doesn't show it."""
    files = [name for name, field in FIELDS.items() if field.metadata["metavar"] in _FILE_NAMES]
    for name in ("model", *files):
        if _is_from_variable(name, flags) and variable(name) not in message:
            value = re.escape(os.environ[variable(name)])
            if re.search(rf"(?<![\w/.-]){value}(?![\w-])", message):
                return f"{variable(name)}: {message}"
    return message


def _is_from_variable(name: str, flags: Mapping[str, Any]) -> bool:
    return name in flags and not is_given(flags[name]) and read_variable(name) is not None


def _as_flag(name: str, value: str | None) -> str:
    return f"{flag(name)} {value}" if value else flag(name)


def _as_variable(name: str, value: str | None) -> str:
    return f"{variable(name)}={value}" if value else variable(name)


def _as_keyword(name: str, value: str | None) -> str:
    return f'{name}="{value}"' if value else f"{name}="
