"""One request inside a pipeline's `run`, and the calls that it makes to other models."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from v2serve.envelopes.errors import InvalidRequest, Kind, Mismatch, StatusError, V2Error, http_status, show
from v2serve.envelopes.messages import ActiveRequest, Parameters, Reply, Request, Response
from v2serve.envelopes.outputs import is_mapping, to_input, to_plain


class CallError(StatusError):
    """A called model has failed. `model` is its name, and `status` is what its own client would have got."""

    def __init__(self, model: str, cause: V2Error) -> None:
        super().__init__(cause.kind, f"the call to {model!r} failed: {cause.message}")
        self.model, self.status = model, http_status(cause)


class OpenCall(Protocol):
    async def next(self) -> Response | None:
        """Returns the answer or its next chunk, and None after the last chunk. Raises V2Error."""

    def close(self) -> None:
        """Cancels the call if it has not ended, and with it a `next` that waits."""


class Models(Protocol):
    """Takes a pipeline's calls to where its models run. Each `model` is an entry of the pipeline's `uses`."""

    def start(self, caller: ActiveRequest, model: str, request: Request, streams: bool) -> OpenCall: ...

    async def post(
        self, caller: ActiveRequest, model: str, codec: str, body: bytes, headers: dict[str, str], timeout: float | None
    ) -> Reply:
        """Returns what the route with this codec would answer, which may be an error."""


class Run:
    def __init__(self, active: ActiveRequest, models: Models, uses: Mapping[str, str], max_calls: int) -> None:
        """`uses` gives the entry for each name by which a model may be called."""
        self.active = active
        self.task: asyncio.Task[None] | None = None
        """Is set from its beginning to its end."""
        self.resumed: asyncio.Event | None = None
        """Exists while its caller is behind with reading its chunks."""
        self.notes: Parameters = {}
        """Parameters for the reply."""
        self._models = models
        self._uses = uses
        self._places = asyncio.Semaphore(max_calls)
        self._open: set[OpenCall] = set()
        self._is_closed = False

    async def call(self, name: str, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None) -> Response:
        model = self._entry(name)
        call = None
        await self._places.acquire()
        try:
            call = self._start(model, inputs, parameters, streams=False)
            response = await self._next(call, model)
        finally:
            self._places.release()
            if call:
                self._close(call)
        assert response is not None
        return response

    async def stream(
        self, name: str, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None
    ) -> AsyncGenerator[Response, None]:
        """A stream may never end, so it gives up its place with its first chunk. Otherwise a run could deadlock."""
        model, call = self._entry(name), None
        try:
            async with self._places:
                call = self._start(model, inputs, parameters, streams=True)
                chunk = await self._next(call, model)
            while chunk is not None:
                yield chunk
                chunk = await self._next(call, model)
        finally:
            if call:
                self._close(call)

    async def post(
        self, name: str, codec: str, body: bytes, headers: Mapping[str, str], timeout: float | None = None
    ) -> Reply:
        """Sends a body as a route would. The reply has the route's status and body, even for a failure.

        The `timeout` does not run while the model loads on demand.
        """
        model = self._entry(name)
        async with self._places:
            self._require_open()
            return await self._models.post(self.active, model, codec, body, dict(headers), timeout)

    def close(self) -> None:
        """Cancels the calls that are open, such as the rest of a `gather` that has failed, and any later ones."""
        self._is_closed = True
        while self._open:
            self._open.pop().close()

    def _entry(self, name: str) -> str:
        if name in self._uses:
            return self._uses[name]
        entries = list(dict.fromkeys(self._uses.values()))
        if any(entry.partition("/")[0] == name for entry in entries):
            raise V2Error(Kind.INTERNAL, f"the pipeline uses several versions of {name!r}: call one of {entries}")
        raise V2Error(Kind.INTERNAL, f"the pipeline called {show(name)}, which is not in its `uses`: {entries}")

    def _require_open(self) -> None:
        if self._is_closed:
            raise asyncio.CancelledError

    def _start(
        self, model: str, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None, streams: bool
    ) -> OpenCall:
        self._require_open()
        caller = self.active
        try:
            request = _request(inputs, parameters, caller.request.id or caller.log_id or None)
            call = self._models.start(caller, model, request, streams)
        except V2Error as error:
            raise CallError(model.partition("/")[0], error) from None
        self._open.add(call)
        return call

    async def _next(self, call: OpenCall, model: str) -> Response | None:
        self._require_open()
        try:
            response = await call.next()
        except V2Error as error:
            raise CallError(model.partition("/")[0], error) from error.__cause__
        if response and response.parameters and response.parameters.get("truncated"):
            self.notes["truncated"] = True
        return response

    def _close(self, call: OpenCall) -> None:
        self._open.discard(call)
        call.close()


active_run: ContextVar[Run | None] = ContextVar("active_run", default=None)


def current_run() -> Run:
    run = active_run.get()
    if run is None:
        raise RuntimeError("a pipeline can call its models only from within `run`, on behalf of a request")
    return run


def names_for(uses: Sequence[str]) -> dict[str, str]:
    """A model is called by its entry, or by its bare name if `uses` has only one version of it."""
    bare = [entry.partition("/")[0] for entry in uses]
    names = {name: entry for name, entry in zip(bare, uses, strict=True) if bare.count(name) == 1}
    return names | {entry: entry for entry in uses}


def _request(inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None, request_id: str | None) -> Request:
    if not is_mapping(inputs) or not inputs:
        raise InvalidRequest(f"expected the inputs as a dict of at least one name and its rows, got {show(inputs)}")
    tensors = {name: to_input(name, value) for name, value in inputs.items()}
    try:
        return Request(tensors, request_id, to_plain(dict(parameters)) if parameters else {}, {}, {})
    except Mismatch as error:
        raise InvalidRequest(f"the parameters: {error}") from None
