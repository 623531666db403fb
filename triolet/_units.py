"""Sizes and times as people write them."""

from __future__ import annotations

import math
import re

MIB = 2**20

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(ib?|b)?|b|bytes?)?")
_TIME = re.compile(rf"{_NUMBER}\s*([a-z]*)")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_size(value: str | float) -> int:
    """``GB`` is 10**9; ``GiB`` and a bare ``G`` are 2**30."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match is None:
        raise ValueError(f"{value!r} is not a size; write it like 2GiB, 512M or a number of bytes")
    number, prefix, suffix = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix == "b" else 1024) ** power)


def parse_seconds(value: str | float) -> float:
    if isinstance(value, float) and value >= 0:
        return value
    text = str(value).strip().lower()
    if text in ("inf", "never"):
        return math.inf
    match = _TIME.fullmatch(text)
    if match is None or match[2] not in _SECONDS:
        raise ValueError(f"{value!r} is not a time; write it like 90, 90s, 10m or never")
    return float(match[1]) * _SECONDS[match[2]]


def format_size(size: int) -> str:
    if size >= 10 * 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / MIB:.0f} MiB" if size >= MIB else f"{size} bytes"
