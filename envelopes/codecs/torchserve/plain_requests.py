"""Makes a `Handler`'s request from an API that names no tensors: a bare body, a form, or V1's instances."""

import re
from typing import Any

from v2serve.envelopes.codecs import needed_inputs
from v2serve.envelopes.codecs.forms import Part
from v2serve.envelopes.codecs.json_fields import BadField, parse_json, read_field
from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.envelopes.messages import ModelInfo, Request, Tensor, TensorMetadata

from .plain import input_from

# TorchServe's clients give their one field one of these names.
_ANY_INPUT = ("data", "body")
_FIRST_FIELD = re.compile(rb"([\w.-]{1,200})=")


def names_fields(body: bytes, info: ModelInfo) -> bool:
    first = _FIRST_FIELD.match(body)
    return first is not None and first[1].decode() in (*_ANY_INPUT, *_specs(info), *info.parameters)


def from_raw(body: bytes, kind: str, query: dict[str, Part], info: ModelInfo) -> tuple[Request, bool]:
    """Returns the request, and whether it is a single item, whose reply then has no axis of rows."""
    specs, parameters = _specs(info), _texts(query)
    is_json = kind.lower() == "application/json"
    document = _json_if_any(body) if is_json or (body.lstrip()[:1] == b"{" and not kind.startswith("text")) else None
    if isinstance(document, dict) and isinstance(document.get("instances"), list):
        return from_instances(document.pop("instances"), parameters | document, info), False
    if isinstance(document, dict) and (document.keys() & {*specs, *_ANY_INPUT} or not specs):
        parameters |= read_field(document, "parameters", dict, {})
        document.pop("parameters", None)
        return _request(document, parameters, info)
    is_value = is_json and not isinstance(document, dict)
    return _request({_ANY_INPUT[0]: parse_json(body) if is_value else Part(body, kind)}, parameters, info)


def from_fields(fields: dict[str, Part], info: ModelInfo) -> tuple[Request, bool]:
    unknown = [name for name in fields if name not in (*_specs(info), *info.parameters)]
    if len(unknown) == 1 and not fields.keys() & _specs(info).keys():  # a file under any name
        fields = {_ANY_INPUT[0] if name in unknown else name: part for name, part in fields.items()}
    return _request(dict(fields), {}, info)


def from_instances(instances: list[Any], others: dict[str, Any], info: ModelInfo) -> Request:
    """The body's other fields are parameters."""
    nested = read_field(others, "parameters", dict, {})
    parameters = {name: value for name, value in others.items() if name != "parameters"} | nested
    rows = [row if isinstance(row, dict) and list(row) != ["b64"] else {_ANY_INPUT[0]: row} for row in instances]
    for index, row in enumerate(rows):
        if row.keys() != rows[0].keys():
            raise InvalidRequest(f"instance {index} has the fields {show(list(row))}, unlike the first")
    names = rows[0] if rows else _ANY_INPUT[:1]
    columns = {name: [row[name] for row in rows] for name in names}
    return Request(dict(_input(name, values, info) for name, values in columns.items()), None, parameters)


def _request(values: dict[str, Any], parameters: dict[str, Any], info: ModelInfo) -> tuple[Request, bool]:
    specs = _specs(info)
    names = [name for name in values if name in (*specs, *_ANY_INPUT) or not (specs or name in info.parameters)]
    if not names:
        raise InvalidRequest(f"expected a body, or fields for the inputs {list(specs)}, got {show(list(values))}")
    inputs, is_lone = {}, True
    for given in names:
        value = values.pop(given)
        name, tensor = _input(given, value, info)
        if name in inputs:
            raise InvalidRequest(f"input {name!r} is given twice, once as {given!r}")
        is_one_text = not isinstance(value, list) and tensor.data.size == 1 and tensor.datatype == "BYTES"
        lacks_rows = name in specs and tensor.data.ndim < len(specs[name]["shape"])
        is_lone &= is_one_text or lacks_rows or type(value) in (int, float, bool)
        inputs[name] = tensor
    parts = {name: value for name, value in values.items() if isinstance(value, Part)}
    return Request(inputs, None, parameters | values | _texts(parts)), is_lone and info.batched


def _input(name: str, value: Any, info: ModelInfo) -> tuple[str, Tensor]:
    specs = _specs(info)
    if name in _ANY_INPUT and name not in specs and specs:
        name = "image" if _is_picture_for(info, value) else _only_input(info)
    spec = specs.get(name)
    if isinstance(value, Part):
        if spec and spec["datatype"] == "BYTES":
            return name, Tensor(name, "BYTES", objects([value.data]).reshape([1] * len(spec["shape"])))
        if not spec and value.content_type != "application/json":
            return name, Tensor(name, "BYTES", objects([value.data]))
        value = parse_json(value.data)
    return name, input_from(name, value, spec)


def _is_picture_for(info: ModelInfo, value: Any) -> bool:
    """Whether the model takes either a text or an image, as CLIP does, and this file is no text."""
    if not ({"text", "image"} <= set(info.optional) and isinstance(value, Part)):
        return False
    try:
        value.data.decode()
    except UnicodeDecodeError:
        return True
    return value.content_type.startswith("image/")


def _only_input(info: ModelInfo) -> str:
    needed = [spec["name"] for spec in needed_inputs(info)]
    if len(needed) > 1:
        raise InvalidRequest(f"the model needs the inputs {needed}: send a JSON object or a form that names each")
    return needed[0]


def _specs(info: ModelInfo) -> dict[str, TensorMetadata]:
    return {spec["name"]: spec for spec in info.inputs}


def _texts(parts: dict[str, Part]) -> dict[str, Any]:
    try:
        return {name: part.data.decode() for name, part in parts.items()}
    except UnicodeDecodeError:
        raise InvalidRequest(f"of the fields {show(list(parts))}, which name no input, one is not text") from None


def _json_if_any(body: bytes) -> Any:
    try:
        return parse_json(body)
    except BadField:
        return None
