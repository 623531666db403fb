"""Pictures as people have them give the pixels of the clean picture, or an error with the cause."""

import io
import random
import struct
import subprocess
import sys
import warnings
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from triolet import InvalidRequestError
from triolet._protocol import UNLIMITED
from triolet.model._encoders.vision import _files
from triolet.model._encoders.vision._files import DECODE_BYTES, check, decode, open_image

pytestmark = pytest.mark.filterwarnings("error")

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"]
COLORS = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
COLORS[0] = 255
CLEAN = Image.fromarray(COLORS).resize((560, 400), Image.Resampling.NEAREST)  # It has two strips.
GRAY = CLEAN.convert("L")
IS_WHITE = (np.asarray(CLEAN) == 255).all(axis=2)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def pixels(image, allowance=UNLIMITED):
    file = open_image(image, "it", allowance)
    decoded = decode(file, "it", allowance)
    assert (decoded.mode, decoded.size) == ("RGB", (file.width, file.height))
    return np.asarray(decoded, dtype=int)


def distance(image, expected=CLEAN):
    return np.abs(pixels(image) - np.asarray(expected.convert("RGB"))).mean()


def refusal(image):
    with pytest.raises(InvalidRequestError) as caught:
        pixels(image)
    assert caught.value.param == "it"
    return str(caught.value)


def exif(orientation):
    (data := Image.Exif())[0x0112] = orientation
    return data


def chunk(kind, data):
    return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))


def png(width, height, depth, kind, rows=b"", *others):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0))
    ending = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(others) + ending


def with_hole():
    """What is white in the clean picture is black here, and transparent."""
    values = np.array(CLEAN.convert("RGBA"))
    values[IS_WHITE] = 0
    return Image.fromarray(values)


def with_palette_hole(format):
    image = with_hole().convert("RGB").quantize(256)
    return saved(image, format, transparency=image.getpixel((0, 0)))


def animation(format, **options):
    others = [ImageOps.invert(CLEAN).quantize(256).convert("RGB")]
    return saved(CLEAN, format, save_all=True, append_images=others, **options)


def deep_png():
    rows = (np.asarray(CLEAN).astype(">u2") * np.uint16(257)).astype(">u2")
    return png(*CLEAN.size, 16, 2, b"".join(b"\0" + row.tobytes() for row in rows))


LOSSLESS = {
    "PNG": lambda: saved(CLEAN, "PNG"),
    "PNG with sRGB's profile": lambda: saved(CLEAN, "PNG", icc_profile=SRGB),
    "PNG with a damaged profile": lambda: saved(CLEAN, "PNG", icc_profile=b"nonsense"),
    "PNG with alpha": lambda: saved(with_hole(), "PNG"),
    "PNG with a palette": lambda: with_palette_hole("PNG"),
    "PNG with a color key": lambda: saved(with_hole().convert("RGB"), "PNG", transparency=(0,) * 3),
    "PNG of 16 bits": deep_png,
    "animated PNG": lambda: animation("PNG", disposal=1),
    "GIF": lambda: with_palette_hole("GIF"),
    "animated GIF": lambda: animation("GIF", disposal=2),
    "WebP with alpha": lambda: saved(with_hole(), "WEBP", lossless=True),
    "animated WebP": lambda: animation("WEBP", lossless=True),
    "BMP": lambda: saved(CLEAN, "BMP"),
    "TIFF of two pages": lambda: animation("TIFF", compression="tiff_lzw"),
    "TIFF in CMYK": lambda: saved(CLEAN.convert("CMYK"), "TIFF"),
}
LOSSY = {
    "progressive JPEG": lambda: saved(CLEAN, "JPEG", progressive=True, quality=95),
    "JPEG in CMYK": lambda: saved(CLEAN.convert("CMYK"), "JPEG", quality=95),
    "JPEG with a video after it": lambda: saved(CLEAN, "JPEG", quality=95) + b"\0\0\0\x18ftypmp42",
    "JPEG with damaged EXIF": lambda: saved(CLEAN, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\xff"),
    "JPEG with orientation 0": lambda: saved(CLEAN, "JPEG", exif=exif(0), quality=95),
    "MPO": lambda: animation("MPO", quality=95),
    "WebP": lambda: saved(CLEAN, "WEBP", quality=95),
}


@pytest.mark.parametrize("name", [*LOSSLESS, *LOSSY])
def test_a_file_gives_the_clean_picture_and_so_does_its_pil_image(name):
    data = (LOSSLESS | LOSSY)[name]()
    assert distance(data) <= (0 if name in LOSSLESS else 2)
    with warnings.catch_warnings(action="ignore"):
        image = Image.open(io.BytesIO(data))
    assert (pixels(image) == pixels(data)).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photo_is_turned_upright(format, orientation):
    data = saved(CLEAN, format, exif=exif(orientation), method=0)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert (upright.width < upright.height) == (5 <= orientation <= 8)
    assert distance(data, upright) == distance(Image.open(io.BytesIO(data)), upright) == 0


def test_a_png_may_have_its_exif_after_the_pixels():
    data = saved(CLEAN.transpose(Image.Transpose.ROTATE_90), "PNG")
    assert distance(data[:-12] + chunk(b"eXIf", exif(6).tobytes()[6:]) + data[-12:]) == 0


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bits_of_gray_are_scaled(format):
    deep = Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257)
    assert distance(saved(deep, format), GRAY) == 0


