"""One call of a stock handler: its context, filled as TorchServe fills it, and the chunks that it sends on the way."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.isolation import in_this_process
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import ActiveRequest, Head
from v2serve.envelopes.stats import current_stats

from .rows import ChunkSocket, HandlerFailure, RowsRequest, SentChunks, as_sent, head_of

SendChunk = Callable[[ActiveRequest, bytes, int, Head], bool]
"""Sends a chunk at once, with the reply's status and head. Returns whether the caller is still there."""

_SWAPPED = ("request_processor", "request_ids", "cl_socket", "request_parameters")


class StockCall:
    def __init__(self, items: list[Any], owners: list[ActiveRequest], context: Any, send: SendChunk | None) -> None:
        """`owners` has the request of each item. During the call, index i of the context is that of item i."""
        self.failures: dict[ActiveRequest, V2Error] = {}
        """The requests whose chunks could not be passed on."""
        self._items, self._owners, self._context, self._send = items, owners, context, send
        self._request_count = len(set(owners))
        given, known_ids = getattr(context, "request_processor", None), getattr(context, "request_ids", None) or {}
        # The handler gets copies, as a status phrase or header of its own could kill TorchServe's worker.
        self.processors = [_processor(given[active.index], active) for active in owners] if given else []
        self._places: dict[str, int] = {}
        """Each item's place, by the id that the handler knows it by."""
        for place, active in enumerate(owners):
            item_id = known_ids.get(active.index) or str(uuid.uuid4())
            if item_id in self._places:
                item_id = f"{item_id}-{place}-{uuid.uuid4()}"
            self._places[item_id] = place
        self.kept: dict[int, bytearray] = {}
        """Each item's chunks so far, on a route that does not stream."""
        self._gone: set[ActiveRequest] = set()
        self._lock = threading.Lock()
        self._is_over = False

    def run(self, handle: Callable[[Any, Any], Any]) -> Any:
        started, count = time.perf_counter(), self._request_count
        for active in self._owners:
            if active.chunks:
                active.chunks.begin_again()
        try:
            with self._filled_context():
                results = in_this_process(handle, self._items, self._context)
        except Exception as error:
            if len(self._gone) == count:  # sending a chunk raised, to stop the handler
                return [None] * len(self._items)
            status = getattr(error, "error_code", None)
            if isinstance(status, int):  # TorchServe's PredictionException
                message = getattr(error, "message", "")
                raise HandlerFailure(Kind.from_http(status), message, status, message) from error
            raise
        stats, seconds = current_stats(), time.perf_counter() - started
        stats.add_time("forward", seconds)
        stats.forwards.append((count, count, count, count))
        if hasattr(getattr(self._context, "metrics", None), "note_prediction_time"):
            self._context.metrics.note_prediction_time(seconds)
        return results

    def with_chunks(self, place: int, result: Any) -> Any:
        """On a route that does not stream, an item's chunks and its result are joined."""
        if place not in self.kept:
            return result
        joined = bytes(self.kept[place] + as_sent(result))
        try:
            return joined.decode()
        except UnicodeDecodeError:
            return joined

    @contextmanager
    def _filled_context(self) -> Iterator[None]:
        context = self._context
        before = {name: getattr(context, name) for name in _SWAPPED if hasattr(context, name)}
        if self.processors:
            context.request_processor, context.request_ids = self.processors, dict(enumerate(self._places))
        context.request_parameters = [
            {} if type(active.request) is RowsRequest else active.request.parameters for active in self._owners
        ]
        context.cl_socket = ChunkSocket(self._take_chunks)
        try:
            yield
        finally:
            with self._lock:
                self._is_over = True
            for name in _SWAPPED:
                if name in before:
                    setattr(context, name, before[name])
                else:
                    vars(context).pop(name, None)

    def _take_chunks(self, status: int, message: str, chunks: list[tuple[str, bytes]]) -> None:
        with self._lock:  # a handler may send from a thread of its own
            if not self._is_over:
                for item_id, chunk in chunks:
                    self.take_chunk(self._places[item_id], chunk, status, message)
            if self._is_over or len(self._gone) == self._request_count:
                raise BrokenPipeError("nobody waits for these chunks any more")

    def take_chunk(self, place: int, chunk: bytes, status: int = 200, message: str = "") -> None:
        active = self._owners[place]
        try:
            if status != 200:
                raise HandlerFailure(Kind.from_http(status), message, status, message)
            if active not in self._gone and not self._pass_on(place, active, chunk):
                self._gone.add(active)
        except V2Error as error:
            self.failures.setdefault(active, error)
            self._gone.add(active)

    def _pass_on(self, place: int, active: ActiveRequest, chunk: bytes) -> bool:
        """Sends the chunk, or keeps it to be joined. Returns whether the caller is still there."""
        if self._send and type(active.request) is RowsRequest and active.request.streams:
            active.chunks = active.chunks or SentChunks()
            return self._send(active, chunk if active.chunks.is_new(chunk) else b"", *head_of(self.processors[place]))
        kept, limit = self.kept.setdefault(place, bytearray()), active_limits.get().reply_bytes
        kept += chunk
        if len(kept) > limit:
            raise V2Error(Kind.TOO_LARGE, f"joining the chunks takes over {limit} bytes (max_response_size)")
        return self._send(active, b"", 200, ("", {})) if self._send else True


def _processor(given: Any, active: ActiveRequest) -> Any:
    headers = {name: value for name, value in given.get_request_properties().items() if not name.startswith(":")}
    if type(active.request) is RowsRequest:
        headers = {name: {"content-type": kind} for name, kind in active.request.content_types.items()} | headers
    return type(given)(headers)
