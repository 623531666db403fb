"""Finds a draft model, checks that it can draft for the served model, and loads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import attrs

from triolet._errors import StartupError
from triolet._protocol import Tokenizer
from triolet.model._backends._choice import PROVIDERS, choose
from triolet.model._drafting._model import DraftLimits
from triolet.model._drafting._states import NUM_STATES
from triolet.model._load import (
    Compute,
    LoadedModel,
    estimate_bytes,
    estimate_pool_bytes,
    load_model,
)
from triolet.model._sources._checkpoint import Checkpoint, open_checkpoint
from triolet.model._text._loading import load_text

_ANY_TEMPLATE = "{{ messages }}"  # A draft model renders no chat, so its own need not even parse.


@attrs.frozen
class DraftCheckpoint:
    """A draft model that suits the served one, and is yet to be loaded."""

    _checkpoint: Checkpoint
    _compute: Compute
    limits: DraftLimits

    def estimate_bytes(self) -> int:
        with _blaming_the_flag():
            return estimate_bytes(self._checkpoint, self._compute)

    def estimate_pool_bytes(self, num_tokens: int) -> int:
        return estimate_pool_bytes(self._checkpoint, self._compute, num_tokens, NUM_STATES)

    def load(self, check_cancelled: Callable[[], None]) -> LoadedModel:
        with _blaming_the_flag():
            return load_model(self._checkpoint, self._compute, check_cancelled)


def open_draft_checkpoint(
    name: str, served: Checkpoint, tokenizer: Tokenizer, asked: Compute
) -> DraftCheckpoint:
    """Open a draft model for the one that has this checkpoint, tokenizer and way to compute.

    Raises:
        StartupError: If it can't be opened, has another vocabulary, or would run on a GPU.
    """
    device = choose(asked, has_family=served.has_family).device
    with _blaming_the_flag():
        if device != "cpu":
            raise StartupError(
                f"a draft model works only on the CPU, but the model would run on "
                f"{device}; leave it out, or use --device cpu"
            )
        checkpoint = open_checkpoint(name, backend=asked.backend)
        _check_vocabulary(name, load_text(checkpoint, _ANY_TEMPLATE)[0], tokenizer)
    compute = attrs.evolve(asked, device=device, quantize=None)
    compute = choose(compute, has_family=checkpoint.has_family)  # It may have another back end.
    if "int8" in PROVIDERS[compute.backend].quantizations:
        # This halves the time of a guess, and a draft model's rounding can't change a reply.
        compute = attrs.evolve(compute, quantize="int8")
    own = checkpoint.outline
    vocab_size = min(own.vocab_size, served.outline.vocab_size)
    limits = DraftLimits(max_context=own.max_context, vocab_size=vocab_size)
    return DraftCheckpoint(checkpoint, compute, limits)


@contextmanager
def _blaming_the_flag() -> Iterator[None]:
    """Without this, an error about "the model" would seem to be about the served one."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--draft-model is wrong: {error}") from None


def _check_vocabulary(name: str, own: Tokenizer, served: Tokenizer) -> None:
    if differing := [each for each in range(served.vocab_size) if not _agree(own, served, each)]:
        first = differing[0]
        text = repr(_text(own, first)) if first < own.vocab_size else "missing"
        raise StartupError(
            f"{name} has another vocabulary than the model: {len(differing):,} of "
            f"{served.vocab_size:,} tokens differ, and token {first} is {text} instead of "
            f"{_text(served, first)!r}; choose a smaller model of the same family"
        )


def _agree(own: Tokenizer, served: Tokenizer, token: int) -> bool:
    """Padding and control tokens have no text, and the models of one family differ in those."""
    text = served.token_bytes(token)
    return not text or (token < own.vocab_size and own.token_bytes(token) in (text, b""))


def _text(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.token_bytes(token).decode(errors="replace")
