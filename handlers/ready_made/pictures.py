"""Decodes an uploaded image as a person sees it."""

import io
import math
import re
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from v2serve.handlers import InvalidRequest, Request
from v2serve.runtime.truncation import note_cuts

from .base import IMAGE_LIMITS
from .picture_repairs import load_repaired
from .pretrained import require
from .strips import Process, check_sides, fit_strip

Image = require("PIL.Image", "image")
IcoImagePlugin = require("PIL.IcoImagePlugin", "image")

DEFAULT_MAX_PIXELS = IMAGE_LIMITS["max_pixels"]
# Pillow's other formats are rare, and some are not safe to open: for EPS it runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "QOI", "PCX", "PSD", "SGI", "TGA")
_FORMAT_NAMES = (
    "PNG, JPEG, WebP, GIF, BMP or TIFF file (or HEIC, AVIF, JPEG 2000, Netpbm, QOI, PCX, PSD, SGI, TGA or ICO)"
)
# The first box of the file lists its brands, and these are HEVC's.
_HEIC_START = re.compile(rb"....ftyp(?:....){0,8}he(?:i[cxms]|v[cx])", re.DOTALL)
_ICON_START = b"\0\0\1\0"
_TILE_SIDES = (322, 323)
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MORE_FRAMES = "has more frames"
# Two threads that overlap in `catch_warnings` would leave the whole process's warnings off.
_warnings_lock = threading.Lock()

Row = TypeVar("Row")


def convert_images(
    request: Request, name: str, convert: Callable[[Any], Row], process: Process, options: dict[str, Any]
) -> list[Row]:
    """Reads the input `name`, of files or of pixels. One image is held at a time, as it may be far larger than its row.

    `process` is called only to try what the model does with thin pictures.
    `options` has the handler's `max_pixels` and `max_images`.
    """
    given = request[name]
    check_count(request, name, options["max_images"])
    read: Callable[..., Any] = decode_image if given.dtype == object else from_pixels
    rows, have_more_frames = [], []
    for index, item in enumerate(given):
        label = f"input {name!r}, image {index}"
        image = read(item, options["max_pixels"], label)
        rows.append(convert(fit_strip(image, process, label)))
        have_more_frames.append(has_more_frames(image))
    note_frames(request, have_more_frames)
    return rows


def check_count(request: Request, name: str, max_images: int) -> None:
    if len(request[name]) > max_images:
        raise InvalidRequest(f"input {name!r}: expected at most {max_images} images, got {len(request[name])}")


def decode_image(encoded: bytes, max_pixels: int, label: str) -> Any:
    """Returns the first frame or page as an upright RGB image. Transparent parts become white."""
    load = partial(_load, max_pixels=max_pixels, label=label)
    try:
        with _warnings_lock, warnings.catch_warnings(action="ignore"):
            try:
                stored = load(encoded)
            except InvalidRequest:
                raise
            except Exception:
                stored = load_repaired(encoded, load)
                if stored is None:
                    raise
            image = to_rgb(_upright(stored))
            image.info[_MORE_FRAMES] = _is_animated(stored, encoded)
    except InvalidRequest:
        raise
    except ImportError as error:
        raise InvalidRequest(f"{label}: send a JPEG, as the server cannot read this HEIC file: {error}") from None
    except Image.DecompressionBombError:
        raise InvalidRequest(f"{label}: it has more than the limit of {max_pixels} pixels") from None
    except Image.UnidentifiedImageError:
        raise InvalidRequest(
            f"{label}: expected a {_FORMAT_NAMES} with a whole header, got bytes that start {encoded[:12]!r}"
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidRequest(f"{label}: the file is damaged: {error}") from None
    return image


def _open(encoded: bytes) -> Any:
    if encoded.startswith(_ICON_START):  # `Image.open` would decode an icon before its size is checked
        return IcoImagePlugin.IcoFile(io.BytesIO(encoded)).frame(0)
    if _HEIC_START.match(encoded):
        return require("pillow_heif", "heic").HeifImageFile(io.BytesIO(encoded))
    return Image.open(io.BytesIO(encoded), formats=_FORMATS)


def _load(encoded: bytes, max_pixels: int, label: str) -> Any:
    image = _open(encoded)
    check_size(image.width, image.height, max_pixels, label)  # from the header, before a pixel is decoded
    tile = math.prod(image.tag_v2.get(side, 1) for side in _TILE_SIDES) if image.format == "TIFF" else 0
    if tile > max(max_pixels, 1 << 20):
        raise InvalidRequest(f"{label}: one of its tiles is more than the limit of {max_pixels} pixels")
    image.load()
    return image


def _upright(image: Any) -> Any:
    """Pillow's `exif_transpose` writes all the tags anew, and so fails on an odd one that does not matter here."""
    turn = None
    with suppress(Exception):  # a viewer also shows a picture as it is stored, if its EXIF cannot be read
        turn = _TURNS.get(image.getexif().get(_ORIENTATION))
    return image if turn is None else image.transpose(turn)


def _is_animated(image: Any, encoded: bytes) -> bool:
    if image.format in ("MPO", "PSD"):  # a camera's previews, and layers that are merged already, are no loss
        return False
    try:
        # To find out, Pillow reads on in a GIF, which would change the loaded frame.
        return bool(getattr(_open(encoded) if image.format == "GIF" else image, "is_animated", False))
    except Exception:  # what follows the first frame is no picture
        return False


def has_more_frames(image: Any) -> bool:
    return bool(image.info.get(_MORE_FRAMES))


def note_frames(request: Request, have_more: list[bool]) -> None:
    rows = [row for row, has_more in enumerate(have_more) if has_more]
    note_cuts(request, rows, lambda row: f"input 'image', image {row}: only the first of its frames can be read")


def from_pixels(pixels: np.ndarray[Any, Any], max_pixels: int, label: str) -> Any:
    """`pixels` has the axes height, width and channels."""
    height, width, channels = pixels.shape
    if channels not in (1, 3, 4):
        raise InvalidRequest(f"{label}: expected height, width, and 1, 3 or 4 channels, got shape {list(pixels.shape)}")
    check_size(width, height, max_pixels, label)
    return to_rgb(Image.fromarray(pixels[..., 0] if channels == 1 else pixels))


def grey_png() -> bytes:
    """Makes an image for the warm-up."""
    file = io.BytesIO()
    Image.new("RGB", (64, 64), "grey").save(file, "PNG")
    return file.getvalue()


def check_size(width: int, height: int, max_pixels: int, label: str) -> None:
    if width * height > max_pixels:
        raise InvalidRequest(f"{label}: {width} by {height} is more than the limit of {max_pixels} pixels")
    check_sides(width, height, label)


def to_rgb(image: Any) -> Any:
    if image.mode.startswith("I;16"):  # a plain conversion would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):  # these modes do not say which value is white, so the values decide
        values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0).clip(0)
        white = next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
        image = Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        with suppress(ValueError, TypeError):  # a table of transparent colours may not fit the picture
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")
