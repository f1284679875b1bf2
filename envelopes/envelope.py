"""The envelope: a TorchServe batch of V2 bodies in, one reply for each out."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from types import ModuleType
from typing import Any

from .codecs import rest
from .compression import DEFAULT_MAX_REQUEST_BYTES, inflate, is_compressed
from .errors import InvalidRequest, Kind, V2Error, show
from .isolation import HANDLER_FAULTS, drop_tracebacks, run_isolating
from .messages import (
    DESCRIBE_HEADER,
    JSON_LENGTH_HEADER,
    PROTOCOL_HEADER,
    STATS_HEADER,
    Answer,
    Buffer,
    Reply,
    Request,
)
from .outputs import as_response, reply_parameters, wanted_tensors
from .stats import WindowStats, active_stats

logger = logging.getLogger("v2serve")

TORCHSERVE_MAX_RESPONSE_BYTES = 6_553_500
# The report travels in a header, which HTTP clients cap at 8 kB.
_MAX_FORWARDS_REPORTED = 200


@dataclass(slots=True)
class Exchange:
    """One request on its way through the envelope."""

    index: int
    headers: dict[str, str]
    """Names in lower case."""
    request: Request = None  # type: ignore[assignment]
    encode: Callable[[Answer], Reply] = rest.encode_reply
    result: Any = None
    reply: Reply | None = None


class KServeV2Envelope:
    """Wraps `handle_fn(requests, context)`, which returns one result for each `Request`, in order.

    A result is a dict of outputs, a `Response`, any other value (named `predictions`), or an exception, which fails
    that request alone. If `handle_fn` itself raises, it is called again on fewer requests to find the cause, unless
    `retry` is false. `describe` returns the model's metadata.
    """

    def __init__(
        self,
        handle_fn: Callable[[Any, Any], Any],
        *,
        describe: Callable[[], dict[str, Any]] | None = None,
        retry: bool = True,
        max_request_bytes: int = DEFAULT_MAX_REQUEST_BYTES,
        max_response_bytes: int = TORCHSERVE_MAX_RESPONSE_BYTES,
    ) -> None:
        self._handle_fn = handle_fn
        self._describe = describe
        self._retry = retry
        self._max_request_bytes = max_request_bytes
        self._max_response_bytes = max_response_bytes

    def handle(self, data: Sequence[Any] | None, context: Any) -> Any:
        if data is None:  # TorchServe's call at load
            return self._handle_fn(None, context)
        has_headers = hasattr(context, "get_all_request_header") and getattr(context, "request_processor", True)
        headers = [_lower_case(context.get_all_request_header(i)) if has_headers else {} for i in range(len(data))]
        bodies = [row.get("body", row.get("data")) if isinstance(row, dict) else row for row in data]
        replies, stats = self.answer(bodies, headers, context)
        if has_headers:
            _set_response_headers(context, headers, replies, stats)
        return [reply.body for reply in replies]

    def answer(
        self, bodies: Sequence[Any], headers: Sequence[dict[str, str]], context: Any
    ) -> tuple[list[Reply], WindowStats]:
        """`handle` without TorchServe's rows and response headers. Header names are in lower case."""
        stats = WindowStats()
        started = time.perf_counter()
        exchanges = [Exchange(index, own_headers) for index, own_headers in enumerate(headers)]
        for exchange, body in zip(exchanges, bodies, strict=True):
            try:
                self._decode(exchange, body)
            except HANDLER_FAULTS as error:
                exchange.reply = _refusal(error, exchange, context)
        stats.add_time("decode", time.perf_counter() - started)

        good = [exchange for exchange in exchanges if exchange.reply is None]
        token = active_stats.set(stats)
        try:
            for group in self._groups(good) if good else ():
                run_isolating(group, lambda some: self._attempt(some, context), _fail, retry=self._retry)
        finally:
            active_stats.reset(token)

        started = time.perf_counter()
        name, version = _identity(context)
        replies = [exchange.reply or self._encode(exchange, name, version, context) for exchange in exchanges]
        for exchange in good:
            if isinstance(exchange.result, BaseException):
                drop_tracebacks(exchange.result)
        stats.add_time("encode", time.perf_counter() - started)
        return replies, stats

    def _groups(self, exchanges: list[Exchange]) -> list[list[Exchange]]:
        """The requests that may share a call."""
        return [exchanges]

    def _call(self, exchanges: list[Exchange], context: Any) -> Any:
        return self._handle_fn([exchange.request for exchange in exchanges], context)

    def _attempt(self, exchanges: list[Exchange], context: Any) -> None:
        if getattr(context, "request_processor", None):
            with _narrowed(context, [exchange.index for exchange in exchanges]) as processors:
                results = self._call(exchanges, context)
        else:
            processors, results = [], self._call(exchanges, context)
        if not is_sequence(results) or len(results) != len(exchanges):
            got = f"{len(results)} results" if is_sequence(results) else type(results).__name__
            raise V2Error(Kind.INTERNAL, f"expected a list of one result for each request, the handler returned {got}")
        for exchange, result in zip(exchanges, results, strict=True):
            exchange.result = result
        for exchange, processor in zip(exchanges, processors, strict=False):
            if (status := processor.get_response_status_code()) >= 400:
                exchange.result = self._handler_refusal(status, processor.get_response_status_phrase(), exchange.result)

    @staticmethod
    def _handler_refusal(status: int, phrase: str | None, result: object) -> V2Error:
        """The handler called `context.set_response_status`."""
        message = phrase or (result if isinstance(result, str) else f"the handler answered with status {status}")
        return V2Error(Kind.from_http(status), message)

    def _decode(self, exchange: Exchange, body: Any) -> None:
        headers = exchange.headers
        if not body and headers.get(DESCRIBE_HEADER, "").lower() == "true":
            metadata = self._describe() if self._describe else {}
            exchange.reply = Reply(200, json.dumps({"inputs": [], "outputs": [], **metadata}).encode())
            return
        if body is None:
            raise InvalidRequest(
                "the request has no body. TorchServe drops a body sent as a form, which is curl's default: "
                "add -H 'Content-Type: application/json'"
            )
        if "content-encoding" in headers and is_compressed(headers["content-encoding"]) and isinstance(body, Buffer):
            body = b"".join(inflate(body, self._max_request_bytes))
        if headers.get(PROTOCOL_HEADER) == "grpc":
            exchange.request, exchange.encode = _protobuf().decode_request(body)
        else:
            exchange.request = rest.decode_request(body, headers.get(JSON_LENGTH_HEADER))

    def _encode(self, exchange: Exchange, name: str, version: str | None, context: Any) -> Reply:
        if isinstance(exchange.result, BaseException):
            return _refusal(exchange.result, exchange, context)
        try:
            response = as_response(exchange.result)
            tensors = wanted_tensors(response, exchange.request)
            reply = exchange.encode(Answer(name, version, exchange.request, tensors, reply_parameters(response)))
            if len(reply.body) > self._max_response_bytes:
                raise V2Error(
                    Kind.TOO_LARGE,
                    f"the reply is {len(reply.body)} bytes, over the limit of {self._max_response_bytes} "
                    "(max_response_size): send fewer rows, or ask for fewer outputs or for binary ones",
                )
        except HANDLER_FAULTS as error:
            return _refusal(error, exchange, context)
        return reply


