"""A model's signature in JSON Schema: as V2's tensors, and as plain nested values."""

from collections.abc import Iterable, Mapping
from typing import Any

from v2serve.envelopes.datatypes import FLOATS
from v2serve.envelopes.messages import ModelInfo, TensorMetadata
from v2serve.envelopes.signature import LENGTHS_SUFFIX

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
BOOLEAN: Schema = {"type": "boolean"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
_SESSION = {"sequence_id": {"type": ["string", "integer"]}, "sequence_start": BOOLEAN, "sequence_end": BOOLEAN}
_NOT_FINITE = {"enum": ["NaN", "Infinity", "-Infinity"]}


def list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def object_of(properties: Mapping[str, Schema], required: Iterable[str] = ()) -> Schema:
    return {"type": "object", "properties": dict(properties), "required": list(required)}


def parameters(info: ModelInfo, without: Iterable[str] = ()) -> dict[str, Schema]:
    every = dict.fromkeys(info.scheduling, INTEGER) | info.parameter_schemas | (_SESSION if info.sessions else {})
    return {name: schema for name, schema in every.items() if name not in without}


def infer_request(info: ModelInfo) -> Schema:
    inputs = list_of(_any_tensor([_tensor(spec, _input_element(spec, info)) for spec in info.inputs]))
    needed = [spec["name"] for spec in info.inputs if spec["name"] not in info.optional]
    if needed:
        inputs["allOf"] = [{"contains": object_of({"name": {"const": name}})} for name in needed]
    outputs = list_of(object_of({"name": STRING}, ["name"]))
    fields = {"id": STRING, "inputs": inputs, "parameters": object_of(parameters(info)), "outputs": outputs}
    return object_of(fields, ["inputs"])


def infer_reply(info: ModelInfo) -> Schema:
    tensors = [_tensor(spec, _element(spec)) for spec in info.outputs]
    if tensors:  # an output whose rows differ in length comes with their lengths
        tensors.append(object_of({"name": {"type": "string", "pattern": f"{LENGTHS_SUFFIX}$"}}))
    fields = {"model_name": STRING, "model_version": STRING, "id": STRING, "parameters": {"type": "object"}}
    return object_of(fields | {"outputs": list_of(_any_tensor(tensors))}, ["model_name", "outputs"])


def plain_inputs(info: ModelInfo, as_one_row: bool = False) -> Schema:
    """The inputs by name, each as nested lists."""
    fields = {}
    for spec in info.inputs:
        schema = _input_element(spec, info)
        for length in reversed(spec["shape"][1:] if as_one_row else spec["shape"]):
            schema = list_of(schema) | ({} if length == -1 else {"minItems": length, "maxItems": length})
        fields[spec["name"]] = schema
    return object_of(fields, [name for name in fields if name not in info.optional])


def plain_outputs(info: ModelInfo) -> Schema:
    return object_of({spec["name"]: {"description": f"{spec['datatype']} {spec['shape']}"} for spec in info.outputs})


def _tensor(spec: TensorMetadata, element: Schema) -> Schema:
    axes = [{"type": "integer", "minimum": 0} if length == -1 else {"const": length} for length in spec["shape"]]
    shape = list_of(INTEGER) | {"minItems": len(axes), "maxItems": len(axes)} | ({"prefixItems": axes} if axes else {})
    fields: dict[str, Schema] = {"name": {"const": spec["name"]}, "datatype": {"const": spec["datatype"]}}
    fields |= {"shape": shape, "data": list_of(element)}
    return {"title": spec["name"], **object_of(fields, fields)}


def _any_tensor(declared: list[Schema]) -> Schema:
    fields = {"name": STRING, "datatype": STRING, "shape": list_of(INTEGER), "data": list_of({})}
    return {"anyOf": declared} if declared else object_of(fields, fields)


def _input_element(spec: TensorMetadata, info: ModelInfo) -> Schema:
    return _element(spec) | info.element_schemas.get(spec["name"], {})


def _element(spec: TensorMetadata) -> Schema:
    if spec["datatype"] in FLOATS:
        return {"anyOf": [NUMBER, _NOT_FINITE]}
    return {"BYTES": STRING, "BOOL": BOOLEAN}.get(spec["datatype"], INTEGER)
