"""Reads JSON bodies. With pysimdjson, numbers go straight into an array; anything unusual takes the plain path.

The fast path only ever accepts. Whatever it cannot vouch for is read again by the standard library, which
therefore words every refusal: the two paths cannot disagree about an error.
"""

import json
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from .datatypes import FLOATS, INTEGER_RANGES, Array, cast, misfit, objects
from .errors import InvalidRequest, Mismatch, show
from .messages import Buffer
from .shapes import MAX_RANK, resolve_shape

try:
    import orjson
    import simdjson

    FAST = True
except ImportError:
    FAST = False

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NON_FINITE = {None: math.nan, "NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# A parser keeps the memory of its largest document, some ten times the document's size.
_MAX_BYTES_FOR_KEPT_PARSER = 8 << 20
_kept = threading.local()


@dataclass(frozen=True, slots=True)
class _Numbers:
    """An input's data, already flat. `nesting` is None where it came flat."""

    flat: Array
    nesting: list[int] | None


@dataclass(frozen=True, slots=True)
class _TooLargeForFloat:
    text: str

    def __repr__(self) -> str:
        return self.text


class _Unusual(Exception):
    """The fast path cannot vouch for this body."""


def parse_body(body: Buffer) -> Any:
    """The body as plain values, but for tensor data that was read straight into arrays."""
    view = memoryview(body)
    if view[:3] == _BYTE_ORDER_MARK:
        view = view[3:]
    if FAST:
        try:
            return _parse_fast(view)
        except (_Unusual, ValueError, RuntimeError, TypeError, KeyError):
            pass
    try:
        text = str(view, json.detect_encoding(bytes(view[:4])))
        if not text.strip():
            raise InvalidRequest('the body is empty: expected a V2 request, {"inputs": [...]}')
        return json.loads(text, parse_float=_parse_float)
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"the body is not valid Unicode at byte {error.start}: expected JSON in UTF-8, "
            "or an Inference-Header-Content-Length header if binary tensors follow it"
        ) from None
    except ValueError as error:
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
    return cast(_floats(values, datatype) if datatype in FLOATS else _integers(values, datatype), datatype).reshape(
        shape
    )


def _parse_float(text: str) -> object:
    value = float(text)
    return _TooLargeForFloat(text) if math.isinf(value) else value


def _flatten(values: list[Any]) -> tuple[list[Any], list[int] | None]:
    nesting = [len(values)]
    while list in (kinds := set(map(type, values))):
        if len(kinds) > 1 or len(set(map(len, values))) > 1 or len(nesting) == MAX_RANK:
            raise Mismatch(f"expected data that is flat or evenly nested, got uneven lists at depth {len(nesting)}")
        nesting.append(len(values[0]))
        values = list(chain.from_iterable(values))
    return values, nesting if len(nesting) > 1 else None


def _texts(values: list[Any]) -> Array:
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


def _parse_fast(view: memoryview) -> dict[str, Any]:
    root = _parse_lazily(view)
    document = _members(root, but="inputs")
    inputs = root["inputs"]
    if not isinstance(inputs, simdjson.Array):
        raise _Unusual
    document["inputs"] = entries = []
    unverified = []
    lists_seen = 1 + isinstance(document.get("outputs"), list)
    for lazy in inputs:
        entry = _members(lazy, but="data")
        entries.append(entry)
        lists_seen += isinstance(entry.get("shape"), list)
        if "data" not in lazy:
            continue
        data = lazy["data"]
        numbers = _read_numbers(data, entry.get("datatype"))
        entry["data"] = numbers or _plain(data)
        if numbers:
            lists = _count_lists(numbers.nesting)
            unverified.append((data, lists))
            lists_seen += lists
        else:
            lists_seen += isinstance(entry["data"], list)
    # as_buffer also flattens lists that hide among the numbers. If every bracket is accounted for, none does.
    if unverified and _count_brackets(view) != lists_seen and any(d.mini.count(b"[") != n for d, n in unverified):
        raise _Unusual
    return document


def _parse_lazily(view: memoryview) -> Any:
    if len(view) <= _MAX_BYTES_FOR_KEPT_PARSER:
        try:
            return _kept.parser.parse(view)
        except (AttributeError, RuntimeError):  # no parser yet, or a traceback still holds its last document
            _kept.parser = simdjson.Parser()
            return _kept.parser.parse(view)
    return simdjson.Parser().parse(view)


def _members(lazy: Any, but: str) -> dict[str, Any]:
    if not isinstance(lazy, simdjson.Object):
        raise _Unusual
    keys = list(lazy.keys())
    # Of a repeated key simdjson finds the first and json the last. Each look-up is a scan, so keep them few.
    if len(keys) > 32 or len(set(keys)) < len(keys):
        raise _Unusual
    return {key: _plain(lazy[key]) for key in keys if key != but}


def _plain(value: Any) -> Any:
    # Not as_list: it trusts a length that stops counting at 2**24.
    return orjson.loads(value.mini) if isinstance(value, simdjson.Array | simdjson.Object) else value


def _read_numbers(data: Any, datatype: object) -> _Numbers | None:
    name = datatype.upper() if isinstance(datatype, str) else ""
    if not isinstance(data, simdjson.Array) or (name not in FLOATS and name not in INTEGER_RANGES):
        return None
    code, dtype = ("d", np.float64) if name in FLOATS else ("u", np.uint64) if name == "UINT64" else ("i", np.int64)
    try:
        flat = np.frombuffer(data.as_buffer(of_type=code), dtype)
    except (TypeError, ValueError):  # null, true, "NaN", or 2.0 for an integer
        return None
    nesting = [len(data)]
    first = data
    while len(first) and isinstance(first := first[0], simdjson.Array):
        nesting.append(len(first))
        if len(nesting) > MAX_RANK:
            raise _Unusual
    if len(nesting) == 1:
        return _Numbers(flat, None)
    if math.prod(nesting) != flat.size:
        raise _Unusual
    _check_even(iter(data), nesting[1:])
    return _Numbers(flat, nesting)


def _check_even(rows: Iterator[Any], nesting: list[int]) -> None:
    length, *deeper = nesting
    for row in rows:
        if type(row) is not simdjson.Array or len(row) != length:
            raise _Unusual
        if deeper:
            _check_even(iter(row), deeper)


def _count_lists(nesting: list[int] | None) -> int:
    return sum(math.prod(nesting[:depth]) for depth in range(len(nesting))) if nesting else 1


def _count_brackets(view: memoryview) -> int:
    return int(np.count_nonzero(np.frombuffer(view, np.uint8) == ord("[")))
