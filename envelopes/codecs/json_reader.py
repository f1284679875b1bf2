"""Reads JSON bodies. With pysimdjson, numbers go straight into an array; anything unusual takes the plain path.

The fast path only ever accepts. Whatever it is unsure of is read again by the standard library, which therefore
words every error: the two paths cannot disagree about one.
"""

import json
import marshal
import math
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from v2serve.envelopes.datatypes import FLOATS, INTEGER_RANGES, Array, cast, misfit, objects
from v2serve.envelopes.errors import InvalidRequest, Mismatch, show
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import Buffer
from v2serve.envelopes.shapes import MAX_RANK, resolve_shape

from .json_limits import check_counts

try:
    import orjson
    import simdjson

    FAST = True
except ImportError:
    FAST = False

_NON_FINITE = {None: math.nan, "NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# A parser keeps the memory of its largest document, some ten times the document's size.
_MAX_BYTES_FOR_KEPT_PARSER = 8 << 20
_PIECE_BYTES = 128 << 10
_kept = threading.local()
# simdjson stops counting a list's items at 2**24, and each item takes two bytes or more.
_MAX_OUTLINE_BYTES = 1 << 25
_DATA_LIST = re.compile(rb'"data"[ \t\r\n]*:[ \t\r\n]*(?=\[)')
# This marks where a list was cut out. No client can know it, so none can forge it.
_MARKER = secrets.token_hex(16)
_QUOTED_MARKER = f'"{_MARKER}%d"'.encode()
_BUFFER_TYPES = {
    **dict.fromkeys(FLOATS, ("d", np.dtype(np.float64))),
    **dict.fromkeys(INTEGER_RANGES, ("i", np.dtype(np.int64))),
    "UINT64": ("u", np.dtype(np.uint64)),
}


CutList = tuple[bytes, int, int]
"""A JSON text, with the start and the end of a list of numbers in it."""


@dataclass(slots=True)
class _Numbers:
    """An input's data, already flat. `nesting` is None where it came flat."""

    flat: Array
    nesting: list[int] | None


@dataclass(frozen=True, slots=True)
class _TooLargeForFloat:
    text: str

    def __repr__(self) -> str:
        return self.text


class _Unusual(Mismatch):
    """The fast path is unsure of this body."""


_FAST_PATH_ERRORS = (_Unusual, ValueError, RuntimeError, TypeError, KeyError, AttributeError)


def cut_out_numbers(text: bytes) -> tuple[bytes, list[CutList]]:
    """Returns the text's outline, which has a marker for each list of numbers under a "data" key, and those lists."""
    lists: list[CutList] = []
    found = _DATA_LIST.search(text)
    if not (found and FAST):
        return text, lists
    pieces: list[bytes] = []
    kept_from, most = 0, active_limits.get().fields
    while found:
        if not most:
            raise active_limits.get().too_many_strings()
        most -= 1
        start = found.end()
        # A list of numbers ends before the next quote or brace. A list of texts has no end there, and stays.
        stop = text.find(b'"', start)
        if stop < 0:
            stop = len(text)
        brace = text.find(b"}", start, stop)
        end = text.rfind(b"]", start, stop if brace < 0 else brace) + 1
        if end:
            pieces += text[kept_from:start], _QUOTED_MARKER % len(lists)
            lists.append((text, start, end))
            kept_from = end
        found = _DATA_LIST.search(text, stop)
    return b"".join(pieces) + text[kept_from:], lists


def parse_body(text: bytes, outline: bytes, lists: list[CutList]) -> Any:
    """The body as plain values, but for tensor data that was read straight into arrays."""
    limits = active_limits.get()
    check_counts(outline, limits, limits.lists)
    if len(text) > limits.lists and sum(text.count(b"[", start, end) for _, start, end in lists) > limits.lists:
        raise limits.too_many_lists(limits.lists)
    if FAST and len(outline) <= _MAX_OUTLINE_BYTES:
        with suppress(*_FAST_PATH_ERRORS):
            return _parse_fast(outline, lists)
    return _parse_plain(text)


def split_values(outline: bytes, lists: list[CutList]) -> tuple[bytes, Any, list[Any]] | None:
    """Splits a request into a key that holds its layout, its id, and its inputs' data. None means unusual."""
    try:
        document = _parse(outline, True) if FAST else _parse_plain(outline)
        request_id = document.pop("id", None)
        values: list[Any] = []
        used = 0
        for entry in document["inputs"]:
            data = entry.get("data")
            if type(data) is list:
                values.append(data)
                entry["data"] = []
            elif data is not None and data == f"{_MARKER}{used}":
                values.append(lists[used])
                used += 1
        if used == len(lists):
            return marshal.dumps(document, 2), request_id, values  # version 2 writes equal values as equal bytes
    except (InvalidRequest, *_FAST_PATH_ERRORS):
        pass
    return None


def decode_cut_list(cut: CutList, datatype: str, shape: list[int]) -> Array:
    """Reads a list of a known shape. After a Mismatch or a ValueError, only `parse_body` can tell what is wrong."""
    text, start, end = cut
    try:
        if text.find(b"[", start + 1, end) < 0:
            if end - start <= _PIECE_BYTES and datatype in _BUFFER_TYPES:
                code, dtype = _BUFFER_TYPES[datatype]
                flat = np.frombuffer(_parse(text[start:end], False).as_buffer(of_type=code), dtype)
                return cast(flat, datatype).reshape(shape)
        elif len(text) > active_limits.get().lists:
            raise _Unusual
        return decode_data(_read_numbers(text, start, end, datatype), datatype, shape)
    except _FAST_PATH_ERRORS:
        raise _Unusual from None


def _parse_fast(outline: bytes, lists: list[CutList]) -> Any:
    document = _parse(outline, True)
    unread = {f"{_MARKER}{index}": cut for index, cut in enumerate(lists)}
    if unread:
        for entry in document["inputs"]:
            data = entry.get("data")
            if type(data) is str and data in unread:
                entry["data"] = _read_numbers(*unread.pop(data), entry["datatype"].upper())
    if unread:  # a list stood somewhere else, such as among the parameters
        raise _Unusual
    return document


def _parse_plain(text: bytes) -> Any:
    try:
        return json.loads(text, parse_float=_parse_float)
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"the body is not valid Unicode at byte {error.start}: expected JSON in UTF-8, "
            "or an Inference-Header-Content-Length header if binary tensors follow it"
        ) from None
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and not error.doc.strip():
            raise InvalidRequest('the body is empty: expected a V2 request, {"inputs": [...]}') from None
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequest("the body's JSON is nested too deeply") from None


