import struct
import subprocess
import sys
import warnings
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from ggplug.errors import InputError
from ggplug.vision.pictures import MAX_PIXELS, MAX_SIDE, picture_size, read_picture
from support.seeded_towers import seeded_picture

FORMATS = ["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF"]
ORIENTATION = 0x0112
PICTURE = seeded_picture(48, 32)


def saved(picture, format="PNG", **options):
    file = BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def exif(orientation):
    data = Image.Exif()
    data[ORIENTATION] = orientation
    return data.tobytes()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_header(width, height):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"")


def distance(picture, other):
    assert (picture.mode, picture.size) == ("RGB", other.size)
    return np.abs(np.asarray(picture, int) - np.asarray(other, int)).mean()


def colours(picture):
    return np.asarray(read_picture(picture))[0].tolist()


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read(format):
    data = saved(PICTURE, format)
    assert distance(read_picture(data), PICTURE) < 15
    assert picture_size(data) == PICTURE.size


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_set_upright_once(format, orientation):
    stored = PICTURE.copy()
    stored.getexif()[ORIENTATION] = orientation
    upright, data = ImageOps.exif_transpose(stored), saved(PICTURE, format, exif=exif(orientation))
    for source in (data, Image.open(BytesIO(data))):
        assert picture_size(source) == upright.size
        assert distance(read_picture(source), upright) < 15
        assert distance(read_picture(read_picture(source)), upright) < 15


def test_the_size_agrees_with_the_picture_when_exif_data_follows_the_pixels():
    data = saved(PICTURE)
    data = data[:-12] + chunk(b"eXIf", exif(6).removeprefix(b"Exif\0\0")) + data[-12:]
    picture = read_picture(data)
    assert picture_size(data) == picture.size == picture_size(picture)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("data", [b"Exif\0\0rubbish", exif(6)[:-9], exif(77)])
def test_damaged_exif_data_is_ignored(data):
    assert read_picture(saved(PICTURE, "JPEG", exif=data)).size == PICTURE.size


def test_the_callers_picture_is_left_as_it_was():
    picture = Image.open(BytesIO(saved(PICTURE.convert("RGBA"), exif=exif(6))))
    read_picture(picture)
    assert (picture.mode, picture.size, picture.getexif()[ORIENTATION]) == ("RGBA", (48, 32), 6)


def test_what_is_transparent_is_white():
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 255, 128], [9, 8, 7, 255]]], np.uint8))
    assert colours(saved(rgba)) == [[255] * 3, [127, 127, 255], [9, 8, 7]]
    for mode in ("LA", "RGBa"):
        assert colours(rgba.convert(mode))[0] == [255] * 3
    assert colours(rgba.convert("LA").convert("La"))[0] == [255] * 3

    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([1, 2, 3, 4, 5, 6])
    for format in ("GIF", "PNG"):
        assert colours(saved(palette, format, transparency=0)) == [[255] * 3, [4, 5, 6]]
    assert colours(saved(palette.convert("RGB"), transparency=(1, 2, 3))) == [[255] * 3, [4, 5, 6]]


@pytest.mark.parametrize(
    ("mode", "format"),
    [("1", "PNG"), ("L", "JPEG"), ("P", "BMP"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
)
def test_other_modes_become_rgb(mode, format):
    picture = PICTURE.convert(mode)
    assert distance(read_picture(saved(picture, format)), picture.convert("RGB")) < 15


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (np.array([[0, 128 * 257, 65_535]], "<u2"), "PNG"),
        (np.array([[0, 128 * 257, 65_535]], ">u2"), "TIFF"),
        (np.array([[0, 128 * 257, 65_535]], np.int32), "TIFF"),
        (np.array([[np.nan, 0.502, 1]], np.float32), "TIFF"),
    ],
)
def test_deep_greys_are_scaled(values, format):
    assert colours(saved(Image.fromarray(values), format)) == [[0] * 3, [128] * 3, [255] * 3]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(format):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    data = saved(first, format, save_all=True, append_images=[second])
    assert distance(read_picture(data), first) < 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_file_is_refused(format):
    data = saved(PICTURE, format)
    for length in (24, len(data) // 2):
        with pytest.raises(InputError, match="damaged or cut short"):
            read_picture(data[:length])
    with pytest.raises(InputError, match="damaged or cut short"):
        picture_size(data[:12])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_gives_a_picture_or_an_input_error(format):
    generator, data = np.random.default_rng(0), saved(PICTURE.resize((12, 8)), format)
    for _ in range(30):
        damaged = bytearray(data)
        damaged[generator.integers(min(len(data), 300))] ^= 1 << generator.integers(8)
        try:
            picture = read_picture(damaged)
        except InputError:
            continue
        assert (picture.mode, picture.size) == ("RGB", picture_size(damaged))


@pytest.mark.parametrize("function", [read_picture, picture_size])
@pytest.mark.parametrize(
    "size", [(10_000, MAX_PIXELS // 10_000 + 1), (60_000, 60_000), (MAX_SIDE + 1, 1)]
)
def test_a_huge_picture_is_refused_from_its_header(function, size):
    with warnings.catch_warnings(action="error"), pytest.raises(InputError, match="too large"):
        function(png_header(*size))


def test_a_phones_largest_photo_is_taken():
    assert picture_size(png_header(9248, 6936)) == (9248, 6936)


@pytest.mark.parametrize("function", [read_picture, picture_size])
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (Image.new("RGB", (0, 4)), "empty"),
        (b"hello, world", "not a picture"),
        (saved(PICTURE, "PPM"), "not a picture"),
        (saved(PICTURE, "EPS"), "PostScript"),
        (Image.open(BytesIO(saved(PICTURE, "EPS"))), "EPS"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"<!DOCTYPE html>", "HTML"),
        ("photo.jpg", "bytes or a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_picture_is_named(function, source, cause):
    with pytest.raises(InputError, match=cause):
        function(source)


def test_without_pillow_the_package_imports_and_names_the_extra():
    code = (
        "import sys; sys.modules['PIL'] = None\n"
        "import ggplug.vision.pictures as pictures; pictures.read_picture(b'')"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert "InputError: reading pictures needs Pillow" in result.stderr
    assert "ggplug[vision]" in result.stderr
