"""Turns an image of any mode into what a viewer would show: upright, in sRGB, on white."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageCms

from triolet._protocol import Allowance

_STRIP_PIXELS = 2**17
_MAX_PROFILE_BYTES = 4 * 2**20  # Those of printing presses are the largest, and have up to 3 MiB.

# For each EXIF orientation: what turns it upright, and whether its first row then comes last.
_TURNS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False),
    3: (Image.Transpose.ROTATE_180, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, True),
    5: (Image.Transpose.TRANSPOSE, False),
    6: (Image.Transpose.ROTATE_270, True),
    7: (Image.Transpose.TRANSVERSE, True),
    8: (Image.Transpose.ROTATE_90, False),
}
_SIDEWAYS = (5, 6, 7, 8)


def upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in _SIDEWAYS else size


def as_shown(image: Image.Image, orientation: int, allowance: Allowance) -> Image.Image:
    """Return a new RGB image. It is made strip by strip, so that nothing else is as large."""
    shown = Image.new("RGB", upright_size(image.size, orientation), None)
    turn, backwards = _TURNS.get(orientation, (None, False))
    white = _find_white(image)
    to_srgb = _find_transform(image)
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        allowance.pause()
        bottom = min(top + rows, image.height)
        strip = image.crop((0, top, image.width, bottom))
        strip = _to_rgb(strip if white is None else _to_8_bits(strip, white), to_srgb)
        offset = image.height - bottom if backwards else top
        corner = (offset, 0) if orientation in _SIDEWAYS else (0, offset)
        shown.paste(strip if turn is None else strip.transpose(turn), corner)
    return shown


def _find_white(image: Image.Image) -> float | None:
    """Return the value of white, if the image is gray and has more than 8 bits."""
    if image.mode.startswith("I;16"):
        return 65535
    if image.mode not in ("I", "F"):
        return None
    # These modes have no range of their own, so take the smallest usual one that holds the values.
    _, most = image.getextrema()
    assert not isinstance(most, tuple)
    return next((white for white in (1, 255, 65535) if most <= white), most)


def _to_8_bits(strip: Image.Image, white: float) -> Image.Image:
    values = np.asarray(strip)
    with np.errstate(invalid="ignore"):
        gray = np.nan_to_num(values * np.float32(255 / white)).clip(0, 255).round()
    if (transparent := strip.info.get("transparency")) is not None:
        gray[values == transparent] = 255
    return Image.fromarray(gray.astype(np.uint8))


def _to_rgb(strip: Image.Image, to_srgb: ImageCms.ImageCmsTransform | None) -> Image.Image:
    if strip.has_transparency_data:
        layer = (strip.convert("LA") if strip.mode == "La" else strip).convert("RGBA")
        strip = Image.new("RGB", strip.size, "white")
        strip.paste(layer, mask=layer)
    mode = "RGB" if to_srgb is None else to_srgb.input_mode
    if strip.mode != mode:
        strip = strip.convert(mode)
    return strip if to_srgb is None else to_srgb.apply(strip)


def _find_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return what takes the colors of the image's profile to sRGB, unless they are that already."""
    profile = image.info.get("icc_profile")
    if not isinstance(profile, bytes) or len(profile) > _MAX_PROFILE_BYTES:
        return None
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            "CMYK" if image.mode == "CMYK" else "RGB",
            "RGB",
        )
    except ImageCms.PyCMSError:
        return None  # It is damaged or is not for these colors, and viewers ignore it too.
    return None if image.mode != "CMYK" and _only_rounds(transform) else transform


def _only_rounds(transform: ImageCms.ImageCmsTransform) -> bool:
    """Recognize the many profiles of sRGB itself, with which no pixel should change."""
    colors = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
    changed = np.asarray(transform.apply(Image.fromarray(colors)), dtype=np.int16)
    return bool(np.abs(changed - colors).max() <= 3)
