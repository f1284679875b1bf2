"""The codecs of TorchServe's own APIs: `/predictions` and its gRPC."""

from collections.abc import Callable
from functools import partial
from typing import Any

from v2serve.envelopes.codecs import Codec, Served
from v2serve.envelopes.codecs.forms import MULTIPART, URLENCODED, Part, read_multipart, read_urlencoded
from v2serve.envelopes.codecs.json_fields import BadField, parse_json
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.messages import QUERY_HEADER, Answer, Buffer, Reply, Request, StreamEncoder
from v2serve.envelopes.stock.rows import RowsRequest

from .errors import refuse
from .plain import by_name
from .plain_requests import from_fields, from_raw, names_fields

_JSON_HEAD = ("", {"content-type": "application/json"})


def _decode(form: str, body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Any]:
    content_type = next((value for name, value in headers.items() if name.lower() == "content-type"), "")
    kind, body, info = content_type.partition(";")[0].strip(), bytes(body), model.info
    query = read_urlencoded(headers[QUERY_HEADER].encode("latin-1")) if QUERY_HEADER in headers else {}
    is_stock = info.is_stock
    if kind.lower() == MULTIPART:
        fields = read_multipart(body, content_type)
    elif kind.lower() == URLENCODED and (is_stock or names_fields(body, info)):
        fields = read_urlencoded(body)
    elif is_stock:
        fields = {"body": Part(body, kind)}
    else:  # curl calls any body a form
        request, is_lone = from_raw(body, kind, query, info)
        return request, partial(_encode, is_lone)
    if not is_stock:
        request, is_lone = from_fields(query | fields, info)
        return request, partial(_encode, is_lone)
    fields = query | fields
    row = {name: _value(part) if info.decodes_bodies else bytearray(part.data) for name, part in fields.items()}
    rows = [row.get("data") or row.get("body")] if form == "body" else [row]
    return RowsRequest.of(rows, {name: part.content_type for name, part in fields.items()}, streams=True), None


def _value(part: Part) -> Any:
    try:
        if part.content_type == "application/json":
            return parse_json(part.data)
        return part.data.decode() if part.content_type.startswith("text") else bytearray(part.data)
    except (BadField, UnicodeDecodeError):
        return bytearray(part.data)


def _encode(is_lone: bool, answer: Answer) -> Reply:
    return Reply(
        200,
        dumps(by_name(answer, is_lone) | ({"parameters": answer.parameters} if answer.parameters else {})),
        head=_JSON_HEAD,
    )


class _JsonChunks(StreamEncoder):
    def __init__(self, encode: Callable[[Answer], Reply]) -> None:
        self._encode = encode

    def chunk(self, answer: Answer) -> bytes:
        return self._encode(answer).body


def _decode_grpc(streams: bool, body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Any]:
    """The front puts each reply's bytes in a message."""
    from .protobuf import read_fields  # REST needs no protobuf

    fields = {name: Part(data) for name, data in read_fields(body).items()}
    if (info := model.info).is_stock:
        row = {name: bytearray(part.data) for name, part in fields.items()}
        return RowsRequest.of([row], dict.fromkeys(row, ""), streams, has_status=False), None
    request, is_lone = from_fields(fields, info)
    return request, _JsonChunks(partial(_encode, is_lone)) if streams else partial(_encode, is_lone)


def _decode_describe(body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Any]:
    return RowsRequest.of([{}], {}, streams=False), None


CODEC, BODY_CODEC = (Codec(partial(_decode, form), refuse) for form in ("row", "body"))
GRPC_CODEC, GRPC_STREAM_CODEC = (Codec(partial(_decode_grpc, streams), refuse) for streams in (False, True))
DESCRIBE_CODEC = Codec(_decode_describe, refuse)
