"""The envelope for handlers written against stock TorchServe: on V2 as under its `kservev2`, and on its own APIs."""

import copy
import json
import logging
import marshal
import sys
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from v2serve.envelopes.client import readable
from v2serve.envelopes.codecs import Served
from v2serve.envelopes.datatypes import widen
from v2serve.envelopes.envelope import KServeV2Envelope, handler_refusal, is_sequence
from v2serve.envelopes.errors import BadOutput, Kind, Mismatch, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS
from v2serve.envelopes.messages import BATCH_WIDE_HEADERS, ActiveRequest, Request, Response, Tensor
from v2serve.envelopes.outputs import to_plain, to_tensor

from .call import SendChunk, StockCall
from .rows import HandlerFailure, RowsRequest, as_torchserve_fails, head_of, reply_of

logger = logging.getLogger("v2serve")


class StockHandlerEnvelope(KServeV2Envelope):
    """Hands `handle_fn` one item for each request: its input as a dict of name, shape, datatype, parameters, data.

    During the call, `context.request_parameters[i]` holds the parameters of item i's request. A request with several
    inputs is handed over alone, one item for each input; with `batch_multi_input` it is batched instead, as one
    item that is a list of those dicts. With `json_output`, each result is one output that holds its JSON.

    A request runs at most once, as on TorchServe. With `retry`, a failed batch is run again in parts to find the cause.
    """

    send_chunk: SendChunk | None = None

    def __init__(
        self,
        handle_fn: Callable[[Any, Any], Any],
        *,
        batch_multi_input: bool = False,
        json_output: bool = False,
        retry: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(handle_fn, retry=retry, **options)
        self._batch_multi_input = batch_multi_input
        self._json_output = json_output

    def decode(self, active: ActiveRequest, body: Any, model: Served) -> None:
        super().decode(active, body, model)
        if type(active.request) is Request and not active.request.id:  # stock replies always have an id
            active.request.id = active.request_id or str(uuid.uuid4())

    def _groups(self, batch: list[ActiveRequest], context: Any) -> list[list[ActiveRequest]]:
        """Each API's rows have a form of their own, and V1's instances count against the batch's size."""
        max_rows = getattr(context, "system_properties", {}).get("batch_size") or sys.maxsize
        groups: dict[object, list[list[ActiveRequest]]] = {}
        for active in batch:
            calls = groups.setdefault(self._group_key(active), [[]])
            if calls[-1] and _is_v1(active.request) and sum(map(_row_count, [*calls[-1], active])) > max_rows:
                calls.append([])
            calls[-1].append(active)
        return [call for calls in groups.values() for call in calls]

    def _group_key(self, active: ActiveRequest) -> object:
        request = active.request
        affects_all = any(active.headers.get(name, "").lower() == "true" for name in BATCH_WIDE_HEADERS)
        if affects_all or self._is_spread(request) or not self.shares_calls:
            return active
        return active.codec if type(request) is RowsRequest else len(request.inputs)

    def _attempt(self, batch: list[ActiveRequest], context: Any) -> None:
        may_retry, first = self._retry and len(batch) > 1, batch[0].request
        items_of = [self._items(active.request, may_retry) for active in batch]
        owners = [active for active, items in zip(batch, items_of, strict=True) for _ in items]
        call = StockCall([item for items in items_of for item in items], owners, context, self.send_chunk)
        # A request that has a call to itself, and several items, may get any number of results.
        has_any_count = len(batch) == 1 and (self._is_spread(first) or _is_v1(first))
        recorded = getattr(getattr(context, "metrics", None), "recorded", [])
        recorded_before = len(recorded)
        try:
            results = call.run(self._handle_fn) if owners else []
            if len(batch) > 1 and is_sequence(results) and len(results) == 1 and not self._retry:
                logger.warning("the handler answers only the first request of a batch, so it now gets one at a time")
                self.shares_calls = False
            check_results(results, None if has_any_count else len(owners), type(first) is RowsRequest)
        except HANDLER_FAULTS:
            if may_retry:  # the retry records the handler's metrics again
                del recorded[recorded_before:]
            raise
        start = 0
        for active, items in zip(batch, items_of, strict=True):
            end = start + len(items)
            places = range(len(results)) if has_any_count else range(start, end)
            try:
                joined = [call.with_chunks(place, results[place]) for place in places]
                active.result = call.failures.get(active) or self._result(active, joined, call.processors[start:end])
            except V2Error as error:
                active.result = error
            start = end

    def _items(self, request: Request, may_retry: bool) -> list[Any]:
        if type(request) is RowsRequest:  # a handler may change its rows, which a second try must not see
            return list(map(_copied, request.rows)) if may_retry else request.rows
        inputs = [_input_dict(tensor) for tensor in request.inputs.values()]
        return inputs if len(inputs) == 1 or self._is_spread(request) else [inputs]

    def _result(self, active: ActiveRequest, results: list[Any], processors: list[Any]) -> Any:
        request = active.request
        # Of a request's items, the one with the worst status speaks for it.
        worst = max(processors, key=lambda processor: processor.get_response_status_code() or 200, default=None)
        if type(request) is RowsRequest:
            if active.chunks:
                active.chunks.check()
            head = head_of(worst) if worst else (200, ("", {}))
            return reply_of(request, results if request.listed_as else results[0], *head)
        if worst and worst.get_response_status_code() >= 400:
            said = results[0] if results else None
            return handler_refusal(worst.get_response_status_code(), worst.get_response_status_phrase(), said)
        if not 0 < len(results) <= len(request.inputs):
            raise V2Error(Kind.INTERNAL, f"expected the handler to return a list of 1 to {len(request.inputs)} results")
        outputs: dict[str, Any] = {}
        for result, input_name in zip(results, request.inputs, strict=False):
            if isinstance(result, Response | BaseException):
                return result
            named = (
                {input_name: _as_json(input_name, result)} if self._json_output else _name_result(result, input_name)
            )
            for name, value in named.items():  # the same key from a second input must not overwrite the first
                outputs[f"{input_name}.{name}" if name in outputs else name] = value
        return outputs

    def _shown(self, active: ActiveRequest, error: BaseException) -> V2Error:
        if type(active.request) is RowsRequest and not active.request.listed_as:
            return as_torchserve_fails(error)
        return super()._shown(active, error)

    def _is_spread(self, request: Request) -> bool:
        """Whether the request is handed over as one item for each of its inputs."""
        return len(request.inputs) > 1 and not self._batch_multi_input


def _is_v1(request: Request) -> bool:
    return type(request) is RowsRequest and bool(request.listed_as)


def _row_count(active: ActiveRequest) -> int:
    return len(active.request.parameters["rows"])


def _copied(row: Any) -> Any:
    """A deep copy. marshal makes one of parsed JSON several times as fast as `copy.deepcopy`."""
    if type(row) is dict:
        return {name: _copied(value) for name, value in row.items()}
    return marshal.loads(marshal.dumps(row, 2)) if type(row) is list else copy.copy(row)


def check_results(results: Any, count: int | None, needs_list: bool) -> None:
    is_list = isinstance(results, list) if needs_list else is_sequence(results)
    if not is_list or count not in (None, len(results)):
        got = f"{len(results)} results" if is_list else type(results).__name__
        problem = f"expected a list of one result for each request, the handler returned {got}"
        said = "number of batch response mismatched" if is_list else "Invalid model predict output"
        raise HandlerFailure(Kind.INTERNAL, problem, 503, said)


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


def _name_result(result: Any, input_name: str) -> dict[Any, Any]:
    has_names = isinstance(result, Mapping) and all(isinstance(name, str | int | np.integer) for name in result)
    outputs: dict[Any, Any] = {}
    for name, value in result.items() if has_names else [(input_name, result)]:
        try:
            outputs[name] = np.atleast_1d(to_tensor(name, value).data)  # stock clients expect shape [1] of one value
        except BadOutput as error:
            try:
                outputs[name] = _as_json(name, value)
            except BadOutput:
                raise error from None
    return outputs


def _as_json(name: str, value: Any) -> list[str]:
    try:
        return [json.dumps(to_plain(value), ensure_ascii=False)]
    except Mismatch as error:
        raise BadOutput(name, str(error)) from None