@pytest.mark.parametrize(
    ("depth", "kind", "row", "key"),
    [
        (2, 0, b"\x40", b"\0\1"),
        (16, 0, b"\x12\x34\0\0", b"\x12\x34"),
        (16, 2, b"\x12\x34" * 3 + b"\0" * 6, b"\x12\x34" * 3),
    ],
)
def test_a_transparent_color_is_white_at_any_depth(depth, kind, row, key):
    data = png(2, 1, depth, kind, b"\0" + row, chunk(b"tRNS", key))
    assert pixels(data).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("mode", sorted(set(Image.MODES) - {"1"}))
def test_a_pil_image_may_have_any_mode_and_is_not_changed(mode):
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, GRAY.size, np.repeat(np.asarray(GRAY), 2).tobytes())
    else:
        first = {"La": "LA", "RGBa": "RGBA", "PA": "P"}.get(mode, mode)
        image = (GRAY if mode in ("F", "I", "P", "PA") else CLEAN).convert(first).convert(mode)
    before = image.tobytes(), dict(image.info)
    is_gray = mode[0] in "FIP" or mode in ("L", "LA", "La")
    assert distance(image, GRAY if is_gray else CLEAN) < 1.5
    assert (image.tobytes(), image.info) == before


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "TIFF"])
def test_a_pil_image_must_be_read_before_its_file_is_closed(format, tmp_path):
    CLEAN.save(path := tmp_path / "picture", format)
    with Image.open(path) as unread, Image.open(path) as read:
        read.load()
    assert "whose file was closed" in refusal(unread)
    assert (pixels(read) == pixels(path.read_bytes())).all()


def test_floats_may_run_from_0_to_1():
    assert distance(Image.fromarray(np.asarray(GRAY, dtype=np.float32) / 255), GRAY) == 0


def test_the_colors_of_a_profile_are_brought_to_srgb():
    swapped = SRGB.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    red, green, blue = CLEAN.split()
    image = Image.merge("RGB", (green, red, blue))
    assert distance(saved(image, "PNG", icc_profile=swapped)) < 0.5


def test_inks_are_read_by_their_profile():
    """On this press, the first ink prints black, and the others print nothing."""
    identity = struct.pack(">9i", *(65536 * (each % 4 == 0) for each in range(9)))
    curve, corners = bytes(range(256)), b"\xff\x80\x80" * 8 + b"\0\x80\x80" * 8
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + curve * 4 + corners + curve * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + SRGB[24:128]
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    for inks, color in ((255, 0, 0, 0), "black"), ((0, 255, 255, 0), "white"):
        data = saved(Image.new("CMYK", (8, 8), inks), "JPEG", icc_profile=profile)
        assert distance(data, Image.new("RGB", (8, 8), color)) <= 1


@pytest.mark.parametrize(("limit", "size"), [(224_000, 560), (223_999, 280), (3500, 70)])
def test_a_jpeg_past_the_limit_is_decoded_smaller(monkeypatch, limit, size):
    monkeypatch.setattr(_files, "MAX_PIXELS", limit)
    data = saved(CLEAN.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif(6), subsampling=0)
    assert distance(data, CLEAN.reduce(560 // size)) < 2


def jpeg_that_claims(width, height, **options):
    data = saved(CLEAN, "JPEG", **options)
    return data.replace(struct.pack(">BHH", 8, 400, 560), struct.pack(">BHH", 8, height, width))


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: jpeg_that_claims(16320, 12240), (4080, 3060)),
        (lambda: jpeg_that_claims(8160, 6120, progressive=True), (2040, 1530)),
        (lambda: png(4096, 4096, 16, 6), (4096, 4096)),
        (lambda: saved(Image.new("RGB", (4032, 3024)), "WEBP", method=0), (4032, 3024)),
    ],
)
def test_the_largest_pictures_that_people_have_pass_the_check(make, size):
    file = open_image(make(), "it", UNLIMITED)
    assert (file.width, file.height) == size


