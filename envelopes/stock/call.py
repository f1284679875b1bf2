"""One call of a stock handler: its context, filled as TorchServe fills it, and the chunks that it sends on the way."""

import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.isolation import in_this_process
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import ActiveRequest, Head
from v2serve.envelopes.stats import current_stats

from .rows import ChunkSocket, HandlerFailure, RowsRequest, Sent, as_sent, head_of

SendChunk = Callable[[ActiveRequest, bytes, int, Head], bool]
"""Sends a chunk at once, with the reply's status and head. Returns whether the caller is still there."""

_SWAPPED = ("request_processor", "request_ids", "cl_socket", "request_parameters")


class StockCall:
    """`owners` has each item's request. Index i of the context is item i's, whatever was refused before."""

    def __init__(self, items: list[Any], owners: list[ActiveRequest], context: Any, send: SendChunk | None) -> None:
        self.failures: dict[int, V2Error] = {}
        """By the index of the request whose chunks could not be passed on."""
        self._items, self._owners, self._context, self._send = items, owners, context, send
        given, known = getattr(context, "request_processor", None), getattr(context, "request_ids", None) or {}
        # Copies: under TorchServe, a status phrase or header of the handler's own could kill the worker.
        self.processors = [_processor(given[own.index], own) for own in owners] if given else []
        self._ids: dict[str, int] = {}
        for place, own in enumerate(owners):
            request_id = known.get(own.index) or str(uuid.uuid4())
            self._ids[f"{request_id}-{place}-{uuid.uuid4()}" if request_id in self._ids else request_id] = place
        self._kept: dict[int, bytearray] = {}
        self._gone: set[int] = set()
        self._lock = threading.Lock()
        self._is_over = False

    def run(self, handle: Callable[[Any, Any], Any]) -> Any:
        context, started = self._context, time.perf_counter()
        before = {name: getattr(context, name) for name in _SWAPPED if hasattr(context, name)}
        if self.processors:
            context.request_processor, context.request_ids = self.processors, dict(enumerate(self._ids))
        context.request_parameters = [
            {} if type(own.request) is RowsRequest else own.request.parameters for own in self._owners
        ]
        context.cl_socket = ChunkSocket(self._take_chunks)
        for own in self._owners:
            if own.chunks:
                own.chunks.begin_again()
        try:
            results = in_this_process(handle, self._items, context)
        except Exception as error:
            if len(self._gone) == len({own.index for own in self._owners}):
                return [None] * len(self._items)
            if isinstance(status := getattr(error, "error_code", None), int):  # TorchServe's PredictionException
                message = getattr(error, "message", "")
                raise HandlerFailure(Kind.from_http(status), message, status, message) from error
            raise
        finally:
            with self._lock:
                self._is_over = True
            for name in _SWAPPED:
                setattr(context, name, before[name]) if name in before else vars(context).pop(name, None)
        stats, count = current_stats(), len({own.index for own in self._owners})
        stats.add_time("forward", seconds := time.perf_counter() - started)
        stats.forwards.append((count, count, count, count))
        if note := getattr(getattr(context, "metrics", None), "note_prediction_time", None):
            note(seconds)
        return results

    def with_chunks(self, place: int, result: Any) -> Any:
        """On a route that does not stream, an item's chunks and its result are joined."""
        if place not in self._kept:
            return result
        joined = bytes(self._kept[place] + as_sent(result))
        try:
            return joined.decode()
        except UnicodeDecodeError:
            return joined

    def _take_chunks(self, status: int, message: str, chunks: list[tuple[str, bytes]]) -> None:
        with self._lock:  # a handler may send from a thread of its own
            for request_id, chunk in () if self._is_over else chunks:
                own = self._owners[place := self._ids[request_id]]
                try:
                    if status != 200:
                        raise HandlerFailure(Kind.from_http(status), message, status, message)
                    if own.index not in self._gone and not self._take(place, own, chunk):
                        self._gone.add(own.index)
                except V2Error as error:
                    self.failures.setdefault(own.index, error)
                    self._gone.add(own.index)
            if self._is_over or len(self._gone) == len({own.index for own in self._owners}):
                raise BrokenPipeError("nobody waits for these chunks any more")

    def _take(self, place: int, own: ActiveRequest, chunk: bytes) -> bool:
        if self._send and type(own.request) is RowsRequest and own.request.streams:
            own.chunks = own.chunks or Sent()
            return self._send(own, chunk if own.chunks.is_news(chunk) else b"", *head_of(self.processors[place]))
        (kept := self._kept.setdefault(place, bytearray())).extend(chunk)
        if len(kept) > (limit := active_limits.get().reply_bytes):
            raise V2Error(Kind.TOO_LARGE, f"joining the chunks takes over {limit} bytes (max_response_size)")
        return self._send(own, b"", 200, ("", {})) if self._send else True


def _processor(given: Any, active: ActiveRequest) -> Any:
    headers = {name: value for name, value in given.get_request_properties().items() if not name.startswith(":")}
    if type(active.request) is RowsRequest:
        headers = {name: {"content-type": kind} for name, kind in active.request.content_types.items()} | headers
    return type(given)(headers)
