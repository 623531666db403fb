"""A request once it has been checked and tokenized, at its start or at any later point."""

from __future__ import annotations

import attrs

from triolet._protocol import Opening
from triolet.runtime._images._placing import PromptImage
from triolet.runtime._input._options import ReplyOptions


@attrs.frozen
class TokenizedPrompt:
    """Holds a prompt's tokens, followed by whatever of its reply there is already."""

    tokens: bytes
    num_prompt_tokens: int
    is_chat: bool
    is_new_message: bool = False
    opening: Opening = Opening.IN_ANSWER
    images: tuple[PromptImage, ...] = ()

    @property
    def image_bytes(self) -> int:
        return sum(image.size_bytes for image in self.images)


@attrs.frozen(repr=False)
class Continuation:
    """A point in a reply. Pass it to `Runtime.stream` as the prompt to carry on from there.

    It holds tokens, options and the files of any images, and nothing of the runtime's.
    """

    _prompts: tuple[TokenizedPrompt, ...]
    _options: ReplyOptions

    @property
    def size_bytes(self) -> int:
        """About how much memory it takes."""
        prompts = sum(128 + len(start.tokens) + start.image_bytes for start in self._prompts)
        return prompts + self._options.size_bytes
