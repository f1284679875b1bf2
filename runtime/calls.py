"""Requests from Python: arrays in and arrays out, from any number of threads, to one engine."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from v2serve.batching.open_rows import waited_too_long
from v2serve.envelopes.client import readable
from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.errors import InvalidRequest, Kind, Mismatch, V2Error
from v2serve.envelopes.extensions import take_extensions
from v2serve.envelopes.isolation import HANDLER_FAULTS
from v2serve.envelopes.limits import RequestLimits
from v2serve.envelopes.messages import STREAM_END, ActiveRequest, ModelInfo, Request, Response
from v2serve.envelopes.outputs import as_response, reply_parameters, to_input, to_plain, wanted_tensors
from v2serve.envelopes.sessions import read_mark
from v2serve.envelopes.stats import BatchStats

from .engine import Engine
from .sessions import LocalSessions

Outputs = dict[str, Array]

# A stream pauses at the first count of unread chunks. One that cannot pause is cut off at the second.
_PAUSE_CHUNKS, _MAX_UNREAD_CHUNKS = 64, 100_000


class Call(ActiveRequest):
    """One caller's request. The thread that steps the engine fills it in, and then calls `notify`."""

    outcome: Response | V2Error | None = None
    is_paused = False

    def __init__(self, number: int, request: Request, streams: bool) -> None:
        super().__init__(number, {}, "")
        self.request, self.streams, self.arrived_at = request, streams, time.monotonic()
        self.unread: deque[Response] = deque()
        self.notify: Callable[[], object] = lambda: None

    @property
    def has_news(self) -> bool:
        return self.outcome is not None or bool(self.unread)


class SharedEngine:
    """Any thread may submit and cancel calls. One thread at a time calls `turn`."""

    def __init__(
        self, engine: Engine, info: ModelInfo, limits: RequestLimits, max_wait: int, sessions: LocalSessions | None
    ) -> None:
        """A call that open streams keep out of the engine for `max_wait` seconds fails."""
        self._max_wait = max_wait
        self.stats = BatchStats()
        self.changed = threading.Condition()
        """Notified when a caller has given `turn` something to do."""
        self.waiting: deque[Call] = deque()
        """Calls that the engine has no room for yet, oldest first."""
        self._engine = engine
        self.info = info
        self._limits = limits
        self._sessions = sessions
        self._ids = itertools.count()
        self._cancelled: deque[Call] = deque()
        self._paused: set[Call] = set()
        self._added_at = 0.0

    def make_call(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None, outputs: Sequence[str], streams: bool
    ) -> Call:
        """Raises InvalidRequest for what no client could send."""
        request = _make_request(inputs, parameters, outputs)
        take_extensions(request, "", self.info)
        if self._sessions:
            read_mark(request.parameters)
        return Call(next(self._ids), request, streams)

    @contextmanager
    def scratch_sessions(self) -> Iterator[None]:
        """The calls inside see none of the open sessions, meet none of their limits, and leave none behind."""
        assert self._sessions is not None
        with self._sessions.scratch():
            yield

    def submit(self, calls: Sequence[Call]) -> None:
        with self.changed:
            self.waiting += calls
            self.changed.notify()

    def cancel(self, call: Call) -> None:
        if call.outcome is None:
            with self.changed:
                self._cancelled.append(call)
                self.changed.notify()

    def next_chunk(self, call: Call) -> Response | None:
        """Call it once the call has news. None is the end of the stream, and a failure is raised."""
        if call.unread:
            chunk = call.unread.popleft()
            if call.is_paused and not call.unread:
                with self.changed:
                    self.changed.notify()
            return chunk
        outcome, call.outcome = call.outcome, STREAM_END
        if isinstance(outcome, V2Error):
            raise outcome
        return None if outcome is STREAM_END else outcome

    @property
    def is_idle(self) -> bool:
        return not self._engine.requests

    @property
    def has_work(self) -> bool:
        engine = self._engine
        can_resume = any(not call.unread for call in self._paused)
        can_add = self._has_room() and self._next_call() is not None
        return can_add or can_resume or bool(self._cancelled) or engine.has_work or engine.executor.is_on_device

    def turn(self) -> None:
        """Takes in what callers have asked for, runs one step, and hands out what it brought."""
        engine = self._engine
        with engine.running(self.stats, self._limits):
            self._take_in()
            chunks, finished = engine.step()
            for call, chunk in chunks:
                if chunk is not None and call.cancel_reason is None:
                    assert isinstance(call, Call)
                    self._hand_out_chunk(call, chunk)
            for call in finished:
                assert isinstance(call, Call)
                self._end(call, _outcome(call))
            if not engine.has_work:
                engine.executor.wait_for_device()

    def apply_cancellations(self) -> None:
        """Drops the cancelled calls without a step."""
        with self._engine.running(self.stats, self._limits):
            self._drop_cancelled()

    def fail_all(self, error: Callable[[], V2Error]) -> None:
        """Ends every open call, and lets go of the engine, so that the model's memory is freed."""
        for call in [*self.waiting, *self._engine.requests.values()]:
            assert isinstance(call, Call)
            self._end(call, error())
        self.waiting.clear()
        self._sessions = None
        del self._engine

    def release_streams(self) -> None:
        """Lets the handler close what it holds for open requests."""
        with self._engine.running(self.stats, self._limits):
            for number in list(self._engine.requests):
                self._engine.cancel(number, _left())

    def _has_room(self) -> bool:
        return len(self._engine.requests) - len(self._paused) < self._engine.executor.capacity

    def _next_call(self) -> Call | None:
        """The oldest call that does not wait for an earlier one of its session."""
        return next((call for call in self.waiting if not self._sessions or self._sessions.is_free(call)), None)

    def _take_in(self) -> None:
        self._drop_cancelled()
        with self.changed:
            while self._has_room() and (call := self._next_call()):
                self.waiting.remove(call)
                try:
                    if self._sessions:
                        self._sessions.enter(call)
                    self._engine.add(call)
                    self._added_at = time.monotonic()
                except V2Error as error:
                    self._end(call, error)
            if self.waiting:
                self._refuse_overdue()
        for call in [call for call in self._paused if not call.unread]:
            self._set_paused(call, False)

    def _refuse_overdue(self) -> None:
        too_old = time.monotonic() - self._max_wait
        if self._added_at > too_old or self._has_room():
            return
        if all(active.last_chunk_at for active in self._engine.requests.values()):
            while self.waiting and self.waiting[0].arrived_at < too_old:
                self._end(self.waiting.popleft(), waited_too_long(self._max_wait, "open streams hold every place"))

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            call = self._cancelled.popleft()
            with self.changed:
                if call in self.waiting:
                    self.waiting.remove(call)
                    self._end(call, _left())
            self._engine.cancel(call.id, _left())

    def _hand_out_chunk(self, call: Call, chunk: Response) -> None:
        try:
            if len(call.unread) >= _MAX_UNREAD_CHUNKS:
                raise V2Error(Kind.TOO_LARGE, f"the stream was cut off, as {len(call.unread)} chunks had not been read")
            call.unread.append(as_arrays(chunk, call.request))
        except HANDLER_FAULTS as error:
            self._engine.cancel(call.id, error)
            call.cancel_reason = call.result = error  # this step may have finished it already
            return
        if len(call.unread) >= _PAUSE_CHUNKS and not call.is_paused:
            self._set_paused(call, True)
        call.notify()

    def _set_paused(self, call: Call, paused: bool) -> None:
        call.is_paused = paused
        if paused:
            self._paused.add(call)
        else:
            self._paused.discard(call)
        self._engine.pause(call.id, paused)

    def _end(self, call: Call, outcome: Response | V2Error) -> None:
        self._paused.discard(call)
        if self._sessions:
            outcome = self._sessions.leave(call, outcome)
        if call.outcome is None:
            call.outcome = outcome
        call.job = call.chunks = None  # a caller may keep its call, and these refer to the handler
        call.notify()


