"""Turns text into the items of a text encoder."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import normalizers

from triolet._errors import InvalidRequestError, StartupError
from triolet._protocol import Allowance, Ids, TextItem
from triolet.model._encoders._pipeline import Pipeline
from triolet.model._text._builder import CHARACTER_BYTES
from triolet.model._text._windows import WindowedEncoder


class Splitter:
    """Gives the tokens that the library's tokenizer would, but in pieces and only up to a limit."""

    def __init__(self, tokenizer: Any, pipeline: Pipeline, vocab_size: int, num_parts: int) -> None:
        """*tokenizer* is that of ``transformers``, and *num_parts* is 2 if items are pairs."""
        if tokenizer.truncation_side != "right":
            raise StartupError("its tokenizer truncates on the left, which is not supported")
        self._inner = inner = _plain_tokenizer(tokenizer.backend_tokenizer, pipeline.lowers_case)
        self._default_prompt = pipeline.default_prompt
        self._has_segments = "token_type_ids" in tokenizer.model_input_names
        self.vocab_size = vocab_size
        self.prompts = pipeline.prompts

        # The layout of a sample is that of every item. Each entry is a segment, and then either
        # None and a special token, or the number of a part.
        sample = inner.encode("a", "a" if num_parts == 2 else None)
        self._layout: list[tuple[int, int | None, int]] = []
        for entry in zip(sample.type_ids, sample.sequence_ids, sample.ids, strict=True):
            if entry[1] is None or all(entry[1] != part for _, part, _ in self._layout):
                self._layout.append(entry)
        self.sample = TextItem(array("i", sample.ids))
        self.num_special = sample.sequence_ids.count(None)
        if len(self._layout) != self.num_special + num_parts:
            raise StartupError("its tokenizer makes no token of the text 'a'")

        self._num_unpooled: dict[str, int] = {}  # For each prompt.
        for prompt in () if pipeline.pools_prompt else filter(None, pipeline.prompts.values()):
            ids = inner.encode(prompt).ids
            self._num_unpooled[prompt] = len(ids) - (ids[-1] in tokenizer.all_special_ids)

    def split(
        self, text: str, prompt: str | None, limit: int, param: str, allowance: Allowance
    ) -> Ids:
        if prompt := self._default_prompt if prompt is None else prompt:
            allowance.reserve(CHARACTER_BYTES * len(text))
            text = prompt + text
        runs = WindowedEncoder(self._inner, text, param, allowance)
        tokens = array("i", itertools.islice(itertools.chain.from_iterable(runs), limit + 1))
        if (highest := max(tokens, default=0)) >= self.vocab_size:
            name = self._inner.id_to_token(highest)
            raise InvalidRequestError(f"the model has no embedding for the token {name!r}", param)
        return tokens

    def join(self, parts: Sequence[Ids], prompt: str | None) -> TextItem:
        tokens, segments = array("i"), b""
        for segment, part, special in self._layout:
            tokens.extend([special] if part is None else parts[part])
            if self._has_segments:
                segments = segments.ljust(len(tokens), bytes([segment]))
        num_unpooled = self._num_unpooled.get(self._default_prompt if prompt is None else prompt, 0)
        return TextItem(tokens, segments, min(num_unpooled, len(tokens) - 1))


def _plain_tokenizer(inner: tokenizers.Tokenizer, lowers_case: bool) -> tokenizers.Tokenizer:
    inner.no_padding()
    inner.no_truncation()
    if lowers_case:
        steps = [normalizers.Lowercase(), *filter(None, [inner.normalizer])]
        inner.normalizer = normalizers.Sequence(steps)
    return inner
