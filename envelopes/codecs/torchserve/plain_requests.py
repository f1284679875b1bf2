"""Requests for our own handlers from the APIs that name no tensors: a bare body, a form's fields, or V1's instances."""

import re
from typing import Any

from v2serve.envelopes.codecs.forms import Part
from v2serve.envelopes.codecs.json_fields import BadField, parse_json, read_field
from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.envelopes.messages import ModelInfo, Request, Tensor

from .plain import input_from

# What TorchServe's clients call their one field.
_ANY_INPUT = ("data", "body")
_FIRST_FIELD = re.compile(rb"([\w.-]{1,200})=")


def names_fields(body: bytes, info: ModelInfo) -> bool:
    first = _FIRST_FIELD.match(body)
    return first is not None and first[1].decode() in (
        *_ANY_INPUT,
        *_specs(info),
        *info.parameters,
    )


def from_raw(body: bytes, kind: str, query: dict[str, Part], info: ModelInfo) -> tuple[Request, bool]:
    """Also whether it is one item, whose answer then has no axis of rows."""
    specs, parameters = _specs(info), _texts(query)
    is_json = kind.lower() == "application/json"
    document = _json_if_any(body) if is_json or (body.lstrip()[:1] == b"{" and not kind.startswith("text")) else None
    if isinstance(document, dict) and isinstance(document.get("instances"), list):
        return from_instances(document.pop("instances"), parameters | document, info), False
    if isinstance(document, dict) and (document.keys() & {*specs, *_ANY_INPUT} or not specs):
        parameters |= read_field(document, "parameters", dict, {})
        values = {name: own for name, own in document.items() if name != "parameters"}
        return _request(values, parameters, info)
    is_value = is_json and not isinstance(document, dict)
    return _request({_ANY_INPUT[0]: parse_json(body) if is_value else Part(body, kind)}, parameters, info)


def from_fields(fields: dict[str, Part], info: ModelInfo) -> tuple[Request, bool]:
    unknown = [name for name in fields if name not in (*_specs(info), *info.parameters)]
    if len(unknown) == 1 and not fields.keys() & _specs(info).keys():  # a file under any name
        fields = {_ANY_INPUT[0] if name in unknown else name: part for name, part in fields.items()}
    return _request(dict(fields), {}, info)


def from_instances(instances: list[Any], others: dict[str, Any], info: ModelInfo) -> Request:
    """The body's other fields are parameters."""
    parameters = {name: own for name, own in others.items() if name != "parameters"} | read_field(
        others, "parameters", dict, {}
    )
    by_name = [own if isinstance(own, dict) and list(own) != ["b64"] else {_ANY_INPUT[0]: own} for own in instances]
    if odd := [index for index, own in enumerate(by_name) if own.keys() != by_name[0].keys()]:
        raise InvalidRequest(f"instance {odd[0]} has the fields {show(list(by_name[odd[0]]))}, unlike the first")
    columns = {name: [own[name] for own in by_name] for name in (by_name[0] if by_name else _ANY_INPUT[:1])}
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
        is_item = not isinstance(value, list) and tensor.data.size == 1 and tensor.datatype == "BYTES"
        is_lone &= (
            is_item or type(value) in (int, float, bool) or tensor.data.ndim < len(specs.get(name, {}).get("shape", ()))
        )
        inputs[name] = tensor
    parts = {name: own for name, own in values.items() if isinstance(own, Part)}
    return Request(inputs, None, parameters | values | _texts(parts)), is_lone and info.batched


def _input(name: str, value: Any, info: ModelInfo) -> tuple[str, Tensor]:
    specs = _specs(info)
    if name in _ANY_INPUT and name not in specs and specs:
        name = _only_input(specs, info)
    spec = specs.get(name)
    if isinstance(value, Part):
        if spec["datatype"] == "BYTES" if spec else value.content_type != "application/json":
            return name, Tensor(name, "BYTES", objects([value.data]).reshape([1] * len(spec["shape"]) if spec else 1))
        value = parse_json(value.data)
    return name, input_from(name, value, spec)


def _only_input(specs: dict[str, Any], info: ModelInfo) -> str:
    """Where all are optional, as an image's forms are, the first."""
    needed = [name for name in specs if name not in info.optional] or list(specs)[:1]
    if len(needed) > 1:
        raise InvalidRequest(f"the model needs the inputs {needed}: send a JSON object or a form that names each")
    return needed[0]


def _specs(info: ModelInfo) -> dict[str, Any]:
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
