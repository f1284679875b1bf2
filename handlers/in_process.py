"""Requests to a loaded handler in this process, through the real envelope. `Harness` and `pack` both send them."""

import json
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from v2serve.envelopes import KServeV2Envelope, Response, V2Error
from v2serve.envelopes.client import encode_request, readable
from v2serve.envelopes.codecs.rest import decode_reply
from v2serve.envelopes.errors import Kind
from v2serve.envelopes.messages import Exchange, Reply
from v2serve.envelopes.outputs import to_input
from v2serve.envelopes.stats import WindowStats

from .blame import failed_hook
from .handler import Handler, precision_of, stages_of
from .promise import broken_promises
from .trials import made_up_pairs

Requests = Sequence[Mapping[str, Any]]


class _Recording(KServeV2Envelope):
    """Keeps each failure with its traceback, which the envelope drops to free the tensors."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(handler.handle, retry=handler.retry, max_response_bytes=sys.maxsize)
        self.failures: dict[int, tuple[BaseException, Any]] = {}

    def _run(self, exchanges: list[Exchange], context: Any) -> None:
        super()._run(exchanges, context)
        failed = [own for own in exchanges if isinstance(own.result, BaseException)]
        self.failures = {own.index: (own.result, own.result.__traceback__) for own in failed}


def answer_together(handler: Handler, context: Any, requests: Requests) -> tuple[list[Response | V2Error], WindowStats]:
    encoded = [
        encode_request(
            [to_input(name, value) for name, value in request["inputs"].items()],
            request.get("parameters"),
            request.get("outputs", ()),
        )
        for request in requests
    ]
    envelope = _Recording(handler)
    replies, stats = envelope.answer([body for body, _ in encoded], [headers for _, headers in encoded], context)
    causes = {index: error.with_traceback(trace) for index, (error, trace) in envelope.failures.items()}
    return [_read(reply, causes.get(index)) for index, reply in enumerate(replies)], stats


def check_batching(handler: Handler, context: Any, requests: Requests | None = None) -> list[str]:
    if not (handler.retry and handler.batched):  # it must not run twice, or never shares a forward
        return []

    def run(some: Requests) -> tuple[list[Response | V2Error], bool]:
        results, stats = answer_together(handler, context, some)
        return results, any(real < cells for _, _, real, cells in stats.forwards)

    groups: list[Requests] = [[request] for request in requests or ()]
    if requests is None:
        parameters = dict(handler.example_parameters)
        groups = [[{"inputs": own, "parameters": parameters} for own in pair] for pair in made_up_pairs(handler)]
    ready, logger = stages_of(handler).steps.ready, logging.getLogger("v2serve")
    # Rows of all lengths must meet. And a made-up request that fails is no news.
    before, ready.forward_cost, level = ready.forward_cost, 1 << 40, logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        return broken_promises(run, groups, 5e-2 if precision_of(handler).half else 2e-3)
    finally:
        ready.forward_cost = before
        logger.setLevel(level)


def _read(reply: Reply, cause: BaseException | None) -> Response | V2Error:
    if reply.status == 200:
        tensors, parameters = decode_reply(reply.body, reply.json_length)
        return Response({name: readable(tensor) for name, tensor in tensors.items()}, parameters)
    message = json.loads(reply.body)["error"]
    if cause is not None and not isinstance(cause, V2Error):
        message = f"the handler failed with {type(cause).__name__} in {failed_hook(cause) or 'a batch'}: {cause}"
    error = V2Error(Kind.from_http(reply.status), message)
    error.__cause__ = cause
    return error
