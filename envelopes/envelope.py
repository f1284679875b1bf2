"""The envelope: a TorchServe batch of V2 bodies in, one reply for each out."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from v2serve.common.logs import keep_lines_honest
from v2serve.common.tags import usable_id

from . import torchserve
from .classification import class_count, classified
from .codecs import Served, codec_named
from .compression import DEFAULT_MAX_REQUEST_BYTES, inflate, is_compressed
from .errors import Kind, V2Error, for_the_client
from .extensions import take_extensions
from .isolation import HANDLER_FAULTS, drop_tracebacks, in_this_process, run_isolating
from .limits import DEFAULT_MAX_STRINGS, DEFAULT_MAX_TENSORS, RequestLimits, active_limits
from .messages import STREAM_END, Answer, Buffer, Exchange, Head, Reply, Request, StreamEncoder
from .outputs import as_response, reply_parameters, wanted_tensors
from .stats import WindowStats, active_stats

logger = logging.getLogger("v2serve")
logger.addFilter(keep_lines_honest)  # here, as under TorchServe the log's handlers are not ours

TORCHSERVE_MAX_RESPONSE_BYTES = 6_553_500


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
        max_request_strings: int = DEFAULT_MAX_STRINGS,
        max_request_tensors: int = DEFAULT_MAX_TENSORS,
    ) -> None:
        self._handle_fn = handle_fn
        self._describe = describe
        self._retry = retry
        self.shares_calls = True
        """False calls `handle_fn` with one request at a time."""
        self._limits = RequestLimits(max_request_bytes, max_request_strings, max_request_tensors, max_response_bytes)

    def handle(self, data: Sequence[Any] | None, context: Any) -> Any:
        if data is None:  # TorchServe's call at load
            return self._handle_fn(None, context)
        bodies, headers = torchserve.read_rows(data, context)
        replies, stats = self.answer(bodies, headers, context)
        torchserve.set_response_headers(context, headers, replies, stats)
        return [reply.body for reply in replies]

    def answer(
        self, bodies: Sequence[Any], headers: Sequence[dict[str, str]], context: Any
    ) -> tuple[list[Reply], WindowStats]:
        """`handle` without TorchServe's rows and response headers. Header names are in lower case."""
        stats = WindowStats()
        counting, limiting = active_stats.set(stats), active_limits.set(self._limits)
        try:
            return self._answer(bodies, headers, context, stats), stats
        finally:
            active_stats.reset(counting)
            active_limits.reset(limiting)

    def _answer(
        self, bodies: Sequence[Any], headers: Sequence[dict[str, str]], context: Any, stats: WindowStats
    ) -> list[Reply]:
        model = self._served(context)
        started = time.perf_counter()
        exchanges = [torchserve.begin(*each, model) for each in zip(range(len(bodies)), bodies, headers, strict=True)]
        for exchange, body in zip(exchanges, bodies, strict=True):
            if exchange.reply is None:
                self._read(exchange, body, model, context)
        stats.add_time("decode", time.perf_counter() - started)

        self._run([exchange for exchange in exchanges if exchange.reply is None], context)

        started = time.perf_counter()
        replies = [exchange.reply or self._write(exchange, model, context) for exchange in exchanges]
        _let_go(exchanges)
        stats.add_time("encode", time.perf_counter() - started)
        return replies

    def _served(self, context: Any) -> Served:
        model = (getattr(context, "manifest", None) or {}).get("model", {})
        name, version = getattr(context, "model_name", None) or model.get("modelName", ""), model.get("modelVersion")
        folder = (getattr(context, "system_properties", None) or {}).get("model_dir")
        return Served(name, None if version is None else str(version), self._describe or dict, folder and str(folder))

    def _read(self, exchange: Exchange, body: Any, model: Served, context: Any) -> None:
        """Gives the exchange its request, or its refusal."""
        try:
            self._decode(exchange, body, model)
        except HANDLER_FAULTS as error:
            exchange.reply = refusal(error, exchange, model, context)

    def _run(self, exchanges: list[Exchange], context: Any) -> None:
        for group in self._groups(exchanges) if exchanges else ():
            run_isolating(group, lambda some: self._attempt(some, context), _fail, retry=self._retry)

    def _groups(self, exchanges: list[Exchange]) -> list[list[Exchange]]:
        """The requests that may share a call."""
        return [exchanges] if self.shares_calls else [[exchange] for exchange in exchanges]

    def _call(self, exchanges: list[Exchange], context: Any) -> Any:
        return self._handle_fn([exchange.request for exchange in exchanges], context)

    def _attempt(self, exchanges: list[Exchange], context: Any) -> None:
        if getattr(context, "request_processor", None):
            with _narrowed(context, [exchange.index for exchange in exchanges]) as processors:
                results = in_this_process(self._call, exchanges, context)
        else:
            processors, results = [], in_this_process(self._call, exchanges, context)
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

    def _decode(self, exchange: Exchange, body: Any, model: Served) -> None:
        headers = exchange.headers
        if "content-encoding" in headers and is_compressed(headers["content-encoding"]) and isinstance(body, Buffer):
            body = b"".join(inflate(body, self._limits.request_bytes))
        exchange.request, exchange.encode = codec_named(exchange.codec).decode(body, headers, model)
        if exchange.request.parameters or exchange.request.outputs:
            take_extensions(exchange.request, exchange.codec, model.describe())

    def _write(self, exchange: Exchange, model: Served, context: Any) -> Reply:
        if isinstance(exchange.result, BaseException):
            return refusal(exchange.result, exchange, model, context)
        try:
            if exchange.result is STREAM_END and isinstance(exchange.encode, StreamEncoder):
                return Reply(200, exchange.encode.end())
            reply = exchange.encode(_answer_of(exchange.request, exchange.result, model))
            self._check_size(len(reply.body))
        except HANDLER_FAULTS as error:
            return refusal(error, exchange, model, context)
        return reply

    def _check_size(self, size: int) -> None:
        if size > self._limits.reply_bytes:
            raise V2Error(
                Kind.TOO_LARGE,
                f"the reply is {size} bytes, over the limit of {self._limits.reply_bytes} "
                "(max_response_size): send fewer rows, or ask for fewer outputs or for binary ones",
            )