def decode_data(data: Any, datatype: str, shape: list[int]) -> Array:
    """An input's `data`, nested or flat, as an array of its datatype and true shape."""
    if isinstance(data, _Numbers):
        shape = resolve_shape(shape, data.flat.size, data.nesting)
        return cast(data.flat, datatype).reshape(shape)
    values, nesting = _flatten(data if isinstance(data, list) else [data])
    shape = resolve_shape(shape, len(values), nesting)
    if datatype == "BYTES":
        return _texts(values).reshape(shape)
    numbers = _floats(values, datatype) if datatype in FLOATS else _integers(values, datatype)
    return cast(numbers, datatype).reshape(shape)


def _parse_float(text: str) -> object:
    value = float(text)
    return _TooLargeForFloat(text) if math.isinf(value) else value


def _flatten(values: list[Any]) -> tuple[list[Any], list[int] | None]:
    nesting = [len(values)]
    kinds = set(map(type, values))
    while list in kinds:
        if len(kinds) > 1 or len(set(map(len, values))) > 1 or len(nesting) == MAX_RANK:
            raise Mismatch(f"expected data that is flat or evenly nested, got uneven lists at depth {len(nesting)}")
        nesting.append(len(values[0]))
        values = list(chain.from_iterable(values))
        kinds = set(map(type, values))
    return values, nesting if len(nesting) > 1 else None


def _texts(values: list[Any]) -> Array:
    active_limits.get().check_strings(len(values))
    elements = []
    for value in values:
        if not isinstance(value, str):
            raise Mismatch(f"expected BYTES values as strings, got {show(value)}")
        try:
            elements.append(value.encode())
        except UnicodeEncodeError:
            raise Mismatch(f"expected valid Unicode, got a lone surrogate in {show(value)}") from None
    return objects(elements)


