"""A request that is known to work, in the form that `curl -d` takes."""

import base64
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from v2serve.envelopes import InvalidRequest, Request, Spec, Tensor
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.codecs.v2.rest import encode_tensor
from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.errors import Mismatch
from v2serve.envelopes.example_requests import MAX_VALUES, pack_example
from v2serve.envelopes.outputs import to_input, to_plain
from v2serve.handlers.handler import Handler
from v2serve.handlers.pipeline import Pipeline

_MOST_VALUES, _MOST_CHARACTERS = 32, 1000


def shown_request(request: Request, specs: Mapping[str, Spec], file: str | None) -> str | None:
    """Returns the request's JSON, if that is short enough to show. A longer one goes to `file`, if there is one."""
    is_short = sum(tensor.data.size for tensor in request.inputs.values()) <= _MOST_VALUES
    if not is_short and not file:
        return None
    encoded = _encoded(request, specs)
    if encoded is None:
        return None
    if is_short and len(encoded) <= _MOST_CHARACTERS:
        return encoded.decode()
    if not file:
        return None
    draft = Path(f"{file}.{os.getpid()}")  # each worker writes it
    draft.write_bytes(encoded)
    draft.replace(file)
    return f"@{file}"


def packed_request(warm_up: Request | None, handler: Handler | Pipeline) -> str:
    """The request for `/openapi.json`: the warm-up's, or else the `example` of a handler that gets no warm-up."""
    request = warm_up
    if request is None and handler.example is not None:
        inputs = {name: to_input(name, value) for name, value in handler.example.items()}
        request = Request(inputs, None, dict(handler.example_parameters))
    if request is None or sum(tensor.data.size for tensor in request.inputs.values()) > MAX_VALUES:
        return ""
    encoded = _encoded(request, handler.inputs)
    return pack_example(encoded) if encoded else ""


def _encoded(request: Request, specs: Mapping[str, Spec]) -> bytes | None:
    try:
        tensors = [_as_sent(tensor, specs.get(name)) for name, tensor in request.inputs.items()]
        document = {"inputs": [encode_tensor(tensor, None) for tensor in tensors]}
        return dumps({**document, "parameters": to_plain(request.parameters)} if request.parameters else document)
    except (InvalidRequest, Mismatch):  # JSON cannot hold it
        return None


def _as_sent(tensor: Tensor, spec: Spec | None) -> Tensor:
    if spec is None or spec.encoding != "base64":
        return tensor
    return replace(
        tensor, data=objects([base64.b64encode(element) for element in tensor.data.flat]).reshape(tensor.shape)
    )