class EnvelopeStages:
    """An envelope's stages one at a time, for a worker that decides by itself what runs when."""

    def __init__(self, envelope: KServeV2Envelope, context: Any) -> None:
        self.model = envelope._served(context)
        self.context = context
        self.limits = envelope._limits
        self._envelope = envelope

    def send_chunks_by(self, send: Callable[[Exchange, bytes, int, Head], bool]) -> None:
        """For a stock handler, which sends them in the middle of its call."""
        vars(self._envelope)["send_chunk"] = send

    def decode(self, exchange: Exchange, body: Buffer) -> None:
        self._envelope._read(exchange, body, self.model, self.context)

    def run(self, exchanges: Sequence[Exchange]) -> None:
        self._envelope._run(list(exchanges), self.context)

    def encode_chunk(self, exchange: Exchange, result: object) -> bytes:
        """Raises if it cannot be sent."""
        assert isinstance(exchange.encode, StreamEncoder)
        body = exchange.encode.chunk(_answer_of(exchange.request, result, self.model))
        self._envelope._check_size(len(body))
        return body

    def encode(self, exchanges: Sequence[Exchange]) -> list[Reply]:
        replies = [own.reply or self._envelope._write(own, self.model, self.context) for own in exchanges]
        _let_go(exchanges)
        return replies


def is_sequence(results: object) -> bool:
    return type(results) is list or (hasattr(results, "__len__") and not isinstance(results, dict | str | bytes))


def _answer_of(request: Request, result: object, model: Served) -> Answer:
    response = as_response(result)
    tensors = wanted_tensors(response, request)
    for place, (name, parameters) in enumerate(request.outputs.items()):
        if parameters and (count := class_count(name, parameters)):
            described, tensor = model.describe(), tensors[place]
            is_batched = described.get("batched", tensor.data.ndim > 1)
            is_only = len(described.get("outputs") or response.outputs) == 1
            tensors[place] = classified(tensor, count, is_batched, model.folder, is_only)
    return Answer(model.name, model.version, request, tensors, reply_parameters(response))


def _fail(exchange: Exchange, error: BaseException) -> None:
    exchange.result = error


def _let_go(exchanges: Sequence[Exchange]) -> None:
    for exchange in exchanges:
        if isinstance(exchange.result, BaseException):
            drop_tracebacks(exchange.result)


def own_id(exchange: Exchange) -> str:
    """The V2 id, if the request is to be known by it."""
    given = exchange.request and exchange.request.id
    return usable_id(given) if given and not exchange.is_id_given else ""


def refusal(
    error: BaseException, exchange: Exchange, model: Served, context: Any, shown: V2Error | None = None
) -> Reply:
    if not isinstance(error, V2Error) or error.kind is Kind.INTERNAL:
        request_id = own_id(exchange) or exchange.request_id
        if not request_id and getattr(context, "request_ids", None):
            request_id = context.request_ids.get(exchange.index)
        logger.error(
            "model %s: request %r failed", model.name, request_id, exc_info=error, extra={"request_id": request_id}
        )
    return codec_named(exchange.codec).refuse(shown or for_the_client(error))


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
