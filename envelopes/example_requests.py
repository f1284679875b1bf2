"""A model's example request, as it travels from a worker to the front, which shows it in `/openapi.json`."""

import base64
import json
import zlib
from typing import Any

MAX_VALUES = 1 << 20
_MAX_PACKED_BYTES = 2 << 20


def pack_example(body: bytes) -> str:
    """The front keeps one for every model. A made-up image is a megabyte of JSON, and packs into a few kilobytes."""
    packed = zlib.compress(body, 1)
    return base64.b64encode(packed).decode() if len(packed) <= _MAX_PACKED_BYTES else ""


def unpack_example(packed: str) -> dict[str, Any] | None:
    return json.loads(zlib.decompress(base64.b64decode(packed))) if packed else None
