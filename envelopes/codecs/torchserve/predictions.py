"""The codecs of TorchServe's APIs: `/predictions` and its gRPC."""

from functools import partial
from typing import Any

from v2serve.envelopes.codecs import Codec, Served
from v2serve.envelopes.codecs.forms import MULTIPART, URLENCODED, Part, read_multipart, read_urlencoded
from v2serve.envelopes.codecs.json_fields import BadField, parse_json
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.messages import QUERY_HEADER, Answer, Buffer, Reply, Request, StreamEncoder
from v2serve.envelopes.stock.rows import RowsRequest

from .errors import refuse
from .plain import by_name, with_parameters
from .plain_requests import from_fields, from_raw, names_fields

_JSON_HEAD = ("", {"content-type": "application/json"})


def _decode(takes_bare_body: bool, body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Any]:
    content_type = next((value for name, value in headers.items() if name.lower() == "content-type"), "")
    kind, body, info = content_type.partition(";")[0].strip(), bytes(body), model.info
    query = read_urlencoded(headers[QUERY_HEADER].encode("latin-1")) if QUERY_HEADER in headers else {}
    if kind.lower() == MULTIPART:
        fields = dict(read_multipart(body, content_type))
    elif kind.lower() == URLENCODED and (info.is_stock or names_fields(body, info)):
        fields = read_urlencoded(body)
    elif info.is_stock:
        fields = {"body": Part(body, kind)}
    else:  # curl calls any body a form
        request, is_lone = from_raw(body, kind, query, info)
        return request, partial(_encode, is_lone)
    if not info.is_stock:
        request, is_lone = from_fields(query | fields, info)
        return request, partial(_encode, is_lone)
    fields = query | fields
    row = {name: _value(part) if info.decodes_bodies else bytearray(part.data) for name, part in fields.items()}
    rows = [row.get("data") or row.get("body")] if takes_bare_body else [row]
    return RowsRequest.of(rows, {name: part.content_type for name, part in fields.items()}, streams=True), None


def _value(part: Part) -> Any:
    try:
        if part.content_type == "application/json":
            return parse_json(part.data)
        return part.data.decode() if part.content_type.startswith("text") else bytearray(part.data)
    except (BadField, UnicodeDecodeError):
        return bytearray(part.data)


def _encode(is_lone: bool, answer: Answer) -> Reply:
    return Reply(200, dumps(with_parameters(by_name(answer, is_lone), answer)), head=_JSON_HEAD)


class _JsonChunks(StreamEncoder):
    def __init__(self, is_lone: bool) -> None:
        self._is_lone = is_lone

    def chunk(self, answer: Answer) -> bytes:
        return _encode(self._is_lone, answer).body


def _decode_grpc(streams: bool, body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Any]:
    """The front puts each reply's bytes in a message."""
    from .protobuf import read_fields  # REST needs no protobuf

    fields = {name: Part(data) for name, data in read_fields(body).items()}
    if model.info.is_stock:
        row = {name: bytearray(part.data) for name, part in fields.items()}
        return RowsRequest.of([row], dict.fromkeys(row, ""), streams, has_status=False), None
    request, is_lone = from_fields(fields, model.info)
    return request, _JsonChunks(is_lone) if streams else partial(_encode, is_lone)


def _decode_describe(body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Any]:
    return RowsRequest.of([{}], {}, streams=False), None


CODEC, BODY_CODEC = Codec(partial(_decode, False), refuse), Codec(partial(_decode, True), refuse)
GRPC_CODEC, GRPC_STREAM_CODEC = (Codec(partial(_decode_grpc, streams), refuse) for streams in (False, True))
DESCRIBE_CODEC = Codec(_decode_describe, refuse)
