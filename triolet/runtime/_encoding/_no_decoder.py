"""What a runtime has in place of a language model, when its own model is an encoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from triolet._errors import InvalidRequestError
from triolet.runtime._budget._buffers import Account
from triolet.runtime._input._prompts import PromptReader


class NoDecoder:
    """Has what a runtime reads of its `Model` and `Tokenizer` before it has accepted any prompt."""

    num_blocks = blocks_per_state = max_step_tokens = max_step_draws = 0
    block_bytes = attention_break_even = 1  # They are divided by.
    has_draft_model = False
    end_tokens = frozenset[int]()


class NoPrompts(PromptReader):
    """Refuses every prompt, so that nothing ever reaches a `NoDecoder`."""

    @property
    def capacity(self) -> int:
        return self._max_context

    async def read(self, prompt: object, options: Mapping[str, Any], account: Account) -> NoReturn:
        raise _refusal()

    async def tokenize(self, prompt: object, options: Mapping[str, Any]) -> NoReturn:
        raise _refusal()

    def detokenize(self, token_ids: object) -> NoReturn:
        raise _refusal()


def _refusal() -> InvalidRequestError:
    return InvalidRequestError(
        "the loaded model only embeds or reranks text, and can't generate or tokenize prompts; to "
        "do both, load a language model, and name this one with --embedding-model or "
        "--rerank-model",
        "model",
    )
