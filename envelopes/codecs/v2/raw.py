"""Tensors as raw little-endian bytes: the binary tensor extension, and gRPC's raw contents."""

import struct
from collections.abc import Callable

import numpy as np

from v2serve.envelopes.datatypes import DTYPES, Array, objects
from v2serve.envelopes.errors import Mismatch
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import Buffer
from v2serve.envelopes.shapes import resolve_shape

_LENGTH = struct.Struct("<I")


def decode_raw(buffer: Buffer, datatype: str, shape: list[int]) -> Array:
    """Numbers come back as a view of the buffer, not a copy."""
    if datatype == "BYTES":
        flat = objects(_split_elements(buffer))
    else:
        dtype = DTYPES[datatype]
        if len(buffer) % dtype.itemsize:
            raise Mismatch(f"expected {dtype.itemsize} bytes for each {datatype} element, got {len(buffer)} bytes")
        flat = np.frombuffer(buffer, dtype)
        if datatype == "BOOL" and flat.view(np.uint8).max(initial=0) > 1:
            raise Mismatch(f"expected BOOL bytes of 0 or 1, got {flat.view(np.uint8).max()}")
    return flat.reshape(resolve_shape(shape, flat.size))


def raw_reader(datatype: str) -> Callable[[Buffer, str, list[int]], Array]:
    """The quickest way to read an input whose shape is known. Only BYTES and BOOL can hold invalid values."""
    return decode_raw if datatype in ("BYTES", "BOOL") else _view


def _view(buffer: Buffer, datatype: str, shape: list[int]) -> Array:
    return np.frombuffer(buffer, DTYPES[datatype]).reshape(shape)


def encode_raw(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    return b"".join(part for element in array.flat for part in (_LENGTH.pack(len(element)), element))


def _split_elements(buffer: Buffer) -> list[bytes]:
    view = memoryview(buffer)
    elements: list[bytes] = []
    position, limits = 0, active_limits.get()
    while position < len(view):
        if len(elements) == limits.strings:
            raise limits.too_many_strings()
        start = position + _LENGTH.size
        position = start + int.from_bytes(view[position:start], "little")
        if position > len(view):
            raise Mismatch(
                "expected each BYTES element as a 4-byte little-endian length and that many bytes, "
                f"but element {len(elements)} runs past the {len(view)} bytes that came"
            )
        elements.append(bytes(view[start:position]))
    return elements
