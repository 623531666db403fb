"""What `Runtime.embed` and `Runtime.rerank` return."""

from __future__ import annotations

from array import array

import attrs

from triolet.runtime._observe._statistics import Usage


@attrs.frozen(kw_only=True)
class Embeddings:
    """The vectors of some texts.

    Attributes:
        vectors: One for each text, in their order. Each is an `array.array` of 32-bit floats.
    """

    vectors: list[array[float]]
    usage: Usage


@attrs.frozen(kw_only=True)
class Ranking:
    """How well some documents answer a query.

    Attributes:
        scores: One for each document, in their order. A higher score is better.
        order: The documents' indices, from the best to the worst.
    """

    scores: list[float]
    order: list[int]
    usage: Usage
