"""Triton's raw binary request: no JSON at all, and one row of the model's only input."""

from v2serve.envelopes.codecs import needed_inputs
from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.errors import InvalidRequest, Mismatch
from v2serve.envelopes.messages import Buffer, ModelInfo, Request, Tensor

from .raw import decode_raw

_NEEDS = "with Inference-Header-Content-Length: 0 the body is one tensor's data, which needs"


def decode_bare(body: Buffer, info: ModelInfo) -> Request:
    needed = needed_inputs(info)
    if len(needed) != 1:
        raise InvalidRequest(f"{_NEEDS} a model that declares one input; this has {[spec['name'] for spec in needed]}")
    name, datatype, shape = needed[0]["name"], needed[0]["datatype"], needed[0]["shape"]
    shape = [1, *shape[1:]] if info.batched else shape
    try:
        if shape.count(-1) > 1 or (datatype == "BYTES" and set(shape) - {1, -1}):
            raise Mismatch(f"{_NEEDS} a shape that follows from its size, not {shape}")
        if datatype == "BYTES":
            data = objects([bytes(body)]).reshape([1] * len(shape))
        else:
            data = decode_raw(memoryview(body).toreadonly(), datatype, shape)
    except Mismatch as error:
        raise InvalidRequest(f"input {name!r}: {error}") from None
    return Request({name: Tensor(name, datatype, data)}, None, {"binary_data_output": True})
