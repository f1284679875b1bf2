"""The codec of OpenAI's `POST /v1/embeddings`."""

import base64
import json
import re
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from v2serve.envelopes.datatypes import cast, objects
from v2serve.envelopes.errors import Kind, V2Error, show
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import Answer, Buffer, Reply, Request, Tensor

from . import Codec, Served
from .json_census import check_counts
from .json_writer import dumps, encode_data

MAX_INPUTS = 2048
_MODEL_FIELD = re.compile(rb'"model"[ \t\r\n]{0,256}+:[ \t\r\n]{0,256}+"([ !#-\[\]-~]{0,256}+)"')
_MAX_MODEL_FIELDS = 64
_STRETCH_BYTES = 256 << 10
# Whatever such a body holds, parsing it takes a few milliseconds.
_MAX_BYTES_PARSED_TO_ROUTE = 64 << 10


class _BadField(V2Error):
    def __init__(self, field: str | None, message: str) -> None:
        super().__init__(Kind.INVALID, message)
        self.field = field


def read_model_name(body: Buffer) -> str:
    """For the front: one scan, which makes no objects of the texts. `decode` checks that it found the right field."""
    # In stretches that overlap by more than a match, as other threads wait while a pattern is searched for.
    stretches = (
        _MODEL_FIELD.finditer(body, at, at + _STRETCH_BYTES + 1024) for at in range(0, len(body), _STRETCH_BYTES)
    )
    names = {found[1].decode() for found in islice(chain.from_iterable(stretches), _MAX_MODEL_FIELDS)}
    if len(names) == 1:
        return names.pop()
    if len(body) <= _MAX_BYTES_PARSED_TO_ROUTE:
        return _model_name(_parse(body))
    raise _BadField(
        "model",
        f'expected one "model" field, in plain UTF-8, in a body of over {_MAX_BYTES_PARSED_TO_ROUTE} bytes, '
        f"got {show(sorted(names))}",
    )


def decode(body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Callable[[Answer], Reply]]:
    fields = _parse(body)
    if (name := _model_name(fields)) != model.name:
        raise _BadField("model", f'expected one "model" field, got {show([name, model.name])}')
    described = model.describe()
    names = [[spec["name"] for spec in described.get(role, ())] for role in ("inputs", "outputs")]
    if "text" not in names[0] or "embedding" not in names[1]:
        raise _BadField("model", f"model {name!r} is no embedding model: it needs input 'text' and output 'embedding'")
    encoding = fields.get("encoding_format") or "float"
    if encoding not in ("float", "base64"):
        raise _BadField("encoding_format", f'expected "encoding_format" float or base64, got {show(encoding)}')
    options = {key: fields[key] for key in ("dimensions", "normalize", "truncate") if fields.get(key) is not None}
    for key, value in options.items():
        if not isinstance(value, int) or abs(value) >= 1 << 63:
            expected = "a count" if key == "dimensions" else "a boolean"
            raise _BadField(key, f'expected "{key}" as {expected}, got {show(value)}')
    texts = _texts(fields.get("input"))
    active_limits.get().check_strings(texts.data.size)
    request = Request({"text": texts}, None, options, {"embedding": {}})
    return request, partial(_encode, encoding)


def refuse(error: V2Error) -> Reply:
    details = {
        "message": error.message,
        "type": "invalid_request_error" if error.kind.http < 500 else "server_error",
        "param": getattr(error, "field", None),
        "code": "model_not_found" if error.kind is Kind.NOT_FOUND else None,
    }
    return Reply(error.kind.http, json.dumps({"error": details}).encode())


def _parse(body: Buffer) -> dict[str, Any]:
    limits = active_limits.get()
    check_counts(body := bytes(body), limits, most_lists=limits.strings)
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise _BadField(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise _BadField(None, 'expected a JSON object with "model" and "input"')
    return fields


def _model_name(fields: dict[str, Any]) -> str:
    name = fields.get("model")
    if not isinstance(name, str):
        raise _BadField("model", f'expected "model" as the name of a model, got {show(name)}')
    return name


def _encode(encoding: str, answer: Answer) -> Reply:
    vectors = np.ascontiguousarray(cast(answer.outputs[0].data, "FP32"))
    spell = encode_data if encoding == "float" else lambda vector: base64.b64encode(vector.tobytes()).decode()
    data = [{"object": "embedding", "index": index, "embedding": spell(vector)} for index, vector in enumerate(vectors)]
    tokens = answer.parameters.get("prompt_tokens", 0)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return Reply(200, dumps({"object": "list", "data": data, "model": answer.model_name, "usage": usage}))


def _texts(given: Any) -> Tensor:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not 0 < len(texts) <= MAX_INPUTS:
        raise _BadField(
            "input", f'expected "input" as a string or a list of 1 to {MAX_INPUTS} strings, got {show(given)}'
        )
    if not all(isinstance(text, str) for text in texts):
        raise _BadField(
            "input", 'expected "input" as text: token ids from another tokenizer mean nothing to this model'
        )
    try:
        return Tensor("text", "BYTES", objects([text.encode() for text in texts]))
    except UnicodeEncodeError:
        raise _BadField("input", 'expected "input" in valid Unicode, got a lone surrogate') from None


CODEC = Codec(decode, refuse)
