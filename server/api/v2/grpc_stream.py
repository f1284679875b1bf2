"""Triton's ModelStreamInfer: many requests on one call, each with one reply or a stream of them."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.codecs.v2.protobuf import encode_stream_error, read_head
from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import Buffer
from v2serve.server.api import handler_headers
from v2serve.server.api.tickets import ticket_for_body
from v2serve.server.inflating import joined
from v2serve.server.ipc.messages import ReplyChunk
from v2serve.server.limits import SizeLimits
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.pool.backend import deadline_passed
from v2serve.server.pool.relay import PAUSE_BYTES, Outlet
from v2serve.server.pool.ticket import Ticket
from v2serve.server.transport.grpc_calls import Call

# These limits are for one call. What the client sends beyond them waits, and its flow-control window closes.
MAX_OPEN_REQUESTS = 256
_MAX_OPEN_BYTES = 64 << 20


Answer = Callable[[Buffer, Outlet], Awaitable[bytes]]
"""Answers one request of a call, whose chunks go to the outlet. Returns its last message, which may be empty."""


async def stream_infer(repository: Repository, call: Call) -> None:
    await answer_each(call, partial(_infer, repository, call))


async def answer_each(call: Call, answer: Answer) -> None:
    """The requests reach their models in the order in which they came."""
    try:
        async with asyncio.timeout(call.timeout), asyncio.TaskGroup() as tasks:
            await _take_requests(call, answer, tasks)
    except TimeoutError:
        raise deadline_passed() from None
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _take_requests(call: Call, answer: Answer, tasks: asyncio.TaskGroup) -> None:
    sizes: dict[asyncio.Task[None], int] = {}
    most_bytes, before = min(_MAX_OPEN_BYTES, call.limits.queue_bytes // 2), None
    while (pieces := await call.receive()) is not None:
        call.check()
        call.owed += 1
        request = _Request(call, before)
        body = await joined(pieces)  # here, or a small request could pass a large one
        task = tasks.create_task(request.answer(answer, body))
        sizes[task] = len(body)
        task.add_done_callback(sizes.pop)
        before = request
        del pieces, body
        await asyncio.sleep(0)  # thousands may have come in one read
        while len(sizes) >= MAX_OPEN_REQUESTS or sum(sizes.values()) > most_bytes:
            await asyncio.wait(list(sizes), return_when=asyncio.FIRST_COMPLETED)
        while call.unsent_bytes > PAUSE_BYTES:
            await asyncio.sleep(0.005)


class _Request:
    """As in Triton, replies that come whole keep the order of their requests, which clients with no ids rely on."""

    def __init__(self, call: Call, before: "_Request | None") -> None:
        self._has_begun = asyncio.Event()
        self._streams = False
        self._call = call
        while before and before._has_begun.is_set():
            before = before._before
        self._before: _Request | None = before

    @property
    def unsent_bytes(self) -> int:
        return self._call.unsent_bytes

    def send(self, chunk: ReplyChunk) -> None:
        self._streams = True
        self._has_begun.set()
        self._call.send(chunk.body)

    async def answer(self, answer: Answer, body: Buffer) -> None:
        call, last, failure = self._call, b"", None
        try:
            last = await answer(body, self)
        except V2Error as error:
            failure = error
        while self._before and not self._streams:
            await self._before._has_begun.wait()
            self._before = self._before._before  # a stream that has begun says nothing of those before it
        if failure:
            raise failure
        if last:
            call.send(last)
        self._has_begun.set()
        call.settle()


def ticket_in_stream(
    call: Call, body: Buffer, model: Model, limits: SizeLimits, codec: str, version: str, outlet: Outlet
) -> Ticket:
    """Each request has its time and its id. The deadline is the whole call's, and `answer_each` keeps it."""
    ticket = ticket_for_body(call, body, limits, codec, handler_headers.on_grpc(model, call), version, outlet)
    ticket.arrived_at, ticket.deadline = time.monotonic(), math.inf
    ticket.request_id = RequestId(call.request_id.id.encode() if call.request_id.is_given else None)
    ticket.request_id.trace = call.request_id.trace
    return ticket


async def _infer(repository: Repository, call: Call, body: Buffer, outlet: Outlet) -> bytes:
    head: Any = None
    try:
        head = read_head([body], repository.limits.of_a_request)
        model = repository.find(head.model_name, head.model_version)
        if model.is_unknown:
            await model.learn()
        ticket = ticket_in_stream(call, body, model, repository.limits, "grpc_stream", head.model_version, outlet)
        return (await model.submit(ticket)).body
    except V2Error as error:
        if call.metadata.get("triton_grpc_error") == "true":  # the error then ends the call
            raise V2Error(error.kind, error.message) from None
        return encode_stream_error(head, error.message)
