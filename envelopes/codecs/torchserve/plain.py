"""Tensors as plain JSON values, for the APIs that name no datatype or shape."""

import base64
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from v2serve.envelopes.codecs.json_reader import decode_data
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.datatypes import Array, objects, widen
from v2serve.envelopes.errors import InvalidRequest, Mismatch, show
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import Answer, Tensor, TensorMetadata
from v2serve.envelopes.outputs import JsonText, to_plain
from v2serve.envelopes.shapes import MAX_RANK
from v2serve.envelopes.signature import LENGTHS_SUFFIX

_JSON_OUTPUT = "json"


def text_role(specs: Iterable[Mapping[str, Any]], preferred: str) -> str | None:
    """Finds the input or output that holds the text: the preferred one, or "text", or the only one of BYTES."""
    return _text_among([spec["name"] for spec in specs if spec["datatype"] == "BYTES"], preferred)


def text_output(answer: Answer, preferred: str) -> str | None:
    return _text_among([tensor.name for tensor in answer.outputs if tensor.datatype == "BYTES"], preferred)


def _text_among(names: list[str], preferred: str) -> str | None:
    for name in (preferred, "text"):
        if name in names:
            return name
    return names[0] if len(names) == 1 else None


def with_parameters(document: dict[str, Any], answer: Answer) -> dict[str, Any]:
    if answer.parameters:
        document["parameters"] = answer.parameters
    return document


def input_from(name: str, value: Any, spec: TensorMetadata | None) -> Tensor:
    """A lone value is one row. With no `spec`, numbers are FP32 unless all are whole."""
    data = value if isinstance(value, list) else [value]
    shape: list[int] = []
    leaf: Any = data
    while isinstance(leaf, list) and len(shape) <= MAX_RANK:
        shape.append(len(leaf))
        leaf = leaf[0] if leaf else None
    datatype = spec["datatype"] if spec else _guess_datatype(data, leaf, len(shape))
    if spec and not isinstance(value, list):
        shape = [1] * len(spec["shape"])
    if datatype == "BYTES" or (isinstance(leaf, dict) and not spec):
        files = [unwrapped(item) for item in data]
        if files and all(type(file) is bytes for file in files):
            return Tensor(name, "BYTES", objects(files).reshape(shape))
    try:
        array = decode_data(data, datatype, shape)
    except Mismatch as error:
        raise InvalidRequest(f"input {show(name)}: {error}") from None
    if datatype == "BYTES":
        active_limits.get().check_strings(array.size)
    return Tensor(name, datatype, array, from_json=True)


def unwrapped(value: Any) -> Any:
    """V1's form for bytes is {"b64": "..."}."""
    if type(value) is not dict or list(value) != ["b64"]:
        return value
    try:
        return base64.b64decode(value["b64"])
    except (ValueError, TypeError):
        raise InvalidRequest(f'expected base64 text in "b64", got {show(value["b64"])}') from None


def as_plain(array: Array) -> Any:
    if array.dtype.kind != "O":
        wide = widen(array)
        return to_plain(wide.astype(str).astype(float) if wide.dtype == np.float32 else wide)  # the shortest decimals
    return objects(list(map(_text_or_wrapped, array.flat))).reshape(array.shape).tolist()


def by_name(answer: Answer, is_lone: bool) -> dict[str, Any]:
    """Cuts each ragged row to its length. With `is_lone`, an output of one row loses its axis of rows."""
    outputs, plain = {tensor.name: tensor.data for tensor in answer.outputs}, {}
    for name, data in outputs.items():
        if not (name.endswith(LENGTHS_SUFFIX) and name.removesuffix(LENGTHS_SUFFIX) in outputs):
            value, lengths = _with_json(name, data), outputs.get(name + LENGTHS_SUFFIX)
            if lengths is not None and data.ndim > 1 and lengths.shape == data.shape[:1]:
                value = [row[:length] for row, length in zip(value, lengths.tolist(), strict=True)]
            plain[name] = value[0] if is_lone and data.shape[:1] == (1,) else value
    return plain


def by_row(answer: Answer) -> list[dict[str, Any]]:
    """Outputs that do not have the same number of rows are one prediction."""
    columns = by_name(answer, is_lone=False)
    counts = {len(column) if isinstance(column, list) else -1 for column in columns.values()}
    if len(counts) > 1 or -1 in counts:
        return [columns]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _with_json(name: str, array: Array) -> Any:
    """As `as_plain`, but what was a dict, or is in the output `json`, is not left inside a string."""
    if array.dtype.kind != "O":
        return as_plain(array)
    values = [
        _parsed(element) if name == _JSON_OUTPUT or type(element) is JsonText else _text_or_wrapped(element)
        for element in array.flat
    ]
    return objects(values).reshape(array.shape).tolist()


def _parsed(element: bytes) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(element, parse_constant=str)  # NaN becomes a string, as in any reply
        dumps(value)  # the writer refuses huge integers, and very deep nesting
        return value
    return _text_or_wrapped(element)


def _text_or_wrapped(element: bytes) -> Any:
    try:
        return element.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(element).decode()}


def _guess_datatype(data: list[Any], leaf: Any, depth: int) -> str:
    if type(leaf) is str:
        return "BYTES"
    if type(leaf) is bool:
        return "BOOL"
    return "INT64" if _are_whole(data, depth) else "FP32"


def _are_whole(values: Any, depth: int) -> bool:
    if depth and isinstance(values, list):
        return all(_are_whole(value, depth - 1) for value in values)
    return type(values) is int
