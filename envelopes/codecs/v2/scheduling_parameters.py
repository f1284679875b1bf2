"""Finds a V2 request's top-level parameters without decoding its tensors. The worker reports whatever is malformed."""

import json
import re
from contextlib import suppress
from itertools import islice

from v2serve.envelopes.codecs.json_limits import check_counts
from v2serve.envelopes.errors import InvalidRequest
from v2serve.envelopes.extensions import SCHEDULED_CODECS
from v2serve.envelopes.limits import RequestLimits
from v2serve.envelopes.messages import Buffer, Parameters

from .protobuf import read_head, read_parameters
from .protobuf_fields import PARAMETERS

_OPENING = re.compile(rb'"(parameters|priority|timeout|sequence_(?:id|start|end))"\s*+:\s*+')
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_MAX_PARAMETER_BYTES = 1 << 20


def peek_parameters(codec: str, body: Buffer, json_length: str | None, limits: RequestLimits) -> Parameters:
    if codec in ("grpc", "grpc_stream"):
        return read_parameters(read_head([body], limits, {PARAMETERS}).parameters)
    if codec not in SCHEDULED_CODECS:
        return {}
    with suppress(ValueError):
        body = memoryview(body)[: int(json_length)] if json_length else body
    text, depth, start = bytes(body), 0, 0
    if b'"priority"' not in text and b'"timeout"' not in text and b'"sequence_id"' not in text:
        return {}
    check_counts(text, limits, most_lists=len(text))
    top_level: Parameters = {}
    for found in islice(_OPENING.finditer(text), 6 * limits.tensors + 6):  # each input and output may have some
        between, start = _STRING.sub(b"", text[start : found.start()]), found.start()
        depth, name = depth + between.count(b"{") - between.count(b"}"), found[1].decode()
        if depth == 1 and name not in top_level and (name == "parameters" or codec.startswith("generate")):
            try:
                rest = text[found.end() : found.end() + _MAX_PARAMETER_BYTES].decode(errors="replace")
                top_level[name] = json.JSONDecoder().raw_decode(rest)[0]
            except (ValueError, RecursionError):
                raise InvalidRequest(f'expected "{name}" as JSON of at most {_MAX_PARAMETER_BYTES} bytes') from None
    nested = top_level.pop("parameters", None)
    return top_level | nested if isinstance(nested, dict) else top_level
