"""What OpenAI's routes share: the model's name in the body, and the form of errors."""

import json
import re
from collections.abc import Mapping, Set
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from v2serve.envelopes.codecs import Served
from v2serve.envelopes.codecs.json_fields import BadField, parse_fields, without_nulls
from v2serve.envelopes.errors import V2Error, http_status, show
from v2serve.envelopes.messages import Answer, Buffer, ModelInfo, Reply

MAX_INPUTS = 2048
_MODEL_FIELD = re.compile(rb'"model"[ \t\r\n]{0,256}+:[ \t\r\n]{0,256}+"([ !#-\[\]-~]{0,256}+)"')
_GIVEN_MODEL = re.compile(rb'"(model)"[ \t\r\n]{0,256}+:[ \t\r\n]{0,256}+[^n]')  # not null
_MAX_MODEL_FIELDS = 64
_NOTES = ("truncated", "truncated_rows", "ignored_parameters")
_STRETCH_BYTES = 256 << 10
# Whatever such a body holds, parsing it takes a few milliseconds.
_MAX_BYTES_PARSED_TO_ROUTE = 64 << 10


def scan(pattern: re.Pattern[bytes], body: Buffer) -> set[str]:
    """Returns group 1 of the first few matches, without parsing the body. A match must be under 1 KiB."""
    # A search blocks other threads, so it goes by stretches, which overlap by more than a match.
    stretches = (pattern.finditer(body, at, at + _STRETCH_BYTES + 1024) for at in range(0, len(body), _STRETCH_BYTES))
    return {found[1].decode(errors="replace") for found in islice(chain.from_iterable(stretches), _MAX_MODEL_FIELDS)}


def read_model_name(body: Buffer) -> str:
    """The front routes by this name. The worker checks it against the parsed body, in `read_fields`."""
    names = scan(_MODEL_FIELD, body)
    if len(names) == 1:
        return names.pop()
    if len(body) <= _MAX_BYTES_PARSED_TO_ROUTE:
        return _model_name(parse_fields(body, '"model"'))
    raise BadField(
        "model",
        f'expected one "model" field, in plain UTF-8, in a body of over {_MAX_BYTES_PARSED_TO_ROUTE} bytes, '
        f"got {show(sorted(names))}",
    )


def parse_to_route(body: Buffer) -> dict[str, Any] | None:
    """Parses a small body that has nested objects, as a scan could take a nested field for a top-level one."""
    if len(body) <= _MAX_BYTES_PARSED_TO_ROUTE and bytes(body).count(b"{") > 1:
        with suppress(V2Error):  # the worker says what is wrong
            return parse_fields(body, '"model"')
    return None


def find_model_name(body: Buffer) -> str | None:
    """Reads the model's name on a route that may leave it out."""
    return read_model_name(body) if scan(_GIVEN_MODEL, body) else None


def read_fields(body: Buffer, model: Served, needed: str) -> dict[str, Any]:
    """The body's fields that are not null."""
    fields = parse_fields(body, f'"model" and "{needed}"')
    check_model_name(fields, model)
    if fields["model"] != model.name and fields["model"] != read_model_name(body):
        raise BadField("model", f'expected one "model" field, got {show([fields["model"], model.name])}')
    return without_nulls(fields)


def check_model_name(fields: dict[str, Any], model: Served) -> None:
    name = _model_name(fields)
    if name != model.name and "/" not in name:  # the front has found a hub id's model
        raise BadField("model", f'expected one "model" field, got {show([name, model.name])}')


def has_tensors(info: ModelInfo, inputs: Set[str], outputs: Set[str]) -> bool:
    return inputs <= {spec["name"] for spec in info.inputs} and outputs <= {spec["name"] for spec in info.outputs}


def refuse_unsupported(fields: Mapping[str, Any], unsupported: Mapping[str, tuple[Any, ...]]) -> None:
    """`unsupported` has the options that would change the answer, each with the values that ask for nothing."""
    for name, harmless in unsupported.items():
        if name in fields and fields[name] not in harmless:
            raise BadField(name, f'"{name}" is not supported, and was {show(fields[name])}: leave it out')


def notes_of(answer: Answer) -> dict[str, Any]:
    """What was cut or ignored, as further fields of a reply."""
    return {key: answer.parameters[key] for key in _NOTES if key in answer.parameters}


def refuse(error: V2Error) -> Reply:
    status = http_status(error)
    details = {
        "message": error.message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": None,
        "code": {401: "invalid_api_key", 404: "model_not_found"}.get(status),
    }
    if isinstance(error, BadField):
        details |= {"param": error.field, "code": error.code}
    return Reply(status, json.dumps({"error": details}).encode())


def refuse_unknown_route(method: str, path: str) -> Reply:
    message = f"v2serve has no route {method} {show(path)}; to generate text, use POST /v1/chat/completions"
    details = {"message": message, "type": "invalid_request_error", "param": None, "code": "unknown_url"}
    return Reply(404, json.dumps({"error": details}).encode())


def _model_name(fields: dict[str, Any]) -> str:
    name = fields.get("model")
    if not isinstance(name, str):
        raise BadField("model", f'expected "model" as the name of a model, got {show(name)}')
    return name
