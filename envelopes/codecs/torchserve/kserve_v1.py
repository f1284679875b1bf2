"""The codec of KServe's V1 protocol: `instances` in, `predictions` or `explanations` out."""

from functools import partial
from typing import Any

from v2serve.envelopes.codecs import Codec, Served
from v2serve.envelopes.codecs.json_fields import parse_fields
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.envelopes.messages import Answer, Buffer, Reply, Request
from v2serve.envelopes.stock.rows import RowsRequest

from .plain import by_row, unwrapped, with_parameters
from .plain_requests import from_instances


def _decode(decodes_b64: bool, body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Any]:
    fields, info = parse_fields(body, '"instances"'), model.info
    name = "instances" if "instances" in fields else "inputs"
    instances = fields.pop(name) if isinstance(fields.get(name), list) else None
    if instances is None:
        raise InvalidRequest(f'expected "instances" as a list, got {show(fields.get("instances", list(fields)))}')
    if not info.is_stock:
        return from_instances(instances, fields, info), _encode
    if decodes_b64:
        instances = [_decode_b64(instance) for instance in instances]
    request = RowsRequest.of(instances, {}, streams=False)
    request.listed_as = "explanations" if headers.get("explain") == "True" else "predictions"
    return request, None


def _decode_b64(instance: Any) -> Any:
    instance = unwrapped(instance)
    if type(instance) is dict:
        return {name: unwrapped(value) for name, value in instance.items()}
    return instance


def _encode(answer: Answer) -> Reply:
    return Reply(200, dumps(with_parameters({"predictions": by_row(answer)}, answer)))


CODEC, B64_CODEC = (Codec(partial(_decode, decodes_b64)) for decodes_b64 in (False, True))
