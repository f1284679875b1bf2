"""Decodes an uploaded image as a person sees it."""

import io
import math
import threading
import warnings
from typing import Any

import numpy as np

from v2serve.handlers import InvalidRequest, Request
from v2serve.runtime.truncation import note_cuts

from .pretrained import require

Image = require("PIL.Image", "image")
ImageOps = require("PIL.ImageOps", "image")

DEFAULT_MAX_PIXELS = 50_000_000
# Processors scale the shorter side up, so a thin strip would become an enormous image.
MAX_ASPECT_RATIO = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_TILE_SIDES = (322, 323)
_MORE_FRAMES = "has more frames"
# Two threads that overlap in `catch_warnings` would leave the whole process's warnings off.
_warnings_lock = threading.Lock()


def decode_image(encoded: bytes, max_pixels: int, label: str) -> Any:
    """Returns the first frame or page as an upright RGB image. Transparent parts become white."""
    try:
        with _warnings_lock, warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
            check_size(image.width, image.height, max_pixels, label)  # from the header, before a pixel is decoded
            tile = math.prod(image.tag_v2.get(side, 1) for side in _TILE_SIDES) if image.format == "TIFF" else 0
            if tile > max(max_pixels, 1 << 20):
                raise InvalidRequest(f"{label}: one of its tiles is more than the limit of {max_pixels} pixels")
            # A camera's JPEG may hold previews, which are no loss.
            has_more = image.format != "MPO" and getattr(image, "is_animated", False)
            ImageOps.exif_transpose(image, in_place=True)
            image.load()
            image = to_rgb(image)
            image.info[_MORE_FRAMES] = has_more
    except InvalidRequest:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequest(f"{label}: it has more than the limit of {max_pixels} pixels") from None
    except Image.UnidentifiedImageError:
        raise InvalidRequest(
            f"{label}: expected a PNG, JPEG, WebP, GIF, BMP or TIFF file, got bytes that start {encoded[:8]!r}"
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidRequest(f"{label}: the file is damaged: {error}") from None
    return image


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
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequest(f"{label}: expected sides within {MAX_ASPECT_RATIO} to 1, got {width} by {height}")


def to_rgb(image: Any) -> Any:
    if image.mode.startswith("I;16"):  # a plain conversion would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):  # these modes do not say which value is white, so the values decide
        values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0).clip(0)
        white = next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
        image = Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
