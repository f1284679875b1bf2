"""Thin pictures. Many processors scale the shorter side up, which would make such a picture enormous."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from v2serve.handlers import InvalidRequest

_MAX_ASPECT_RATIO = 200
# Resizing takes memory in proportion to the longer side, however thin the picture is.
_MAX_STRIP_LENGTH = 65_535
_PROBE_SIDE, _PROBE_LENGTH = 32, 256

Process = Callable[[Any], Any]
"""Returns the values that the model gets for an image."""


def by_processor(processor: Any) -> Process:
    return lambda image: processor(images=[image], return_tensors="pt")["pixel_values"].numpy()


def check_sides(width: int, height: int, label: str) -> None:
    short, long = sorted((width, height))
    if not short or long > max(_MAX_STRIP_LENGTH, _MAX_ASPECT_RATIO * short):
        expected = f"sides within {_MAX_ASPECT_RATIO} to 1, or of 1 to {_MAX_STRIP_LENGTH} pixels"
        raise InvalidRequest(f"{label}: expected {expected}, got {width} by {height}")


def fit_strip(image: Any, process: Process, label: str) -> Any:
    """Returns an image that is safe to process. It lacks only what the processor would have cropped off."""
    short, long = sorted(image.size)
    margin = (long - _MAX_ASPECT_RATIO * short) // 2
    if margin <= 0:
        return image
    with suppress(Exception):  # a model's own processor may not take the probes
        plain = image.crop((0, 0, _PROBE_LENGTH, _PROBE_SIDE))
        plain.paste("black", (0, 0, *plain.size))
        marked = plain.copy()
        marked.paste("white", (0, 0, _PROBE_SIDE, _PROBE_SIDE))
        processed = process(plain)
        if processed.shape == process(plain.resize((_PROBE_SIDE, _PROBE_SIDE))).shape:
            if not np.array_equal(processed, process(marked)):  # it squeezes the whole picture into one size
                return image
            is_wide = image.width == long
            return image.crop((margin, 0, long - margin, short) if is_wide else (0, margin, short, long - margin))
    raise InvalidRequest(
        f"{label}: this model keeps a picture's proportions, so expected sides within {_MAX_ASPECT_RATIO} to 1, "
        f"got {image.width} by {image.height}"
    )
