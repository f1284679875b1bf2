"""Writes JSON replies: straight from arrays with orjson, else with the standard library."""

import json
import math
from typing import Any

import numpy as np

from v2serve.envelopes.datatypes import Array, widen

try:
    import orjson

    FAST = True
except ImportError:
    FAST = False


def encode_data(array: Array) -> Any:
    """An array, flat, as a value for `dumps`. Raises UnicodeDecodeError for BYTES that are not text."""
    flat = array.ravel()
    if flat.itemsize == 2:
        flat = widen(flat)
    kind = flat.dtype.kind
    if kind == "O":
        return [element.decode() for element in flat]
    if kind == "f" and 0 in np.isfinite(flat).tobytes():  # quicker than `all` on a small array
        return [spell_float(value) for value in _to_list(flat)]
    if not FAST:
        return _to_list(flat)
    return flat if flat.flags.aligned else flat.copy()


def spell_float(value: float) -> float | str:
    """JSON has no NaN or infinity. Both tritonclient and kserve read these strings back as floats."""
    if math.isfinite(value):
        return value
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"


def dumps(document: Any) -> bytes:
    if FAST:
        return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


def _to_list(flat: Array) -> list[Any]:
    if flat.dtype == np.float32:
        # Text gives the shortest decimal, so that 0.1 is not written as 0.10000000149011612.
        return [float(text) for text in flat.astype(str).tolist()]
    return list(flat.tolist())


def as_event(text: bytes) -> bytes:
    """Wraps one line of JSON as a server-sent event."""
    return b"data: %s\n\n" % text
