"""OpenAI's `POST /v1/embeddings`, as a V2 request through the model's own queue."""

import base64
import json
from typing import Any

import numpy as np

from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs.json_writer import dumps, encode_data
from v2serve.envelopes.codecs.rest import decode_reply
from v2serve.envelopes.compression import inflate, is_compressed
from v2serve.envelopes.datatypes import cast, objects
from v2serve.envelopes.errors import Kind, V2Error, show
from v2serve.envelopes.messages import PROTOCOL_HEADER, Tensor
from v2serve.server.engines.engine import Payload
from v2serve.server.models.model import Passage
from v2serve.server.models.repository import Repository
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, error_response

MAX_INPUTS = 2048
# This body is parsed in the front, where a long parse would stall every other request.
MAX_BODY_BYTES = 16 << 20


class _BadField(V2Error):
    def __init__(self, field: str | None, message: str) -> None:
        super().__init__(Kind.INVALID, message)
        self.field = field


async def embeddings(request: HttpRequest, repository: Repository) -> HttpResponse:
    try:
        return HttpResponse(200, await _embed(await _read(request, repository), repository))
    except V2Error as error:
        details = {
            "message": error.message,
            "type": "invalid_request_error" if error.kind.http < 500 else "server_error",
            "param": getattr(error, "field", None),
            "code": "model_not_found" if error.kind is Kind.NOT_FOUND else None,
        }
        return error_response(error, json.dumps({"error": details}).encode())


async def _read(request: HttpRequest, repository: Repository) -> dict[str, Any]:
    limit = min(MAX_BODY_BYTES, repository.limits.request_bytes)
    chunks, _ = await request.read(limit)
    body = b"".join(chunks)
    if is_compressed(request.header(b"content-encoding")):
        body = b"".join(inflate(body, limit))
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise _BadField(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise _BadField(None, 'expected a JSON object with "model" and "input"')
    return fields


async def _embed(fields: dict[str, Any], repository: Repository) -> bytes:
    name = fields.get("model")
    if not isinstance(name, str):
        raise _BadField("model", f'expected "model" as the name of a model, got {show(name)}')
    with Passage(repository.find(name), repository.limits) as passage:
        described = passage.model.loaded().runner.metadata
        names = [[spec["name"] for spec in described[role]] for role in ("inputs", "outputs")]
        if "text" not in names[0] or "embedding" not in names[1]:
            raise _BadField(
                "model", f"model {name!r} is no embedding model: it needs input 'text' and output 'embedding'"
            )
        encoding = fields.get("encoding_format") or "float"
        if encoding not in ("float", "base64"):
            raise _BadField("encoding_format", f'expected "encoding_format" float or base64, got {show(encoding)}')
        options = {key: fields[key] for key in ("dimensions", "normalize", "truncate") if fields.get(key) is not None}
        for key, value in options.items():
            if not isinstance(value, int) or abs(value) >= 1 << 63:
                raise _BadField(
                    key, f'expected "{key}" as {"a count" if key == "dimensions" else "a boolean"}, got {show(value)}'
                )
        body, headers = encode_request([_texts(fields.get("input"))], options, ["embedding"])
        passage.hold(len(body))
        reply = await passage.call(Payload([body], len(body), {**headers, PROTOCOL_HEADER: "rest"}))
    if reply.status != 200:
        raise V2Error(Kind.from_http(reply.status), json.loads(reply.body)["error"])
    outputs, parameters = decode_reply(reply.body, reply.json_length)
    vectors = np.ascontiguousarray(cast(outputs["embedding"].data, "FP32"))
    spell = encode_data if encoding == "float" else lambda vector: base64.b64encode(vector.tobytes()).decode()
    data = [{"object": "embedding", "index": index, "embedding": spell(vector)} for index, vector in enumerate(vectors)]
    tokens = parameters.get("prompt_tokens", 0)
    return dumps(
        {"object": "list", "data": data, "model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    )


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
