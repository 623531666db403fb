"""Finds the image in a part of a message, in the form of any dialect."""

from __future__ import annotations

import attrs

from triolet import InvalidRequestError
from triolet._checks import check_text, describe
from triolet.http._dialects.fields import Body
from triolet.http._image_data import IMAGE_START

_IMAGE_TYPES = ("image_url", "input_image", "image")
_FILE_TYPES = ("file", "input_file", "document")
_WRAPPERS = ("image_url", "source")
_BASE64_KEYS = ("data", "base64", "file_data")
_LINK_KEYS = ("url", "image_url", "image", "file_id", "path")


@attrs.frozen
class Image:
    """An image as the client sent it. The runtime decodes it, away from the event loop."""

    field: str  # The client's name for its part.
    data: str = attrs.field(repr=False)  # A data URL, or bare base64.

    def for_runtime(self) -> Body:
        return {"type": "image", "image" if _is_data_url(self.data) else "base64": self.data}


def find_image(part: Body, name: str, kind: str) -> Image | None:
    """Return None for a part that is not meant as an image.

    Raises:
        InvalidRequestError: If it names an image, and does not bring its data.
    """
    holder = next((part[key] for key in _WRAPPERS if isinstance(part.get(key), dict)), part)
    key = next((key for key in (*_BASE64_KEYS, *_LINK_KEYS) if holder.get(key) is not None), "")
    data = holder.get(key)
    looks_like_image = isinstance(data, str) and IMAGE_START.match(data)
    if kind not in _IMAGE_TYPES and not (kind in _FILE_TYPES and looks_like_image):
        return None
    if key in _BASE64_KEYS or looks_like_image or (isinstance(data, str) and _is_data_url(data)):
        return Image(name, check_text(f"{name}.{key}", data))
    problem = f"has the {key} {describe(data)}, but the server fetches no URL and opens no file"
    raise InvalidRequestError(
        f"{name} {problem if key else 'has no image'}; send the image's data, in base64 or as a "
        "data URL such as data:image/jpeg;base64,...",
        name,
    )


def _is_data_url(text: str) -> bool:
    return text[:16].lstrip().lower().startswith("data:")
