"""The envelope for handlers written against stock TorchServe's `kservev2`."""

import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .client import readable
from .codecs import Served
from .datatypes import widen
from .envelope import KServeV2Envelope, is_sequence
from .errors import Kind, V2Error
from .messages import Exchange, Request, Response, Tensor
from .outputs import to_tensor
from .stats import current_stats

# BaseHandler reads these from the first request and applies them to the whole batch.
# TorchServe adds `explain: False` to every request.
_BATCH_WIDE_HEADERS = ("explain", "describe")


class StockHandlerEnvelope(KServeV2Envelope):
    """Hands `handle_fn` one item for each request: its input as a dict of name, shape, datatype, parameters, data.

    During the call, `context.request_parameters[i]` holds the parameters of item i's request. A request with several
    inputs is handed over alone, one item for each input; with `batch_multi_input` it is batched instead, as one
    item that is a list of those dicts.
    """

    def __init__(
        self, handle_fn: Callable[[Any, Any], Any], *, batch_multi_input: bool = False, **options: Any
    ) -> None:
        super().__init__(handle_fn, **options)
        self._batch_multi_input = batch_multi_input

    def _decode(self, exchange: Exchange, body: Any, model: Served) -> None:
        super()._decode(exchange, body, model)
        if not exchange.request.id:  # stock replies always have an id
            exchange.request = replace(exchange.request, id=str(uuid.uuid4()))

    def _groups(self, exchanges: list[Exchange]) -> list[list[Exchange]]:
        groups: dict[object, list[Exchange]] = {}
        for exchange in exchanges:
            special = any(exchange.headers.get(name, "").lower() == "true" for name in _BATCH_WIDE_HEADERS)
            alone = special or self._is_spread(exchange.request)
            key = exchange.index if alone else f"{len(exchange.request.inputs)} inputs"
            groups.setdefault(key, []).append(exchange)
        return list(groups.values())

    def _call(self, exchanges: list[Exchange], context: Any) -> Any:
        requests = [exchange.request for exchange in exchanges]
        inputs = [[_input_dict(tensor) for tensor in request.inputs.values()] for request in requests]
        if self._is_spread(requests[0]):
            results = self._call_stock(inputs[0], requests * len(inputs[0]), context)
            return [_name_spread_results(results, requests[0])]
        results = self._call_stock([own[0] if len(own) == 1 else own for own in inputs], requests, context)
        if not is_sequence(results) or len(results) != len(requests):
            return results  # the base class words the error
        return [_name_result(result, next(iter(r.inputs))) for result, r in zip(results, requests, strict=True)]

    def _is_spread(self, request: Request) -> bool:
        return len(request.inputs) > 1 and not self._batch_multi_input

    def _call_stock(self, items: list[Any], owners: list[Request], context: Any) -> Any:
        context.request_parameters = [request.parameters for request in owners]
        started = time.perf_counter()
        try:
            results = self._handle_fn(items, context)
        except Exception as error:
            status = getattr(error, "error_code", None)  # TorchServe's PredictionException
            if isinstance(status, int):
                raise V2Error(Kind.from_http(status), getattr(error, "message", "")) from error
            raise
        finally:
            del context.request_parameters
        stats = current_stats()
        stats.add_time("forward", time.perf_counter() - started)
        count = len(set(map(id, owners)))
        stats.forwards.append((count, count, count, count))
        return results


def _input_dict(tensor: Tensor) -> dict[str, Any]:
    values = widen(readable(tensor))
    data = values.item() if tensor.datatype == "BYTES" and values.size == 1 else values.tolist()
    return {
        "name": tensor.name,
        "shape": list(tensor.shape),
        "datatype": tensor.datatype,
        "parameters": dict(tensor.parameters),
        "data": data,
    }


def _name_result(result: Any, input_name: str) -> Any:
    if isinstance(result, Response | BaseException):
        return result
    try:
        named = result if isinstance(result, Mapping) else {input_name: result}
        # Stock clients expect shape [1] of a single value.
        return {name: np.atleast_1d(to_tensor(name, value).data) for name, value in named.items()}
    except V2Error as error:
        return error


def _name_spread_results(results: Any, request: Request) -> Any:
    if not is_sequence(results) or not 0 < len(results) <= len(request.inputs):
        return V2Error(Kind.INTERNAL, f"expected the handler to return a list of 1 to {len(request.inputs)} results")
    outputs: dict[str, Any] = {}
    for result, input_name in zip(results, request.inputs, strict=False):
        named = _name_result(result, input_name)
        if not isinstance(named, dict):
            return named
        # The same key from a second input must not overwrite the first.
        outputs |= {f"{input_name}.{name}" if name in outputs else name: value for name, value in named.items()}
    return outputs
