"""Requests to a loaded handler in this process, through the real envelope. `Harness` and `pack` both send them."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from v2serve.envelopes import KServeV2Envelope, Response, V2Error
from v2serve.envelopes.client import encode_request, readable
from v2serve.envelopes.codecs.rest import decode_reply, decode_request
from v2serve.envelopes.errors import Kind, for_the_client
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, STREAM_END, Exchange, Reply
from v2serve.envelopes.outputs import reply_parameters, to_input, wanted_tensors
from v2serve.envelopes.stats import WindowStats

from .batch_check import Finding, compare_batches
from .blame import failed_hook
from .handler import Handler, precision_of, stages_of
from .sample_requests import made_up_pairs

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
    encoded = list(map(_encode, requests))
    envelope = _Recording(handler)
    replies, stats = envelope.answer([body for body, _ in encoded], [headers for _, headers in encoded], context)
    causes = {index: error.with_traceback(trace) for index, (error, trace) in envelope.failures.items()}
    return [_read(reply, causes.get(index)) for index, reply in enumerate(replies)], stats


class OpenStream(Iterator[Response]):
    """A request that has been sent. Asking any open one for a chunk turns the loop that they share."""

    def __init__(self, handler: Handler, request: Mapping[str, Any]) -> None:
        self._stages = stages = stages_of(handler)
        body, headers = _encode(request)
        with torch.inference_mode():
            self._job = job = stages.prepare(decode_request(body, headers[JSON_LENGTH_HEADER]))
        job.streams, self._is_over = True, False
        stages.steps.add(job)

    @torch.inference_mode()
    def __next__(self) -> Response:
        job = self._job
        while not (self._is_over or job.closed or job.error or (job.chunks and job.chunks.ready)):
            self._stages.turn()
        if not self._is_over and job.chunks and job.chunks.ready:
            return self._read(job.chunks.ready.popleft())
        result = STREAM_END if self._is_over else self._stages.finish(job)
        self.close()
        if isinstance(result, BaseException):
            raise _as_error(for_the_client(result), result)
        if result is STREAM_END:
            raise StopIteration
        return self._read(result)

    @torch.inference_mode()
    def close(self) -> None:
        """As when the caller leaves."""
        self._is_over = True
        self._stages.steps.drop(self._job)

    def _read(self, response: Response) -> Response:
        tensors = wanted_tensors(response, self._job.request)
        return Response({tensor.name: readable(tensor) for tensor in tensors}, reply_parameters(response))


def _encode(request: Mapping[str, Any]) -> tuple[bytes, dict[str, str]]:
    inputs = [to_input(name, value) for name, value in request["inputs"].items()]
    return encode_request(inputs, request.get("parameters"), request.get("outputs", ()))


def check_batching(handler: Handler, context: Any, requests: Requests | None = None) -> list[Finding]:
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
        with stages_of(handler).cutting_streams_short():
            return compare_batches(run, groups, 5e-2 if precision_of(handler).half else 2e-3)
    finally:
        ready.forward_cost = before
        logger.setLevel(level)


def _read(reply: Reply, cause: BaseException | None) -> Response | V2Error:
    if reply.status == 200:
        tensors, parameters = decode_reply(reply.body, reply.json_length)
        return Response({name: readable(tensor) for name, tensor in tensors.items()}, parameters)
    return _as_error(V2Error(Kind.from_http(reply.status), json.loads(reply.body)["error"]), cause)


def _as_error(shown: V2Error, cause: BaseException | None) -> V2Error:
    message = shown.message
    if cause is not None and not isinstance(cause, V2Error):
        message = f"the handler failed with {type(cause).__name__} in {failed_hook(cause) or 'a batch'}: {cause}"
    error = V2Error(shown.kind, message)
    error.__cause__ = cause
    return error
