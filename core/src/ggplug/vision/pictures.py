"""Reads pictures as people have them, and refuses the damaged and the huge."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

# This takes a phone's 64 megapixels and its panoramas, and is below where Pillow starts to warn.
MAX_PIXELS = 80_000_000
# JPEG's own limit. Resizing takes memory in proportion to a side, however thin the picture.
MAX_SIDE = 65_535

# A format -> how its files start, and the start of the names of Pillow's module and class for it.
_FORMATS = {
    "JPEG": (rb"\xff\xd8\xff", "Jpeg"),
    "PNG": (rb"\x89PNG", "Png"),
    "GIF": (rb"GIF8[79]a", "Gif"),
    "BMP": (rb"BM", "Bmp"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", "Tiff"),
    "WebP": (rb"RIFF....WEBP", "WebP"),
    "AVIF": (rb"....ftyp(?:....){0,12}avi[fs]", "Avif"),
}
# What people often have instead.
_OTHER_FORMATS = {
    "HEIC": rb"....ftyp(?:hei[cxms]|hev[cx]|m[is]f1)",
    "PDF": rb"%PDF",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "SVG or HTML": rb"\s*<",
}
_KNOWN = ", ".join(_FORMATS)

_ORIENTATION = 0x0112
# An EXIF orientation -> Pillow's transposition that sets it upright.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SIDEWAYS = (5, 6, 7, 8)


def read_picture(source: "bytes | Image") -> "Image":
    """The picture in RGB, upright and over white. An animation gives its first frame."""
    picture, orientation = _open(source)
    from PIL.Image import Transpose

    with _decoding(picture.format):
        picture.load()
        upright = _rgb(picture)
        if orientation in _TURNS:
            upright = upright.transpose(Transpose[_TURNS[orientation]])
    if upright is not picture:
        upright.info = {}  # With its EXIF data, it would be turned a second time.
    return upright


def picture_size(source: "bytes | Image") -> tuple[int, int]:
    """The width and height that `read_picture` gives, from the header alone."""
    picture, orientation = _open(source)
    width, height = picture.size
    return (height, width) if orientation in _SIDEWAYS else (width, height)


def _open(source: "bytes | Image") -> tuple["Image", int]:
    """The picture with only its header read, and its EXIF orientation."""
    try:
        from PIL.Image import Image
    except ImportError:
        raise InputError(
            "reading pictures needs Pillow; run `pip install 'ggplug[vision]'`"
        ) from None

    if isinstance(source, Image):
        picture, name = source, source.format or ""
        # Pillow decodes on first use, and for some formats it runs another program to do so.
        is_known = name in (*map(str.upper, _FORMATS), "MPO")
        if getattr(source, "tile", None) and not is_known:
            raise InputError(f"cannot read a picture in {name}; the formats are {_KNOWN}")
    elif isinstance(source, bytes | bytearray | memoryview):
        picture = _read_header(bytes(source))
    else:
        raise InputError(f"a picture must be bytes or a PIL image, not {type(source).__name__}")

    width, height = picture.size
    if min(width, height) < 1:
        raise InputError(f"the picture is empty: {width} × {height} pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(
            f"the picture is too large: {width:,} × {height:,} pixels, where the limits are "
            f"{MAX_PIXELS:,} in all and {MAX_SIDE:,} a side; scale it down"
        )
    return picture, _orientation(picture)


def _read_header(data: bytes) -> "Image":
    """`Image.open` would try every format that is installed, and hide why one failed."""
    for name, (start, stem) in _FORMATS.items():
        if re.match(start, data, re.DOTALL):
            if name in ("WebP", "AVIF"):
                _require_codec(name)
            reader = getattr(import_module(f"PIL.{stem}ImagePlugin"), f"{stem}ImageFile")
            with _decoding(name):
                picture: Image = reader(BytesIO(data))
            return picture
    if not data:
        raise InputError("the picture is empty: it has no bytes")
    for name, start in _OTHER_FORMATS.items():
        if re.match(start, data[:256], re.DOTALL):
            raise InputError(f"cannot read a picture in {name}; the formats are {_KNOWN}")
    raise InputError(
        f"this is not a picture: it starts with {data[:8]!r}; the formats are {_KNOWN}"
    )


def _require_codec(name: str) -> None:
    from PIL import features

    if name.lower() not in features.modules or not features.check_module(name.lower()):
        raise InputError(f"this build of Pillow cannot read {name}; upgrade it, or give a JPEG")


@contextmanager
def _decoding(name: str | None) -> Iterator[None]:
    from PIL.Image import DecompressionBombError

    try:
        yield
    except (DecompressionBombError, MemoryError) as error:
        raise InputError("the picture is too large to decode; scale it down") from error
    except Exception as error:  # Pillow's decoders raise a dozen kinds.
        kind = f"{name} picture" if name else "picture"
        raise InputError(f"the {kind} is damaged or cut short: {error!s:.200}") from error


def _orientation(picture: "Image") -> int:
    from PIL.Image import Image

    if picture.format == "TIFF":
        return 1  # Pillow turns these itself.
    try:
        # A PNG's own method would decode the pixels, to look for EXIF data behind them.
        return int(Image.getexif(picture).get(_ORIENTATION, 1))
    except Exception:  # Viewers show a picture whose EXIF data is damaged, too.
        return 1


def _rgb(picture: "Image") -> "Image":
    from PIL import Image

    if picture.mode[0] in "IF":
        picture = Image.fromarray(_eight_bits(picture))
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer = (picture.convert("LA") if picture.mode == "La" else picture).convert("RGBA")
    white = Image.new("RGB", picture.size, "white")
    white.paste(layer, mask=layer)
    return white


def _eight_bits(picture: "Image") -> NDArray[np.uint8]:
    """Pillow's own conversion of deep greys clips them, which leaves nearly all white."""
    values = np.nan_to_num(np.array(picture, np.float32), copy=False)
    # Wider types have no set range, so they are taken for the narrowest that holds them.
    peak = float(values.max())
    whites = (65_535,) if picture.mode.startswith("I;16") else (1, 255, 65_535)
    white = next((white for white in whites if peak <= white), peak)
    if "transparency" in picture.info:
        values[values == picture.info["transparency"]] = white
    values *= 255 / white
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