class Stream(Iterator[Response]):
    """A request's chunks, as they come. `close()` leaves early, as does letting go of the stream."""

    def __init__(
        self, shared: SharedEngine, call: Call, wait: Callable[[Call], None], leave: Callable[[Call], None]
    ) -> None:
        self._shared, self._call, self._wait, self._leave = shared, call, wait, leave
        self._is_closed = False

    def __next__(self) -> Response:
        if not self._is_closed:
            self._wait(self._call)
            chunk = self._shared.next_chunk(self._call)
            if chunk is not None:
                return chunk
        raise StopIteration

    def close(self) -> None:
        self._is_closed = True
        self._leave(self._call)

    def __del__(self) -> None:
        self._shared.cancel(self._call)


def outputs_of(call: Call) -> Outputs:
    """The outputs of a call that has ended. Its failure is raised."""
    assert call.outcome is not None
    if isinstance(call.outcome, V2Error):
        raise call.outcome
    return dict(call.outcome.outputs)


def _make_request(inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None, outputs: Sequence[str]) -> Request:
    if not isinstance(inputs, Mapping) or not inputs:
        raise InvalidRequest(
            f"expected the inputs as a dict of at least one name and its rows, got {type(inputs).__name__}"
        )
    tensors = {}
    for name, value in inputs.items():
        tensor = to_input(name, value)
        tensor.data = tensor.data.copy()  # the caller may change its array, and so may the handler
        tensors[tensor.name] = tensor
    try:
        plain = to_plain(dict(parameters or {}))
    except Mismatch as error:
        raise InvalidRequest(f"the parameters: {error}") from None
    wanted = [outputs] if isinstance(outputs, str) else outputs
    request = Request(tensors, None, plain, {name: {} for name in wanted})
    forms = [(name, tensor.datatype, tensor.shape, tensor.parameters) for name, tensor in tensors.items()]
    request.layout = repr((forms, plain, wanted))
    return request


def as_arrays(result: object, request: Request) -> Response:
    """The arrays are copies, as a view would keep the whole batch, with other callers' rows."""
    response = as_response(result)
    arrays = {tensor.name: readable(tensor).copy() for tensor in wanted_tensors(response, request)}
    return Response(arrays, reply_parameters(response))


def _outcome(call: Call) -> Response | V2Error:
    result: object = call.result
    if result is STREAM_END:
        return STREAM_END
    if not isinstance(result, BaseException):
        try:
            return as_arrays(result, call.request)
        except HANDLER_FAULTS as error:
            result = error
    if isinstance(result, V2Error):
        failure = V2Error(result.kind, result.message)
    else:
        place = f" in {call.job.failed_hook}" if call.job and call.job.failed_hook else ""
        failure = V2Error(Kind.INTERNAL, f"the handler failed with {type(result).__name__}{place}: {result}")
    failure.__cause__ = result
    return failure


def _left() -> V2Error:
    return V2Error(Kind.UNAVAILABLE, "the caller has left")
