"""The codec of KServe's V1 protocol: `instances` in, `predictions` or `explanations` out."""

from functools import partial
from typing import Any

from v2serve.envelopes.codecs import Codec, Served
from v2serve.envelopes.codecs.json_fields import parse_fields
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.envelopes.messages import Answer, Buffer, Reply, Request
from v2serve.envelopes.stock.rows import RowsRequest

from .plain import by_row, unwrapped
from .plain_requests import from_instances


def _decode(decodes_b64: bool, body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Any]:
    fields, info = parse_fields(body, '"instances"'), model.info
    name = "instances" if "instances" in fields else "inputs"
    if not isinstance(instances := fields.get(name), list):
        raise InvalidRequest(f'expected "instances" as a list, got {show(fields.get("instances", list(fields)))}')
    if not info.is_stock:
        return from_instances(instances, {key: own for key, own in fields.items() if key != name}, info), _encode
    if decodes_b64:
        instances = [unwrapped(own) for own in instances]
        instances = [{key: unwrapped(v) for key, v in own.items()} if type(own) is dict else own for own in instances]
    request = RowsRequest.of(instances, {}, streams=False)
    request.listed_as = "explanations" if headers.get("explain") == "True" else "predictions"
    return request, None


def _encode(answer: Answer) -> Reply:
    return Reply(
        200, dumps({"predictions": by_row(answer), **({"parameters": answer.parameters} if answer.parameters else {})})
    )


CODEC, B64_CODEC = (Codec(partial(_decode, decodes_b64)) for decodes_b64 in (False, True))
