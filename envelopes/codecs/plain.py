"""Tensors as plain JSON values, for the APIs that name no datatype or shape."""

from collections.abc import Iterable, Mapping
from typing import Any

from v2serve.envelopes.errors import InvalidRequest, Mismatch, show
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import Tensor
from v2serve.envelopes.shapes import MAX_RANK

from .json_reader import decode_data

_GUESSED = {str: "BYTES", bool: "BOOL"}


def text_role(specs: Iterable[Mapping[str, Any]], own_name: str) -> str | None:
    """Which input or output is the text: the one of that name, or "text", or the only one of BYTES."""
    names = [spec["name"] for spec in specs if spec["datatype"] == "BYTES"]
    return next((name for name in (own_name, "text") if name in names), names[0] if len(names) == 1 else None)


def input_from(name: str, value: Any, spec: Mapping[str, Any] | None) -> Tensor:
    """A lone value is one row. With no `spec`, numbers are FP32 unless all are whole."""
    data = value if isinstance(value, list) else [value]
    shape: list[int] = []
    leaf: Any = data
    while isinstance(leaf, list) and len(shape) <= MAX_RANK:
        shape.append(len(leaf))
        leaf = leaf[0] if leaf else None
    datatype = (
        spec["datatype"] if spec else _GUESSED.get(type(leaf)) or ("INT64" if _are_whole(data, len(shape)) else "FP32")
    )
    if spec and not isinstance(value, list):
        shape = [1] * len(spec["shape"])
    try:
        array = decode_data(data, datatype, shape)
    except Mismatch as error:
        raise InvalidRequest(f"input {show(name)}: {error}") from None
    if datatype == "BYTES":
        active_limits.get().check_strings(array.size)
    return Tensor(name, datatype, array, from_json=True)


def _are_whole(values: Any, depth: int) -> bool:
    return (
        all(_are_whole(own, depth - 1) for own in values) if depth and isinstance(values, list) else type(values) is int
    )
