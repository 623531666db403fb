"""The formats of image files: how each is told apart and opened, and what decoding it takes.

`PIL.Image.open` would not do. It refuses a phone's 200 megapixels unless a setting of the whole
process is changed. It also reads much that says nothing about the picture, such as texts, the
background of a second frame and all of the EXIF data, for which a small file can make it take
hundreds of megabytes. So Pillow's own classes are subclassed here to pass those over, partly
through private names. The tests have a file for each case.
"""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress

import attrs
from PIL import (
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.ExifTags import Base as Tag

from triolet._protocol import Allowance

_MAX_HEADER_READS = 20_000  # A camera's header takes about a hundred.
_MAX_JPEG_SCANS = 1000  # Each is a pass over the whole picture. Encoders write about ten.
_MAX_TAG_BYTES = 2**16  # Pillow makes an object of each number in a tag of TIFF or EXIF.
_JPEG_START_OF_SCAN = b"\xff\xda"
_PNG_CHUNKS_THAT_MATTER = {b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"eXIf"}


class Source(io.BytesIO):
    """The file as Pillow sees it. Its reads are the only places where Pillow can be stopped.

    Attributes:
        jumps: Where a read continues that would start at one of these positions.
    """

    def __init__(self, data: bytes, allowance: Allowance, reserve: Callable[[int], None]) -> None:
        super().__init__(data)  # This makes no copy.
        self.data = data
        self.jumps: dict[int, int] = {}
        self.in_header = True
        self._allowance = allowance
        self._reserve = reserve
        self._reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        position = self.seek(self.jumps.get(self.tell(), self.tell()))
        self._reads += 1
        if not self.in_header or self._reads % 1000 == 0:
            self._allowance.pause()
        if self.in_header:
            if self._reads > _MAX_HEADER_READS:
                raise OSError("its header has too many parts")
            left = max(0, len(self.data) - position)
            # Pillow keeps most of what it reads of a header, and some of it three times.
            self._reserve(3 * (left if size is None or size < 0 else min(size, left)) + 100)
        return super().read(size)


class Picture(ImageFile.ImageFile):
    """An opened file. The subclasses add to Pillow's classes what is special to each format."""

    def orientation(self) -> int:
        return exif_orientation(self.info.get("exif"))

    def working_bytes(self) -> int:
        """Return the most that the decoder holds beside the picture, and frees at its end."""
        return 0

    def load_end(self) -> None:
        """Read nothing of what follows the pixels."""


class _Jpeg(Picture, JpegImagePlugin.JpegImageFile):
    """The first picture of a phone's MPO file is a plain JPEG, so this reads those too."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._data = source.data
        self._full_size = self.size
        scan = source.data.rindex(_JPEG_START_OF_SCAN, 0, source.tell())
        self._has_one_scan = (
            not self.info.get("progressive") and self._data[scan + 4] == self.layers
        )

    def _read_dpi_from_exif(self) -> None:
        """Leave the EXIF data to `exif_orientation`, which reads a bounded part of it."""

    def load_prepare(self) -> None:
        if not self._has_one_scan and self._data.count(_JPEG_START_OF_SCAN) > _MAX_JPEG_SCANS:
            raise OSError("it has too many scans")
        super().load_prepare()

    def working_bytes(self) -> int:
        if self._has_one_scan:
            return 0
        # Two bytes for each sample of the full picture, at whatever scale it is decoded.
        width, height = self._full_size
        samples = sum(across * down for _, across, down, _ in self.layer)
        pixels = max(layer[1] for layer in self.layer) * max(layer[2] for layer in self.layer)
        return 2 * (width + 32) * (height + 32) * samples // pixels


class _Png(Picture, PngImagePlugin.PngImageFile):
    def __init__(self, source: Source) -> None:
        source.jumps = _find_needless_png_chunks(source.data)
        super().__init__(source)
        if "exif" not in self.info:
            self.info["exif"] = _find_late_png_exif(source.data)
        # Pillow brings the samples to 8 bits, but not the color that stands for transparency.
        depth, key = source.data[24], self.info.get("transparency")
        if isinstance(key, tuple) and depth == 16:
            self.info["transparency"] = tuple(value >> 8 for value in key)
        elif isinstance(key, int) and self.mode == "L" and key < 2**depth:
            self.info["transparency"] = key * 255 // (2**depth - 1)


class _Gif(Picture, GifImagePlugin.GifImageFile):
    # With any other method, opening the file already makes the background of its second frame.
    disposal_method = property(lambda self: 0, lambda self, method: None)


class _Bmp(Picture, BmpImagePlugin.BmpImageFile):
    def working_bytes(self) -> int:
        return 4 * self.width * self.height if self.info.get("compression") in (1, 2) else 0


class _WebP(Picture, WebPImagePlugin.WebPImageFile):
    def load_prepare(self) -> None:
        del self._decoder  # It has handed over the first frame, and holds two more copies of that.
        super().load_prepare()

    def working_bytes(self) -> int:
        return 8 * self.width * self.height


class _Tiff(Picture, TiffImagePlugin.TiffImageFile):
    def _setup(self) -> None:
        tags = self.tag_v2
        for tag, value in list(tags._tagdata.items()):
            is_profile = tag == Tag.InterColorProfile and tags.tagtype[tag] == 7  # Plain bytes.
            if len(value) > _MAX_TAG_BYTES and not is_profile:
                del tags[tag]
        super()._setup()
        self._size = self._tile_size  # It is turned upright later, as the other formats are.

    def orientation(self) -> int:
        return int(self.tag_v2.get(Tag.Orientation, 1))

    def working_bytes(self) -> int:
        tags = self.tag_v2
        rows = tags.get(Tag.TileLength) or min(tags.get(Tag.RowsPerStrip, self.height), self.height)
        bits = max(tags.get(Tag.BitsPerSample, (1,))) * tags.get(Tag.SamplesPerPixel, 1)
        # A strip or a tile is held as it is in the file, and once more when it has been decoded.
        return 2 * int(rows) * int(tags.get(Tag.TileWidth, self.width)) * max(4, int(bits) // 8)


@attrs.frozen
class Format:
    name: str
    signature: bytes  # A regular expression for the first bytes of a file.
    open: Callable[[Source], Picture] | None = None  # Without it, the format is only named.


_FORMATS = (
    Format("JPEG", rb"\xff\xd8\xff", _Jpeg),
    Format("PNG", rb"\x89PNG\r\n\x1a\n", _Png),
    Format("WebP", rb"RIFF....WEBP", _WebP),
    Format("GIF", rb"GIF8[79]a", _Gif),
    Format("BMP", rb"BM.{12}[\x0c-\x7c]\0\0\0", _Bmp),
    Format("TIFF", rb"II[*+]\0|MM\0[*+]", _Tiff),
    # Its frame may be larger than its header says, so nothing would bound the decoder's memory.
    Format("AVIF", rb"....ftyp(....){0,8}avi[fs]"),
    Format("HEIC", rb"....ftyp(hei|hev|mif1|msf1)"),
    Format("video", rb"....ftyp|\x1a\x45\xdf\xa3"),
    Format("SVG", rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg"),
    Format("HTML", rb"(?i)\s*<(!doctype )?html"),
    Format("PDF", rb"%PDF"),
    Format("PostScript", rb"%!PS|\xc5\xd0\xd3\xc6"),
    Format("Photoshop", rb"8BPS"),
    Format("JPEG XL", rb"\xff\x0a|....JXL "),
    Format("JPEG 2000", rb"\xff\x4f\xff\x51|....jP  "),
)
READABLE = ", ".join(format.name for format in _FORMATS if format.open)


def identify(data: bytes) -> Format | None:
    """Go by the first bytes, since a file's name and its media type are often wrong."""
    start = data[:1024]
    return next((each for each in _FORMATS if re.match(each.signature, start, re.DOTALL)), None)


def exif_orientation(exif: object) -> int:
    """Return the orientation in EXIF data. It is 1, for upright, if that has none or is damaged."""
    if isinstance(exif, bytes):
        with suppress(SyntaxError, ValueError, TypeError, struct.error):
            (tags := Image.Exif()).load(exif[:_MAX_TAG_BYTES])
            return int(tags.get(Tag.Orientation, 1))
    return 1


def _find_needless_png_chunks(data: bytes) -> dict[int, int]:
    """Map the start of each run of such chunks before the pixels to its end."""
    jumps: dict[int, int] = {}
    start = position = 8
    for _ in range(_MAX_HEADER_READS):
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"IDAT":
            return jumps
        position += length + 12
        if kind in _PNG_CHUNKS_THAT_MATTER:
            start = position
        else:
            jumps[start] = position
    raise OSError("its header has too many parts")


def _find_late_png_exif(data: bytes) -> bytes | None:
    """Find EXIF data that follows the pixels. Pillow would decode all of those to reach it."""
    start = data.rfind(b"eXIf", max(4, len(data) - 2**17))
    if start < 0:
        return None
    end = start + 4 + int.from_bytes(data[start - 4 : start])
    is_chunk = zlib.crc32(data[start:end]).to_bytes(4) == data[end : end + 4]
    return data[start + 4 : end] if is_chunk else None
