"""Reads TorchServe's rows and context. Headers carry what TorchServe has no field for."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from http import HTTPStatus
from typing import Any

from .codecs import CODECS, Served
from .errors import InvalidRequest
from .messages import ActiveRequest, Reply, in_lower_case
from .stats import BatchStats

# v2serve's front sets this to a codec's name. The handler's replies carry it back, and TorchServe's errors do not.
CODEC_HEADER = "v2serve-protocol"
ID_HEADER = "v2serve-request-id"
STATS_HEADER = "v2serve-stats"
DESCRIBE_HEADER = "describe"
# The report travels in a header, which HTTP clients cap at 8 kB.
_MAX_FORWARDS_REPORTED = 200
_NO_BODY = (
    "the request has no body. TorchServe drops a body sent as a form, which is curl's default: "
    "add -H 'Content-Type: application/json'"
)


def read_rows(data: Sequence[Any], context: Any, model: Served) -> tuple[list[ActiveRequest], list[Any]]:
    """Each request, and its body. A request has its result already if there is nothing to decode."""
    bodies = [row.get("body", row.get("data")) if isinstance(row, dict) else row for row in data]
    ids = getattr(context, "request_ids", None) or {}
    batch = []
    for index, body in enumerate(bodies):
        given = context.get_all_request_header(index) if _has_headers(context) else {}
        headers = in_lower_case({name: value for name, value in given.items() if isinstance(value, str)})
        codec = headers.get(CODEC_HEADER, "")
        active = ActiveRequest(index, headers, codec if codec in CODECS else "rest")
        active.index = index
        active.request_id = headers.get(ID_HEADER, "") if codec else ids.get(index, "")
        if not body and headers.get(DESCRIBE_HEADER, "").lower() == "true":
            active.result = Reply(200, json.dumps(asdict(model.info)).encode())
        elif body is None:
            active.result = InvalidRequest(_NO_BODY)
        batch.append(active)
    return batch, bodies


def set_response_headers(context: Any, batch: list[ActiveRequest], replies: list[Reply], stats: BatchStats) -> None:
    if not _has_headers(context):
        return
    reported = False
    for index, reply in enumerate(replies):
        context.set_response_status(reply.status, HTTPStatus(reply.status).phrase, index)
        context.set_response_content_type(index, reply.content_type)
        if reply.json_length is not None:
            context.set_response_header(index, "Inference-Header-Content-Length", str(reply.json_length))
        if CODEC_HEADER in batch[index].headers:
            context.set_response_header(index, CODEC_HEADER, "1")
            if not reported:
                report = [stats.seconds, stats.forwards[:_MAX_FORWARDS_REPORTED]]
                context.set_response_header(index, STATS_HEADER, json.dumps(report, separators=(",", ":")))
                reported = True


def _has_headers(context: Any) -> bool:
    return hasattr(context, "get_all_request_header") and bool(getattr(context, "request_processor", True))
