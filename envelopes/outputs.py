"""Turns whatever a handler returned into named tensors."""

import json
import sys
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from .codecs.json_writer import spell_float
from .datatypes import BF16, DATATYPES, DTYPES, FLOATS, Array, cast, objects, widen
from .errors import BadOutput, InvalidRequest, Kind, Mismatch, V2Error, show
from .messages import Parameters, Request, Response, Tensor

DEFAULT_OUTPUT = "predictions"
_NUMERIC_DATATYPES = {dtype: name for dtype, name in DATATYPES.items() if name != "BYTES"}
_TEXTS = (str, bytes, bytearray, memoryview, Mapping)


class JsonText(bytes):
    """An element that was a dict. The APIs that write plain JSON give it as JSON again."""


def as_response(result: object, sole_name: str = DEFAULT_OUTPUT) -> Response:
    if not isinstance(result, Response):
        return Response(result if is_mapping(result) else {sole_name: result})
    if type(result.outputs) is dict or is_mapping(result.outputs):
        return result
    return Response({sole_name: result.outputs}, result.parameters)


def is_mapping(value: object) -> TypeGuard[Mapping[Any, Any]]:
    return type(value) is dict or isinstance(value, Mapping)  # the second test alone is slow


def wanted_tensors(response: Response, request: Request) -> list[Tensor]:
    """The outputs that the request asked for, in its order."""
    given = response.outputs
    for name in request.outputs:
        if name not in given:
            raise InvalidRequest(f"unknown output {show(name)}: the model gave {show(list(given))}")
    tensors = []
    for name in request.outputs or given:
        tensors.append(to_tensor(name, given[name]))
    return tensors


def reply_parameters(response: Response) -> Parameters:
    if not response.parameters:
        return {}
    try:
        return {str(name): to_plain(value) for name, value in response.parameters.items()}
    except Mismatch as error:
        raise V2Error(Kind.INTERNAL, f"the reply's parameters: {error}") from None


def to_tensor(name: object, value: Any, datatype: str | None = None) -> Tensor:
    """With a `datatype`, floats may change width and integers may too, if they fit; nothing else is converted."""
    if type(value) is np.ndarray and type(name) is str:  # the usual case, which needs no conversion
        found = _NUMERIC_DATATYPES.get(value.dtype)
        if found and (datatype is None or datatype == found):
            return Tensor(name, found, value, {})
    if not isinstance(name, str):
        if not isinstance(name, int | np.integer):
            raise BadOutput(name, "expected a string as its name")
        name = str(name)
    if isinstance(value, Tensor):
        array = value.data
        fits = type(array) is np.ndarray and _NUMERIC_DATATYPES.get(array.dtype) == value.datatype
        if fits and value.name == name and datatype is None:
            return _without_transport(value) if value.parameters else value
        if not datatype and value.datatype in DTYPES:
            datatype = value.datatype
        value = array
    try:
        array = to_array(value)
        found = DATATYPES[array.dtype]
        if datatype is None or datatype == found:
            return Tensor(name, found, array)
        untyped = isinstance(value, list | tuple | int)  # Python's 1 is as good a float as 1.0
        if not array.size:  # it has no value to be of the wrong type
            return Tensor(name, datatype, np.empty(array.shape, DTYPES[datatype]))
        if _family(found) != _family(datatype) and not (untyped and "INT" in found and datatype in FLOATS):
            raise Mismatch(f"expected datatype {datatype}, the handler returned {found}")
        return Tensor(name, datatype, cast(array, datatype))
    except Mismatch as error:
        raise BadOutput(name, str(error)) from None


def _without_transport(tensor: Tensor) -> Tensor:
    """An input that the handler returns still has the request's binary_data_size, which the reply must not."""
    try:
        parameters = to_plain({key: value for key, value in tensor.parameters.items() if key != "binary_data_size"})
    except Mismatch as error:
        raise BadOutput(tensor.name, f"its parameters: {error}") from None
    return Tensor(tensor.name, tensor.datatype, tensor.data, parameters)


