"""The envelope: a TorchServe batch of V2 bodies in, one reply for each out."""

import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from v2serve.common.logs import keep_lines_honest
from v2serve.common.request_ids import usable_id

from . import torchserve
from .classification import class_count, classified
from .codecs import Served, codec_named
from .compression import DEFAULT_MAX_REQUEST_BYTES, inflate, is_compressed
from .errors import Kind, V2Error, for_the_client
from .extensions import take_extensions
from .isolation import HANDLER_FAULTS, drop_tracebacks, in_this_process, run_isolating
from .limits import DEFAULT_MAX_STRINGS, DEFAULT_MAX_TENSORS, RequestLimits, active_limits
from .messages import (
    CALLER_HEADER,
    STREAM_END,
    ActiveRequest,
    Answer,
    Answered,
    Buffer,
    CheckedResponse,
    ModelInfo,
    Reply,
    ReplyTemplate,
    Request,
    Response,
    StreamEncoder,
)
from .outputs import as_response, reply_parameters, wanted_tensors
from .stats import BatchStats, active_stats
from .text_model import Tokenize

logger = logging.getLogger("v2serve")
logger.addFilter(keep_lines_honest)  # here, as under TorchServe the log's handlers are not ours

TORCHSERVE_MAX_RESPONSE_BYTES = 6_553_500
_MAX_TEMPLATES = 256
_FORM = attrgetter("dtype", "shape")


class KServeV2Envelope:
    """Wraps `handle_fn(requests, context)`, which returns one result for each `Request`, in order.

    A result is a dict of outputs, a `Response`, any other value (named `predictions`), or an exception, which fails
    that request alone. If `handle_fn` itself raises, it is called again on fewer requests to find the cause, unless
    `retry` is false.

    TorchServe calls `handle`. A server's worker calls `decode`, `run` and `encode` itself.
    """

    def __init__(
        self,
        handle_fn: Callable[[Any, Any], Any],
        *,
        info: ModelInfo | None = None,
        retry: bool = True,
        max_request_bytes: int = DEFAULT_MAX_REQUEST_BYTES,
        max_response_bytes: int = TORCHSERVE_MAX_RESPONSE_BYTES,
        max_request_strings: int = DEFAULT_MAX_STRINGS,
        max_request_tensors: int = DEFAULT_MAX_TENSORS,
    ) -> None:
        self.info = info or ModelInfo(is_declared=False)
        self.limits = RequestLimits(max_request_bytes, max_request_strings, max_request_tensors, max_response_bytes)
        self.shares_calls = True
        """False calls `handle_fn` with one request at a time."""
        self.tokenize: Tokenize | None = None
        self._handle_fn = handle_fn
        self._retry = retry
        self._templates: dict[Hashable, ReplyTemplate | None] = {}

    def handle(self, data: Sequence[Any] | None, context: Any) -> Any:
        if data is None:  # TorchServe's call at load
            return self._handle_fn(None, context)
        stats, model = BatchStats(), self.served(context)
        batch, bodies = torchserve.read_rows(data, context, model)
        stats_token, limits_token = active_stats.set(stats), active_limits.set(self.limits)
        try:
            started = time.perf_counter()
            for active, body in zip(batch, bodies, strict=True):
                if active.result is None:
                    self.decode(active, body, model)
            stats.add_time("decode", time.perf_counter() - started)

            self.run([active for active in batch if active.result is None], context)

            started = time.perf_counter()
            replies = [self.encode(active, model) for active in batch]
            stats.add_time("encode", time.perf_counter() - started)
        finally:
            active_stats.reset(stats_token)
            active_limits.reset(limits_token)
        torchserve.set_response_headers(context, batch, replies, stats)
        return [reply.body for reply in replies]

    def served(self, context: Any) -> Served:
        """What the codecs may know of the model."""
        model = (getattr(context, "manifest", None) or {}).get("model", {})
        name, version = getattr(context, "model_name", None) or model.get("modelName", ""), model.get("modelVersion")
        folder = (getattr(context, "system_properties", None) or {}).get("model_dir")
        version = None if version is None else str(version)
        return Served(name, version, self.info, folder and str(folder), self.tokenize)

    def decode(self, active: ActiveRequest, body: Any, model: Served) -> None:
        """Gives the request its `request` and its encoder, or else an error or a reply as its `result`."""
        headers = active.headers
        try:
            if (
                "content-encoding" in headers
                and is_compressed(headers["content-encoding"])
                and isinstance(body, Buffer)
            ):
                body = b"".join(inflate(body, self.limits.request_bytes))
            request, active.encode = codec_named(active.codec).decode(body, headers, model)
            active.request = request
            if CALLER_HEADER in headers:
                request.caller = headers[CALLER_HEADER]
            active.streams = isinstance(active.encode, StreamEncoder)
            if request.id and not active.is_id_given:
                active.body_id = usable_id(request.id)
            if request.parameters or request.outputs:
                take_extensions(request, active.codec, model.info)
        except Answered as answered:
            active.result = answered.reply
        except HANDLER_FAULTS as error:
            active.result = error

    def run(self, batch: list[ActiveRequest], context: Any) -> None:
        """Calls the handler, and gives each request its `result`."""
        if batch:
            for group in self._groups(batch, context):
                run_isolating(group, lambda part: self._attempt(part, context), _fail, retry=self._retry)

    def encode_result(self, active: ActiveRequest, model: Served) -> Reply | V2Error:
        """The reply in the form that the request was asked in, or its error, logged and fit for the client to see."""
        result = active.result
        if not isinstance(result, BaseException):
            try:
                if type(result) is CheckedResponse and not (result.parameters or active.streams):
                    reply = self._encode_checked(active, result, model)
                elif type(result) is Reply:
                    reply = result
                elif result is STREAM_END and isinstance(active.encode, StreamEncoder):
                    return Reply(200, active.encode.end())
                else:
                    reply = active.encode(_answer_of(active.request, result, model))
                if len(reply.body) > self.limits.reply_bytes:
                    raise self._too_large(len(reply.body))
                return reply
            except HANDLER_FAULTS as error:
                result = error
        return self._refusal(active, result, model)

    def encode(self, active: ActiveRequest, model: Served) -> Reply:
        """As `encode_result`, with an error worded as the request's API words it."""
        reply = self.encode_result(active, model)
        return codec_named(active.codec).refuse(reply) if isinstance(reply, V2Error) else reply

    def encode_chunk(self, active: ActiveRequest, chunk: object, model: Served) -> bytes:
        """Raises if the chunk cannot be sent."""
        assert isinstance(active.encode, StreamEncoder)
        body = active.encode.chunk(_answer_of(active.request, chunk, model))
        if len(body) > self.limits.reply_bytes:
            raise self._too_large(len(body))
        return body

    def _encode_checked(self, active: ActiveRequest, response: Response, model: Served) -> Reply:
        """Like requests have like replies, so the first becomes the template of the rest."""
        request, arrays = active.request, response.outputs
        key = (request.layout, active.encode, model.name, *arrays, *map(_FORM, arrays.values()))
        template = self._templates.get(key)
        if template:
            return template(request.id, arrays)
        answer = _answer_of(request, response, model)
        is_converted = any(tensor.data is not arrays[tensor.name] for tensor in answer.outputs)  # as classes are
        make_template = codec_named(active.codec).make_template
        if make_template and request.layout is not None and not is_converted:
            if len(self._templates) == _MAX_TEMPLATES:
                self._templates.clear()
            self._templates[key] = make_template(answer, active.encode)
        return active.encode(answer)

    def _groups(self, batch: list[ActiveRequest], context: Any) -> list[list[ActiveRequest]]:
        """The requests that may share a call."""
        return [batch] if self.shares_calls else [[active] for active in batch]

    def _attempt(self, batch: list[ActiveRequest], context: Any) -> None:
        with _narrowed(context, [active.index for active in batch]) as processors:
            results = in_this_process(self._handle_fn, [active.request for active in batch], context)
        if not is_sequence(results) or len(results) != len(batch):
            got = f"{len(results)} results" if is_sequence(results) else type(results).__name__
            raise V2Error(Kind.INTERNAL, f"expected a list of one result for each request, the handler returned {got}")
        for active, result in zip(batch, results, strict=True):
            active.result = result
        for active, processor in zip(batch, processors, strict=False):
            status = processor.get_response_status_code()
            if status >= 400:
                active.result = handler_refusal(status, processor.get_response_status_phrase(), active.result)

    def _refusal(self, active: ActiveRequest, error: BaseException, model: Served) -> V2Error:
        if not isinstance(error, V2Error) or error.kind is Kind.INTERNAL:
            request_id = active.log_id
            logger.error(
                "model %s: request %r failed", model.name, request_id, exc_info=error, extra={"request_id": request_id}
            )
        drop_tracebacks(error)
        return self._shown(active, error)

    def _shown(self, active: ActiveRequest, error: BaseException) -> V2Error:
        """The error as its client may see it."""
        return for_the_client(error)

    def _too_large(self, size: int) -> V2Error:
        return V2Error(
            Kind.TOO_LARGE,
            f"the reply is {size} bytes, over the limit of {self.limits.reply_bytes} "
            "(max_response_size): send fewer rows, or ask for fewer outputs or for binary ones",
        )


