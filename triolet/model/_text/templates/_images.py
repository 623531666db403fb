"""Takes a chat's images through its template.

Each image needs the model's *placeholder* in the prompt, which has one image token in it. The
image's mark goes through the template right after that. Fitting may reorder messages, so the marks
that come out say which image belongs to which token.
"""

from __future__ import annotations

from typing import Any

import attrs

from triolet._errors import InvalidRequestError
from triolet._protocol import IMAGE_MARK, Ids, image_mark


@attrs.frozen
class Placeholder:
    """What a model wants in its prompt for one image."""

    text: str
    token: int  # The image token, which the text has once.


def as_parts(content: str) -> str | list[dict[str, Any]]:
    """Split a text that has marks, so that the template writes a placeholder before each."""
    starts = [mark.start() for mark in IMAGE_MARK.finditer(content)]
    if not starts:
        return content
    parts = [{"type": "text", "text": content[: starts[0]]}] if starts[0] else []
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        parts += [{"type": "image"}, {"type": "text", "text": content[start:end]}]
    return parts


def with_placeholders(content: str, placeholder: str) -> str:
    return IMAGE_MARK.sub(lambda mark: placeholder + mark[0], content)


def take_marks(prompt: str) -> tuple[str, list[int]]:
    """Return a template's output without its marks, and the numbers of its images in order."""
    numbers = [ord(mark) - ord(image_mark(0)) for mark in IMAGE_MARK.findall(prompt)]
    return IMAGE_MARK.sub("", prompt), numbers


def number_images(tokens: Ids, image_token: int, numbers: list[int], num_images: int) -> None:
    """Put ``~number`` in the place of each image token."""
    if sorted(numbers) != list(range(num_images)) or tokens.count(image_token) != num_images:
        raise InvalidRequestError(
            f"the model's chat template does not write each of the {num_images} image(s) exactly "
            "once; put them in messages of the user, or pass --chat-template",
            "messages",
        )
    position = 0
    for number in numbers:
        position = tokens.index(image_token, position)
        tokens[position] = ~number