def to_input(name: str, value: Any) -> Tensor:
    """Makes an input for a request in this process, by the rules for outputs."""
    try:
        return to_tensor(name, value)
    except BadOutput as error:
        problem = (
            error.message.partition(": ")[2].replace("the handler returned", "got").replace(": return Ragged(rows)", "")
        )
        raise InvalidRequest(f"input {show(name)}: {problem}") from None


def to_array(value: Any) -> Array:
    """An array of one of the V2 datatypes. Text becomes `bytes`, and a dict its JSON."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "OUST":
            return _from_nested(array.tolist()).reshape(array.shape) if array.size else array.astype(object)
        if array.dtype not in DATATYPES:
            array = array.astype(array.dtype.newbyteorder("="))
        if array.dtype not in DATATYPES:
            raise Mismatch(f"V2 has no datatype for {array.dtype}")
        return array
    if is_torch_tensor(value):
        return from_torch(value)
    return _from_nested(value)


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # if nobody imported it, this is no tensor
    return torch is not None and isinstance(value, torch.Tensor)


def from_torch(tensor: Any) -> Array:
    """Shares the memory of a tensor that is on the CPU."""
    torch = sys.modules["torch"]
    try:
        if tensor.dtype == torch.bfloat16:
            bits: Array = tensor.detach().view(torch.int16).numpy(force=True)
            return bits.view(BF16)
        array: Array = tensor.numpy(force=True)
    except TypeError:
        raise Mismatch(f"V2 has no datatype for a {tensor.layout} tensor of {tensor.dtype}") from None
    return array if array.dtype in DATATYPES else to_array(array)


def to_plain(value: Any) -> Any:
    """Nested values as JSON can hold them."""
    if isinstance(value, float):
        return spell_float(float(value))
    if isinstance(value, str):
        _encode_text(value)
        return str(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return to_plain(widen(np.asarray(value)).tolist())
    if is_torch_tensor(value):
        return to_plain(from_torch(value))
    raise Mismatch(f"JSON cannot hold a {type(value).__name__}")


def _family(datatype: str) -> str:
    if datatype in FLOATS:
        return "float"
    return "integer" if "INT" in datatype else datatype


def _from_nested(value: Any) -> Array:
    if isinstance(value, _TEXTS):
        return objects([_to_bytes(value)]).reshape(())
    if isinstance(value, int | float):
        return _from_numbers([value]).reshape(())
    if not isinstance(value, list | tuple):
        raise Mismatch(
            f"expected a tensor, array, list, number, str or bytes, the handler returned {type(value).__name__}"
        )
    if all(type(item) in (bool, int, float) for item in value):
        return _from_numbers(value)
    if all(isinstance(item, _TEXTS) for item in value):
        return objects([_to_bytes(item) for item in value])
    rows = [to_array(item) for item in value]
    if len({row.shape for row in rows}) > 1:
        raise Mismatch(f"its rows differ in shape, {show([list(row.shape) for row in rows])}: return Ragged(rows)")
    dtypes = {row.dtype for row in rows}
    if len(dtypes) > 1:
        if DTYPES["BYTES"] in dtypes:
            raise Mismatch("it mixes text and numbers")
        if {dtype.kind for dtype in dtypes} == {"i", "u"}:  # numpy would make them floats
            return _from_numbers([n for row in rows for n in row.reshape(-1).tolist()]).reshape(-1, *rows[0].shape)
        rows = [widen(row) for row in rows]
    return np.stack(rows)


def _from_numbers(numbers: Any) -> Array:
    kinds = set(map(type, numbers))
    if kinds == {bool}:
        return np.array(numbers, np.bool_)
    try:
        if not kinds or any(issubclass(kind, float) for kind in kinds):
            return np.array(numbers, np.float64)
        if max(numbers) >= 1 << 63 and min(numbers) >= 0:
            return np.array(numbers, np.uint64)
        return np.array(numbers, np.int64)
    except OverflowError:
        raise Mismatch("it holds an integer that no V2 datatype can") from None


def _to_bytes(value: Any) -> bytes:
    if type(value) is JsonText:
        return value
    if isinstance(value, Mapping):
        return JsonText(_encode_text(json.dumps(to_plain(value), ensure_ascii=False)))
    return _encode_text(value) if isinstance(value, str) else bytes(value)


def _encode_text(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise Mismatch("it holds text that is not valid Unicode (a lone surrogate)") from None
