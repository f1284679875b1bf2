"""TorchServe's `continuousBatching`: the handler is called once for each step, with every request that is open."""

from typing import Any

from v2serve.envelopes.errors import InvalidRequest
from v2serve.envelopes.isolation import in_this_process
from v2serve.envelopes.messages import ActiveRequest

from .call import StockCall
from .envelope import StockHandlerEnvelope, check_results
from .rows import as_sent

_STREAM_NEXT = "ts_stream_next"


class ContinuousEnvelope(StockHandlerEnvelope):
    """`run` is one step. A request that goes on is left with no `result`, and is an empty row in the next step."""

    def _groups(self, batch: list[ActiveRequest], context: Any) -> list[list[ActiveRequest]]:
        """The handler may take a request that is missing from a call for one that has ended, so there is one call."""
        for active in batch:
            if active.kept is None and len(self._items(active.request, may_retry=False)) != 1:
                active.result = InvalidRequest("this model batches continuously, so a request takes one input or row")
        runnable = [active for active in batch if active.result is None]
        return [runnable] if runnable else []

    def _attempt(self, batch: list[ActiveRequest], context: Any) -> None:
        items: list[Any] = [self._items(active.request, False)[0] if active.kept is None else {} for active in batch]
        call = StockCall(items, batch, context, self.send_chunk)
        for place, active in enumerate(batch):
            active.chunks = None  # a step is never a second try, whose chunks would be left out
            if active.kept:
                call.kept[place] = active.kept

        def step(items: list[Any], context: Any) -> Any:
            results = in_this_process(self._handle_fn, items, context)
            check_results(results, len(items), needs_list=True)
            for place, processor in enumerate(call.processors):
                is_last = context.stopping_criteria[place](results[place]) if context.stopping_criteria else None
                if is_last is not None:
                    processor.add_response_property(_STREAM_NEXT, "false" if is_last else "true")
                elif not context.stopping_criteria and processor.get_response_header(_STREAM_NEXT):
                    processor.add_response_property(_STREAM_NEXT, "false")
            return results

        for place, (active, result) in enumerate(zip(batch, call.run(step), strict=True)):
            try:
                self._settle(active, result, call, place)
            except Exception as error:
                active.result = error

    def _settle(self, active: ActiveRequest, result: Any, call: StockCall, place: int) -> None:
        """Passes a step's result on as a chunk, or makes it the request's last."""
        processor = call.processors[place]
        goes_on = processor.get_response_header(_STREAM_NEXT) == "true"
        if goes_on:
            call.take_chunk(place, as_sent(result))
            active.kept = call.kept.get(place, bytearray())
        if active in call.failures:
            active.result = call.failures[active]
        elif not goes_on:
            active.result = self._result(active, [call.with_chunks(place, result)], [processor])
