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

_MOST_VALUES, _MOST_CHARACTERS = 32, 1000


def shown_request(request: Request, specs: Mapping[str, Spec], file: str | None) -> str | None:
    """Returns the request's JSON, if that is short enough to show. A longer one goes to `file`, if there is one."""
    is_short = sum(tensor.data.size for tensor in request.inputs.values()) <= _MOST_VALUES
    if not is_short and not file:
        return None
    try:
        tensors = [_as_sent(tensor, specs.get(name)) for name, tensor in request.inputs.items()]
        document = {"inputs": [encode_tensor(tensor, None) for tensor in tensors]}
    except InvalidRequest:  # it is not text
        return None
    encoded = dumps({**document, "parameters": request.parameters} if request.parameters else document)
    if is_short and len(encoded) <= _MOST_CHARACTERS:
        return encoded.decode()
    if not file:
        return None
    draft = Path(f"{file}.{os.getpid()}")  # each worker writes it
    draft.write_bytes(encoded)
    draft.replace(file)
    return f"@{file}"


def _as_sent(tensor: Tensor, spec: Spec | None) -> Tensor:
    if spec is None or spec.encoding != "base64":
        return tensor
    return replace(
        tensor, data=objects([base64.b64encode(element) for element in tensor.data.flat]).reshape(tensor.shape)
    )
