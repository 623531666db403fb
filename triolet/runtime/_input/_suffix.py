"""The ``suffix`` option, which asks for the text between the prompt and the suffix."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from triolet._checks import check_text
from triolet._errors import InvalidRequestError
from triolet._protocol import Allowance, FillInFormat, Tokenizer


@attrs.frozen
class Suffix:
    """Holds a checked suffix, and how the model is to be given it."""

    text: str
    format: FillInFormat

    def around(self, prefix: str, allowance: Allowance) -> str:
        """Return the raw prompt that asks for the middle."""
        allowance.reserve(4 * (len(prefix) + len(self.text)))
        return self.format.layout.format(prefix=prefix, suffix=self.text)


def read_suffix(options: Mapping[str, Any], tokenizer: Tokenizer) -> Suffix | None:
    """An empty suffix is none, since many clients always send one."""
    if not (text := check_text("suffix", options.get("suffix", ""))):
        return None
    if tokenizer.fill_in is None:
        raise InvalidRequestError(
            "suffix needs a model with fill-in tokens, such as <|fim_prefix|>, and this one has "
            "none; leave it out, or serve a model that was trained to fill in code",
            "suffix",
        )
    if "truncate_prompt_tokens" in options:
        message = "suffix can't be used with truncate_prompt_tokens; shorten the texts instead"
        raise InvalidRequestError(message, "suffix")
    return Suffix(text, tokenizer.fill_in)