def _floats(values: list[Any], datatype: str) -> Array:
    if not set(map(type, values)) <= {int, float}:
        values = [_one_float(value, datatype) for value in values]
    try:
        return np.array(values, np.float64)
    except OverflowError:
        raise misfit(max((value for value in values if type(value) is int), key=abs), datatype) from None


def _one_float(value: Any, datatype: str) -> Any:
    if type(value) in (int, float):
        return value
    if (value is None or isinstance(value, str)) and value in _NON_FINITE:
        return _NON_FINITE[value]
    raise misfit(value, datatype)


def _integers(values: list[Any], datatype: str) -> Array:
    exact = {int, bool} if datatype == "BOOL" else {int}
    if not set(map(type, values)) <= exact:
        for value in values:
            if type(value) not in exact and not (type(value) is float and value.is_integer()):
                raise misfit(value, datatype)
        values = list(map(int, values))
    low, high = INTEGER_RANGES[datatype]
    for extreme in (min(values, default=0), max(values, default=0)):
        if not low <= extreme <= high:
            raise misfit(extreme, datatype)
    return np.array(values, np.uint64 if datatype == "UINT64" else np.int64)


def loads(text: bytes) -> Any:
    """A quicker `json.loads`, which still reads what simdjson refuses, such as NaN or a huge integer."""
    if FAST and len(text) <= _MAX_BYTES_FOR_KEPT_PARSER:
        try:
            return _parse(text, True)
        except (ValueError, RuntimeError):
            pass
    return json.loads(text)


def _parse(text: Buffer, to_python: bool) -> Any:
    if len(text) <= _MAX_BYTES_FOR_KEPT_PARSER:
        try:
            return _kept.parser.parse(text, to_python)
        except (AttributeError, RuntimeError):  # no parser yet, or a traceback still holds its last document
            _kept.parser = simdjson.Parser()
            return _kept.parser.parse(text, to_python)
    return simdjson.Parser().parse(text, to_python)


def _read_numbers(text: bytes, start: int, end: int, datatype: str) -> _Numbers | list[Any]:
    if end - start > _PIECE_BYTES:
        flat = _read_flat_in_pieces(text, start, end, datatype)
        if flat is not None:
            return _Numbers(flat, None)
    data = _parse(memoryview(text)[start:end], False)
    try:
        code, dtype = _BUFFER_TYPES[datatype]
        flat = np.frombuffer(data.as_buffer(of_type=code), dtype)
    except (TypeError, ValueError, KeyError):  # null, true, 2.0 for an integer, or no datatype for numbers
        return list(orjson.loads(data.mini))
    if text.find(b"[", start + 1, end) < 0:
        return _Numbers(flat, None)
    nesting = [len(data)]
    first = data
    while len(first) and isinstance(first[0], simdjson.Array):
        first = first[0]
        nesting.append(len(first))
        if len(nesting) > MAX_RANK:
            raise _Unusual
    # as_buffer also flattens lists that hide among the numbers. If every bracket is accounted for, none does.
    brackets = np.count_nonzero(np.frombuffer(text, np.uint8, end - start, start) == ord("["))
    if math.prod(nesting) != flat.size or brackets != sum(math.prod(nesting[:depth]) for depth in range(len(nesting))):
        raise _Unusual
    _check_even(iter(data), nesting[1:])
    return _Numbers(flat, nesting)


def _read_flat_in_pieces(text: bytes, start: int, end: int, datatype: str) -> Array | None:
    """Small pieces stay in the CPU's cache. Returns None unless the list is flat and holds only numbers."""
    view, position, parts = memoryview(text), start + 1, []
    try:
        code, dtype = _BUFFER_TYPES[datatype]
        while position < end:
            stop = text.find(b",", position + _PIECE_BYTES, end)
            if stop < 0:
                stop = end - 1
            piece = b"".join((b"[", view[position:stop], b"]"))
            numbers = _parse(piece, False).as_buffer(of_type=code)
            if piece.find(b"[", 1) >= 0 or not numbers.size:
                return None
            parts.append(np.frombuffer(numbers, dtype))
            position = stop + 1
    except (TypeError, ValueError, KeyError):
        return None
    return np.concatenate(parts)


def _check_even(rows: Iterator[Any], nesting: list[int]) -> None:
    length, *deeper = nesting
    for row in rows:
        if type(row) is not simdjson.Array or len(row) != length:
            raise _Unusual
        if deeper:
            _check_even(iter(row), deeper)