def gif_that_claims(side):
    return saved(CLEAN, "GIF").replace(struct.pack("<HH", 560, 400), struct.pack("<HH", side, side))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "an empty file"),
        (lambda: b"Hello", "not an image of a known format; send one of JPEG, PNG"),
        (lambda: b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (lambda: saved(CLEAN.reduce(8), "AVIF"), "of the type AVIF"),
        (lambda: b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (lambda: b"<!DOCTYPE html>", "HTML"),
        (lambda: saved(CLEAN, "PDF"), "PDF"),
        (lambda: saved(CLEAN, "EPS"), "PostScript"),
        (lambda: saved(CLEAN, "PPM"), "not an image of a known format"),
        (lambda: "cat.jpg", "but is str"),
        (lambda: Image.new("RGB", (0, 5)), "no pixels"),
        (lambda: Image.new("1", (5000, 4000)), "5000 x 4000 pixels, but the limit is 16,777,216"),
        (lambda: png(4097, 4096, 8, 2), "4097 x 4096 pixels"),
        (lambda: png(70_000, 1, 8, 2), "65,535 on a side"),
        (lambda: gif_that_claims(10_000), "10000 x 10000 pixels"),
        (lambda: jpeg_that_claims(65000, 65000), "65000 x 65000 pixels"),
        (lambda: jpeg_that_claims(16320, 12240, progressive=True), "this progressive JPEG file"),
        (lambda: b"\xff\xd8" + b"\xff\xfe\0\2" * 50_000, "too many parts"),
    ],
)
def test_what_cannot_be_taken_is_refused_by_its_header(make, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        open_image(make(), "it", UNLIMITED)


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_an_error_of_the_request_or_else_a_picture(format):
    data, rng = saved(CLEAN.reduce(8), format, exif=exif(6)), random.Random(0)
    for share in (0.3, 0.6, 0.9):
        assert "cut short" in refusal(data[: int(share * len(data))])
    outcomes = set()
    for _ in range(150):
        damaged = bytearray(data)
        damaged[rng.randrange(min(len(data), 900))] = rng.randrange(256)
        try:
            outcomes.add(open_image(bytes(damaged), "it", UNLIMITED).width > 0)
            pixels(bytes(damaged))
        except InvalidRequestError as error:
            outcomes.add(error.param)
    assert outcomes <= {True, "it"}


def fails(read, data):
    try:
        read(open_image(bytes(data), "it", UNLIMITED), "it", UNLIMITED)
    except InvalidRequestError:
        return True
    return False


@pytest.mark.parametrize("progressive", [False, True])
def test_the_check_of_a_jpeg_refuses_just_what_decoding_would(progressive):
    data, rng = saved(CLEAN.reduce(8), "JPEG", progressive=progressive), random.Random(0)
    files = [data[:length] for length in range(len(data), 0, -37)]
    for _ in range(150):
        files.append(damaged := bytearray(data))
        damaged[rng.randrange(len(data))] = rng.choice([255, rng.randrange(256)])
    refusals = [fails(decode, each) for each in files]
    assert [fails(check, each) for each in files] == refusals
    assert set(refusals) == {False, True}


def test_a_photo_is_checked_without_the_memory_for_its_pixels():
    file = open_image(saved(Image.new("RGB", (4032, 3024)), "JPEG"), "it", UNLIMITED)
    sizes = []
    check(file, "it", SimpleNamespace(reserve=sizes.append, pause=lambda: None))
    assert sum(sizes) < 2 * file.width * file.height


def test_only_the_warnings_of_our_own_calls_are_silenced():
    """Python remembers each distinct warning for ever, and this one has a number of the file's."""
    frame = b"\0\0\0\0" + struct.pack("<HH", 560, 400)
    data = saved(CLEAN, "GIF").replace(frame, b"\0\0\0\0" + struct.pack("<HH", 9999, 9999))
    assert "9999 x 9999 pixels" in refusal(data)
    with pytest.raises(Image.DecompressionBombWarning):
        Image.open(io.BytesIO(data))


def test_a_jpeg_of_endless_scans_is_refused():
    data = saved(CLEAN, "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    assert "too many scans" in refusal(data[:-2] + last_scan * 1000 + data[-2:])


def test_the_texts_of_a_png_are_not_unpacked():
    (texts := PngImagePlugin.PngInfo()).add_text("workflow", "x" * 2**22, zip=True)
    assert distance(saved(CLEAN, "PNG", pnginfo=texts)) == 0


class Leaving:
    """Raises an error that Pillow would take for its own, at the given call."""

    def __init__(self, calls):
        self.calls = calls

    def pause(self, *size):
        self.calls -= 1
        if self.calls < 0:
            raise IndexError("left")

    reserve = pause


@pytest.mark.parametrize("format", [*FORMATS, None])
def test_leaving_gets_through_at_every_pause(format):
    image = saved(CLEAN, format) if format else CLEAN
    pixels(image, staying := Leaving(1000))
    num_calls = 1000 - staying.calls
    assert num_calls >= 5
    for calls in range(num_calls):
        with pytest.raises(IndexError, match="left"):
            pixels(image, Leaving(calls))


MEASURE = """
import ctypes, pathlib, re, sys
from triolet import InvalidRequestError
from triolet.model._encoders.vision._files import decode, open_image

ctypes.CDLL(None).mallopt(-3, 2**20)  # Large blocks go back to the system, as in the server.

def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

class Counting(list):
    reserve = list.append
    def pause(self): pass

for path in pathlib.Path(sys.argv[1]).iterdir():
    data, reserved = path.read_bytes(), Counting()
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    try:
        file = open_image(data, "it", reserved)
        decode(file, "it", reserved := Counting())
    except InvalidRequestError:
        pass
    print(path.name, status("VmHWM") - before, sum(reserved))
"""


def measure(files, folder):
    """Return each file's peak of memory and what was reserved for it, in a process of its own."""
    for name, data in files.items():
        (folder / name).write_bytes(data)
    lines = subprocess.check_output([sys.executable, "-c", MEASURE, folder], text=True)
    rows = {name: (int(a), int(b)) for name, a, b in map(str.split, lines.splitlines())}
    assert rows.keys() == files.keys()
    return rows


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_decoding_takes_no_more_than_it_reserves(tmp_path):
    large = with_hole().resize((2800, 2000), Image.Resampling.NEAREST)
    files = {
        "PNG": saved(large, "PNG", compress_level=1),
        "JPEG": saved(large.convert("CMYK"), "JPEG", progressive=True),
        "WEBP": saved(large, "WEBP", lossless=True, method=0, quality=0),
        "TIFF": saved(large, "TIFF", compression="packbits", strip_size=2**30),
    }
    for name, (peak, reserved) in measure(files, tmp_path).items():
        assert reserved / 3 < peak <= reserved <= DECODE_BYTES, name


def tags(entries, rest=b""):
    """The layout of both a TIFF file and EXIF data."""
    table = b"".join(struct.pack("<HHII", *each) for each in entries)
    return b"II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + table + bytes(4) + rest


def greedy_files():
    """Small files, for each of which `PIL.Image.open` alone takes over 50 MB."""
    numbers = random.Random(0).randbytes(4 * 10**6)
    # They are the resolution and the orientation, which should be one number each.
    fractions = tags([(274, 5, 250_000, 50), (282, 5, 250_000, 50), (296, 3, 1, 2)], numbers)
    pieces = (fractions[start : start + 60_000] for start in range(0, len(fractions), 60_000))
    segments = (b"\xff\xe1" + (len(it) + 8).to_bytes(2) + b"Exif\0\0" + it for it in pieces)
    texts = (chunk(b"zTXt", b"%d\0\0%b" % (n, zlib.compress(bytes(10**6)))) for n in range(60))
    gif = saved(CLEAN, "GIF", disposal=2, background=1)
    strips = [(256, 4, 1, 1), (257, 4, 1, 10**6), (273, 1, 10**6, 8), (278, 3, 1, 1)]
    return {
        "JPEG": b"\xff\xd8" + b"".join(segments) + saved(CLEAN, "JPEG")[2:],
        "PNG": png(1, 1, 8, 0, b"\0\0", *texts),
        "GIF": gif.replace(struct.pack("<HH", 560, 400), struct.pack("<HH", 9000, 9000)),
        "TIFF": tags(strips, bytes(10**6)),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_header_cannot_take_memory_that_was_not_reserved(tmp_path):
    for name, (peak, reserved) in measure(greedy_files(), tmp_path).items():
        assert peak <= reserved < 48 * 2**20, name
