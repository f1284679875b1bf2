"""A request as it is typed on the command line: a file, or NAME=VALUE for each input."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from typer import BadParameter

from v2serve.envelopes import InvalidRequest, Tensor, V2Error
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.errors import Mismatch
from v2serve.envelopes.outputs import to_array, to_tensor

INPUTS_HELP = (
    "A file that holds a V2 request (- for standard input), or NAME=VALUE for each input. "
    "A value is text, JSON like [[1, 2]], or @FILE. Repeat a name for more rows."
)


def typed_request(
    inputs: list[str], params: list[str], outputs: Sequence[str], declared: Callable[[], list[dict[str, Any]]]
) -> tuple[bytes, dict[str, str]]:
    """Returns the body and the headers. `declared` returns the model's inputs."""
    if len(inputs) == 1 and ("=" not in inputs[0] or _is_file(inputs[0])):
        if params or outputs:
            raise BadParameter("a request from a file has its own parameters and outputs")
        return _read(inputs[0]), {"Content-Type": "application/json"}
    specs = {spec["name"]: spec for spec in declared()}
    tensors = [_tensor(name, values, specs) for name, values in _pairs(inputs).items()]
    return encode_request(tensors, typed_parameters(params), outputs)


def typed_parameters(params: list[str]) -> dict[str, Any]:
    return {name: _parameter(values) for name, values in _pairs(params).items()}


def _pairs(arguments: list[str]) -> dict[str, list[str]]:
    pairs: dict[str, list[str]] = {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not equals:
            raise BadParameter(f"expected NAME=VALUE, got {argument!r}")
        pairs.setdefault(name, []).append(value)
    return pairs


def _tensor(name: str, values: list[str], declared: dict[str, Any]) -> Tensor:
    spec = declared.get(name, {})
    if not spec and len(declared) == 1:
        (spec,) = declared.values()
    if spec.get("datatype") != "BYTES":
        try:
            rows = [_numbers(value) for value in values]
            return to_tensor(name, rows[0] if len(rows) == 1 else rows)
        except (ValueError, Mismatch, V2Error):
            if spec:
                raise InvalidRequest(
                    f"input {name!r}: expected {spec['datatype']} numbers, like [[1, 2]], got {values}"
                ) from None
    return Tensor(name, "BYTES", objects([element for value in values for element in _elements(value)]))


def _numbers(value: str) -> Any:
    if value.startswith("@") and value.endswith(".npy") and _is_file(value[1:]):
        return np.load(value[1:], allow_pickle=False)
    if value.startswith("@") and _is_file(value[1:]):
        value = _read(value[1:]).decode("utf-8-sig")
    array = to_array(json.loads(value if value.lstrip().startswith("[") else f"[{value}]"))
    if array.dtype.kind == "O":
        raise ValueError
    return array


def _elements(value: str) -> list[bytes]:
    if value.startswith("@") and (_is_file(value[1:]) or (" " not in value and Path(value).suffix)):
        return [_read(value[1:])]
    parsed = _parameter([value])
    is_list = isinstance(parsed, list) and parsed and all(isinstance(item, str) for item in parsed)
    return [text.encode(errors="surrogateescape") for text in (parsed if is_list else [value])]


def _parameter(values: list[str]) -> Any:
    if len(values) > 1:
        return values
    try:
        return json.loads(values[0])
    except ValueError:
        return values[0]


def _is_file(name: str) -> bool:
    try:
        return Path(name).is_file()
    except OSError:  # The text is too long to be a file's name.
        return False


def _read(name: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise InvalidRequest(f"{name}: {error.strerror}") from None
