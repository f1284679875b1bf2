"""What OpenAI's routes share: the model's name in the body, and the form of errors."""

import json
import re
from itertools import chain, islice
from typing import Any

from v2serve.envelopes.errors import V2Error, http_status, show
from v2serve.envelopes.messages import Buffer, Reply

from . import Served
from .json_fields import BadField, parse_fields

MAX_INPUTS = 2048
_MODEL_FIELD = re.compile(rb'"model"[ \t\r\n]{0,256}+:[ \t\r\n]{0,256}+"([ !#-\[\]-~]{0,256}+)"')
_MAX_MODEL_FIELDS = 64
_STRETCH_BYTES = 256 << 10
# Whatever such a body holds, parsing it takes a few milliseconds.
_MAX_BYTES_PARSED_TO_ROUTE = 64 << 10


def read_model_name(body: Buffer) -> str:
    """For the front: one scan, which makes no objects of the texts. `read_fields` checks what it found."""
    # In stretches that overlap by more than a match, as other threads wait while a pattern is searched for.
    stretches = (
        _MODEL_FIELD.finditer(body, at, at + _STRETCH_BYTES + 1024) for at in range(0, len(body), _STRETCH_BYTES)
    )
    names = {found[1].decode() for found in islice(chain.from_iterable(stretches), _MAX_MODEL_FIELDS)}
    if len(names) == 1:
        return names.pop()
    if len(body) <= _MAX_BYTES_PARSED_TO_ROUTE:
        return _model_name(parse_fields(body, '"model"'))
    raise BadField(
        "model",
        f'expected one "model" field, in plain UTF-8, in a body of over {_MAX_BYTES_PARSED_TO_ROUTE} bytes, '
        f"got {show(sorted(names))}",
    )


def read_fields(body: Buffer, model: Served, needed: str) -> dict[str, Any]:
    fields = parse_fields(body, f'"model" and "{needed}"')
    if (name := _model_name(fields)) != model.name:
        raise BadField("model", f'expected one "model" field, got {show([name, model.name])}')
    return fields


def refuse(error: V2Error) -> Reply:
    status = http_status(error)
    details = {
        "message": error.message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": getattr(error, "field", None),
        "code": {401: "invalid_api_key", 404: "model_not_found"}.get(status),
    }
    return Reply(status, json.dumps({"error": details}).encode())


def _model_name(fields: dict[str, Any]) -> str:
    name = fields.get("model")
    if not isinstance(name, str):
        raise BadField("model", f'expected "model" as the name of a model, got {show(name)}')
    return name