def is_sequence(results: object) -> bool:
    return type(results) is list or (hasattr(results, "__len__") and not isinstance(results, dict | str | bytes))


def handler_refusal(status: int, phrase: str | None, result: object) -> V2Error:
    """The error of a handler that called `context.set_response_status`."""
    message = phrase or (result if isinstance(result, str) else f"the handler answered with status {status}")
    return V2Error(Kind.from_http(status), message)


def _answer_of(request: Request, result: object, model: Served) -> Answer:
    response = as_response(result)
    tensors = wanted_tensors(response, request)
    if request.outputs:
        for place, (name, parameters) in enumerate(request.outputs.items()):
            count = class_count(name, parameters) if "classification" in parameters else 0
            if count:
                info, tensor = model.info, tensors[place]
                is_batched = info.batched if info.is_declared and not info.is_stock else tensor.data.ndim > 1
                is_only = len(info.outputs or response.outputs) == 1
                tensors[place] = classified(tensor, count, is_batched, model.folder, is_only)
    return Answer(model.name, model.version, request, tensors, reply_parameters(response))


def _fail(active: ActiveRequest, error: BaseException) -> None:
    active.result = error


@contextmanager
def _narrowed(context: Any, indices: list[int]) -> Iterator[list[Any]]:
    """While the handler runs, index i of the context is its request i, whatever was refused before.

    The handler writes to copies, as a status phrase or header of its own could kill TorchServe's worker.
    """
    processors, ids = getattr(context, "request_processor", None), getattr(context, "request_ids", None)
    if not processors:
        yield []
        return
    copies = [type(processors[index])(processors[index].get_request_properties()) for index in indices]
    context.request_processor = copies
    context.request_ids = ids and {position: ids.get(index) for position, index in enumerate(indices)}
    try:
        yield copies
    finally:
        context.request_processor, context.request_ids = processors, ids
