"""Walks a serialized ModelInferRequest without parsing it, in work that the limits bound."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from google.protobuf.message import DecodeError

from v2serve.envelopes.errors import InvalidRequest
from v2serve.envelopes.limits import RequestLimits
from v2serve.envelopes.shapes import MAX_RANK

MODEL_NAME, MODEL_VERSION, ID, PARAMETERS, INPUTS, OUTPUTS, RAW_INPUT_CONTENTS = range(1, 8)
_SHAPE, _CONTENTS = 3, 5
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10
# Each tensor may come with its raw contents, an output and a parameter.
_TOP_FIELDS_FOR_EACH_TENSOR = 4


class Field(NamedTuple):
    number: int
    start: int
    value: int
    """The position of its value, after its tag and its length."""
    end: int


@lru_cache(1024)
def field_prefix(number: int, length: int) -> bytes:
    """The tag and the length that go before a field of bytes, or before a nested message."""
    prefix = bytearray([number << 3 | _DELIMITED])
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return bytes(prefix)


def top_fields(view: memoryview, limits: RequestLimits) -> list[Field]:
    """If the message is cut short, its last field ends past the view."""
    fields = []
    for field in _scan(view, 0, len(view)):
        fields.append(Field(*field))
        if len(fields) > _TOP_FIELDS_FOR_EACH_TENSOR * (limits.tensors + 1):
            raise limits.too_many_tensors()
    return fields


def check_nested(view: memoryview, fields: list[Field], limits: RequestLimits) -> None:
    """Refuses too many strings, parameters or axes inside the tensors."""
    pending = [(number == INPUTS, value, end) for number, _, value, end in fields if number in (INPUTS, OUTPUTS)]
    left = limits.fields
    if sum(end - value for _, value, end in pending) <= left:
        return
    while pending:
        is_input, start, stop = pending.pop()
        shape_bytes = 0
        for number, _, value, end in _scan(view, start, stop):
            left -= 1
            if left < 0:
                raise limits.too_many_strings()
            if is_input and number == _CONTENTS:
                pending.append((False, value, min(end, stop)))
            elif is_input and number == _SHAPE:
                shape_bytes += end - value
                if shape_bytes > MAX_RANK * _MAX_VARINT_BYTES:
                    raise InvalidRequest(f"expected shapes of at most {MAX_RANK} axes")


def _scan(view: memoryview, position: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields plain tuples in the order of `Field`, as there may be very many."""
    while position < stop:
        tag, value = _varint(view, position)
        if tag & 7 == _DELIMITED:
            length, value = _varint(view, value)
            end = value + length
        elif tag & 7 == _VARINT:
            _, end = _varint(view, value)
        elif tag & 7 in _FIXED_SIZES:
            end = value + _FIXED_SIZES[tag & 7]
        else:
            raise DecodeError
        # To protobuf, a field of another wire type than the declared one is an unknown field.
        yield tag >> 3 if tag & 7 == _DELIMITED else 0, position, value, end
        position = end


def _varint(view: memoryview, position: int) -> tuple[int, int]:
    if view[position] < 0x80:
        return view[position], position + 1
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        byte = view[position + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError
