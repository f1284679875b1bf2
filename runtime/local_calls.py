"""A pipeline's calls to models in this process, each of which has a thread of its own."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from v2serve.envelopes.codecs.v2.calls import STREAM_CODEC_NAME, chunk_notes
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import ActiveRequest, Reply, Request, Response

from .drivers import ThreadDriver
from .runs import OpenCall


class NoRoutes:
    async def post(
        self, caller: ActiveRequest, model: str, codec: str, body: bytes, headers: dict[str, str], timeout: float | None
    ) -> Reply:
        raise V2Error(Kind.INTERNAL, "this pipeline calls its models as a route does, so it runs only on a server")


class LocalModels(NoRoutes):
    def __init__(self, drivers: Mapping[str, ThreadDriver]) -> None:
        """`drivers` has one for each entry of the pipeline's `uses`."""
        self._drivers = drivers

    def start(self, caller: ActiveRequest, model: str, request: Request, streams: bool) -> OpenCall:
        return _LocalCall(self._drivers[model], request, streams)


class _LocalCall:
    def __init__(self, driver: ThreadDriver, request: Request, streams: bool) -> None:
        self._shared = driver.shared
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._call = call = self._shared.make_call(request.inputs, request.parameters, (), streams)
        call.notify = self._notify
        if streams:
            call.codec = STREAM_CODEC_NAME
        driver.submit(call)

    async def next(self) -> Response | None:
        while not self._call.has_news:
            self._waiter = self._loop.create_future()
            await self._waiter
        response = self._shared.next_chunk(self._call)
        if response and self._call.streams:
            response.parameters = {**(response.parameters or {}), **chunk_notes(self._shared.info)}
        return response

    def close(self) -> None:
        self._shared.cancel(self._call)
        if self._waiter:
            self._waiter.cancel()

    def _notify(self) -> None:
        """The model's thread calls this."""
        with suppress(RuntimeError):  # the pipeline's loop has closed
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
