"""Checks what a caller wants embedded or ranked, and turns it into an encoder's items."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from triolet._checks import check_integer, check_list, check_text, describe
from triolet._errors import InvalidRequestError, RequestTooLargeError
from triolet._protocol import Allowance, Ids, TextEncoder, TextItem

MAX_TEXTS = 2048  # In one request, as at OpenAI.
ITEM_BYTES = 640  # The objects around an item's tokens and its result.


def item_bytes(item: TextItem) -> int:
    """Return what a request keeps for one item, apart from the numbers of its result."""
    return ITEM_BYTES + item.tokens.itemsize * len(item) + len(item.segments)


@attrs.frozen
class Texts:
    """The input of one request, of which only the shape and the options have been checked.

    Attributes:
        query: The text that each of the others is paired with, when they are to be ranked.
    """

    model: TextEncoder
    param: str
    texts: Sequence[Any]
    limit: int  # The most tokens that an item may have.
    truncates: bool
    query: str | None = None
    prompt: str | None = None
    dimensions: int | None = None

    @classmethod
    def to_embed(
        cls,
        model: TextEncoder,
        texts: object,
        truncate: object,
        prompt_name: object,
        dimensions: object,
    ) -> Texts:
        is_ids = isinstance(texts, list | tuple) and texts and type(texts[0]) is int
        listed = [texts] if isinstance(texts, str) or is_ids else texts
        if dimensions is not None:
            dimensions = check_integer("dimensions", dimensions, 1, model.dimensions)
        return cls(
            model,
            "texts",
            tuple(check_list("texts", listed, MAX_TEXTS)),
            *_read_truncation(model, truncate),
            prompt=None if prompt_name is None else _find_prompt(model, prompt_name),
            dimensions=dimensions,
        )

    @classmethod
    def to_rank(
        cls, model: TextEncoder, query: object, documents: object, truncate: object
    ) -> Texts:
        return cls(
            model,
            "documents",
            tuple(check_list("documents", documents, MAX_TEXTS)),
            *_read_truncation(model, truncate),
            query=check_text("query", query),
        )

    @property
    def result_bytes(self) -> int:
        return 4 * len(self.texts) * (self.dimensions or self.model.dimensions)

    @property
    def rough_length(self) -> int:
        """About how many characters will be tokenized."""
        lengths = (len(text) for text in self.texts if isinstance(text, str | list | tuple))
        return sum(min(length, 8 * self.limit) for length in lengths)

    def tokenize(self, allowance: Allowance) -> list[TextItem]:
        """Make the items. This is a chore."""
        scratch, items = _Scratch(allowance), []
        for item in self._singles(scratch) if self.query is None else self._pairs(scratch):
            allowance.reserve(item_bytes(item))
            allowance.pause()
            items.append(item)
        return items

    def _singles(self, scratch: _Scratch) -> Iterator[TextItem]:
        splitter = self.model.splitter
        for name, text in self._named():
            if isinstance(text, list | tuple):
                item = TextItem(self._read_ids(name, text))
            else:
                tokens = self._split(name, text, self.prompt, scratch)
                item = splitter.join(self._fit(name, tokens), self.prompt)
            if not item.tokens:
                raise InvalidRequestError(f"{name} is empty: it has no tokens", name)
            yield attrs.evolve(item, dimensions=self.dimensions)

    def _pairs(self, scratch: _Scratch) -> Iterator[TextItem]:
        query = self._split("query", self.query, None, scratch)
        self._fit("query", query)
        for name, text in self._named():
            parts = self._fit(name, query, self._split(name, text, "", scratch))
            if not (item := self.model.splitter.join(parts, None)).tokens:
                raise InvalidRequestError(f"{name} and the query have no tokens", name)
            yield item

    def _named(self) -> Iterable[tuple[str, Any]]:
        return ((f"{self.param}[{index}]", text) for index, text in enumerate(self.texts))

    def _split(self, name: str, text: object, prompt: str | None, scratch: _Scratch) -> Ids:
        scratch.reuse()
        return self.model.splitter.split(check_text(name, text), prompt, self.limit, name, scratch)

    def _read_ids(self, name: str, ids: Sequence[Any]) -> Ids:
        if len(ids) > self.limit and not self.truncates:
            raise self._too_long(name, f"{name} has {len(ids)}")
        last, what = self.model.splitter.vocab_size - 1, f"a token id in {name}"
        tokens = [check_integer(name, it, 0, what=what) for it in ids[: self.limit]]
        if (highest := max(tokens, default=0)) > last:
            raise InvalidRequestError(
                f"the model's token ids run from 0 to {last}, but {name} has {describe(highest)}; "
                "send text if the ids are another model's, as LangChain does with "
                "check_embedding_ctx_length=False",
                name,
            )
        return array("i", tokens)

    def _fit(self, name: str, *parts: Ids) -> Sequence[Ids]:
        """Cut the ends off one text or a pair, as ``tokenizers`` does with ``longest_first``."""
        room = self.limit - self.model.splitter.num_special
        if sum(map(len, parts)) <= room:
            return parts
        if not self.truncates:
            raise self._too_long(name, f"{name} has more" + ", with the query" * (len(parts) > 1))
        if len(parts) == 1:
            return [parts[0][:room]]
        shorter = min(parts, key=len)
        num_kept = min(len(shorter), room // 2)
        return [part[: num_kept if part is shorter else room - num_kept] for part in parts]

    def _too_long(self, name: str, excess: str) -> RequestTooLargeError:
        return RequestTooLargeError(
            f"This model's maximum context length is {self.limit} tokens, but {excess}; split the "
            "text, or set truncate to true to keep only its start",
            name,
        )


@attrs.define
class _Scratch:
    """An `Allowance` for texts that are tokenized one after another, each in the same memory."""

    _allowance: Allowance
    _used: int = 0
    _reserved: int = 0

    def reuse(self) -> None:
        self._used = 0

    def reserve(self, size: int) -> None:
        self._used += size
        if self._used > self._reserved:
            self._allowance.reserve(self._used - self._reserved)
            self._reserved = self._used

    def pause(self) -> None:
        self._allowance.pause()


def _read_truncation(model: TextEncoder, truncate: object) -> tuple[int, bool]:
    """Return the most tokens that an item may have, and whether a longer one is cut."""
    most = model.encoder.max_tokens
    if truncate is None or isinstance(truncate, bool):
        return most, bool(truncate)
    least, what = model.splitter.num_special + 1, "truncate, unless it is true or false,"
    return min(most, check_integer("truncate", truncate, least, what=what)), True


def _find_prompt(model: TextEncoder, name: object) -> str:
    prompts = model.splitter.prompts
    if (prompt := prompts.get(check_text("prompt_name", name))) is None:
        known = f"it has {', '.join(prompts)}" if prompts else "it has none, so leave it out"
        message = f"{model.name} has no prompt with the name {describe(name)}; {known}"
        raise InvalidRequestError(message, "prompt_name")
    return prompt
