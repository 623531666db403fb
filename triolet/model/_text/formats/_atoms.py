"""Compares rendered texts without cutting a marker such as ``</tool_call>`` or a word in two."""

from __future__ import annotations

import itertools
import re

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]")
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def common_start(*texts: str) -> str:
    return "".join(_shared([atoms(text) for text in texts]))


def common_end(*texts: str) -> str:
    return "".join(reversed(_shared([atoms(text)[::-1] for text in texts])))


def split_at(text: str, *words: str) -> list[str]:
    """Return the texts before, between and after the words.

    Raises:
        ValueError: If the words don't come in this order.
    """
    pieces = []
    for word in words:
        index = text.index(word)
        pieces.append(text[:index])
        text = text[index + len(word) :]
    return [*pieces, text]


def _shared(rows: list[list[str]]) -> list[str]:
    columns = zip(*rows, strict=False)
    return [each[0] for each in itertools.takewhile(lambda each: len(set(each)) == 1, columns)]
