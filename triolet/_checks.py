"""The checks on single values, for requests and settings alike. Each error names the field."""

from __future__ import annotations

import json
import math
import numbers
import operator
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from triolet._errors import InvalidRequestError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # Of reasoning, in order.

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def describe(value: object) -> str:
    """A short, ASCII form of *value* for an error message."""
    if isinstance(value, int) and abs(value) > 10**30:
        return "a number that large"
    return reprlib.repr(value).encode("ascii", "backslashreplace").decode()


def check_number(name: str, value: object, low: float, high: float) -> float:
    if (type(value) is float or type(value) is int) and low <= value <= high < math.inf:
        return float(value)  # The quick way, since a request can have thousands.
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if low <= (number := float(value)) <= high:  # Which NaN is not.
                return number
    message = f"{name} must be a number{_between(low, high)}, not {describe(value)}"
    raise InvalidRequestError(message, name)


def check_integer(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, *, what: str = ""
) -> int:
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, float) and value.is_integer():  # JSON doesn't tell 64.0 from 64.
        value = int(value)
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_integer and low <= (integer := operator.index(cast(int, value))) <= high:
        return integer
    message = f"{what or name} must be an integer{_between(low, high)}, not {describe(value)}"
    raise InvalidRequestError(message, name)


def check_timeout(name: str, value: object) -> float:
    if (seconds := check_number(name, value, 0, math.inf)) == 0:
        raise InvalidRequestError(f"{name} must be above 0 seconds; leave it out for none", name)
    return seconds


def check_text(name: str, value: object, max_length: float = math.inf) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{name} must be a string, not {describe(value)}", name)
    if len(value) > max_length:
        message = f"{name} has {len(value)} characters, and the limit is {max_length}"
        raise InvalidRequestError(message, name)
    if not value.isascii() and (match := _SURROGATE.search(value)):
        message = f"{name} is not valid Unicode: it has a lone surrogate at index {match.start()}"
        raise InvalidRequestError(message, name)
    return value


def check_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequestError(f"{name} must be true or false, not {describe(value)}", name)
    return value


def check_object(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidRequestError(f"{name} must be an object, not {describe(value)}", name)
    return value


def check_list(name: str, value: object, max_length: float = math.inf) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise InvalidRequestError(f"{name} must be a list, not {describe(value)}", name)
    if len(value) > max_length:
        message = f"{name} has {len(value)} entries, and the limit is {max_length}"
        raise InvalidRequestError(message, name)
    return value


def check_json(name: str, value: object, max_length: float = math.inf) -> str:
    """Return *value* as JSON text."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}", name) from None
    return check_text(name, text, max_length)


def _between(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
