"""A V2 request's own parameters, found without decoding its tensors. Its worker reports whatever is malformed."""

import json
import re
from contextlib import suppress
from itertools import islice

from v2serve.envelopes.errors import InvalidRequest
from v2serve.envelopes.limits import RequestLimits
from v2serve.envelopes.messages import Buffer, Parameters

from .json_census import check_counts
from .protobuf import read_head, read_parameters
from .protobuf_fields import PARAMETERS

_OPENING = re.compile(rb'"parameters"\s*+:\s*+(?=\{)')
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_MAX_PARAMETER_BYTES = 1 << 20


def peek_parameters(codec: str, body: Buffer, json_length: str | None, limits: RequestLimits) -> Parameters:
    if codec in ("grpc", "grpc_stream"):
        return read_parameters(read_head([body], limits, {PARAMETERS}).parameters)
    if codec not in ("rest", "rest_stream", "generate", "generate_stream"):
        return {}
    with suppress(ValueError):
        body = memoryview(body)[: int(json_length)] if json_length else body
    text, depth, start = bytes(body), 0, 0
    if b'"priority"' not in text and b'"timeout"' not in text:
        return {}
    check_counts(text, limits, most_lists=len(text))
    for found in islice(_OPENING.finditer(text), 2 * limits.tensors + 1):  # each input and output may have its own
        between, start = _STRING.sub(b"", text[start : found.start()]), found.start()
        if (depth := depth + between.count(b"{") - between.count(b"}")) == 1:
            try:
                rest = text[found.end() : found.end() + _MAX_PARAMETER_BYTES].decode(errors="replace")
                parameters: Parameters = json.JSONDecoder().raw_decode(rest)[0]
            except (ValueError, RecursionError):
                raise InvalidRequest(f'expected "parameters" as JSON of at most {_MAX_PARAMETER_BYTES} bytes') from None
            return parameters
    return {}