@cache
def _protobuf() -> ModuleType:
    from .codecs import protobuf  # REST needs no protobuf package

    return protobuf


def is_sequence(results: object) -> bool:
    return type(results) is list or (hasattr(results, "__len__") and not isinstance(results, dict | str | bytes))


def _fail(exchange: Exchange, error: BaseException) -> None:
    exchange.result = error


def _refusal(error: BaseException, exchange: Exchange, context: Any) -> Reply:
    if isinstance(error, V2Error) and error.kind is not Kind.INTERNAL:
        return Reply.of_error(error)
    request_id = exchange.request and exchange.request.id
    if not request_id and getattr(context, "request_ids", None):
        request_id = context.request_ids.get(exchange.index)
    logger.error("model %s: request %s failed", _identity(context)[0], show(request_id), exc_info=error)
    if not isinstance(error, V2Error):
        # Its text may hold the server's paths or secrets.
        error = V2Error(
            Kind.INTERNAL, f"the handler failed with {type(error).__name__}; the server's log has the traceback"
        )
    return Reply.of_error(error)


def _identity(context: Any) -> tuple[str, str | None]:
    model = (getattr(context, "manifest", None) or {}).get("model", {})
    version = model.get("modelVersion")
    return getattr(context, "model_name", None) or model.get("modelName", ""), None if version is None else str(version)


def _lower_case(headers: dict[str, Any]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items() if isinstance(value, str)}


@contextmanager
def _narrowed(context: Any, indices: list[int]) -> Iterator[list[Any]]:
    """While the handler runs, index i of the context is its request i, whatever was refused before.

    It writes to copies: a status phrase or header of the handler's own could kill the worker.
    """
    processors, ids = context.request_processor, context.request_ids
    copies = [type(processors[index])(processors[index].get_request_properties()) for index in indices]
    context.request_processor = copies
    context.request_ids = ids and {position: ids.get(index) for position, index in enumerate(indices)}
    try:
        yield copies
    finally:
        context.request_processor, context.request_ids = processors, ids


def _set_response_headers(
    context: Any, headers: list[dict[str, str]], replies: list[Reply], stats: WindowStats
) -> None:
    reported = False
    for index, reply in enumerate(replies):
        context.set_response_status(reply.status, HTTPStatus(reply.status).phrase, index)
        context.set_response_content_type(index, reply.content_type)
        if reply.json_length is not None:
            context.set_response_header(index, "Inference-Header-Content-Length", str(reply.json_length))
        if PROTOCOL_HEADER in headers[index]:
            context.set_response_header(index, PROTOCOL_HEADER, "1")
            if not reported:
                report = [stats.seconds, stats.forwards[:_MAX_FORWARDS_REPORTED]]
                context.set_response_header(index, STATS_HEADER, json.dumps(report, separators=(",", ":")))
                reported = True
