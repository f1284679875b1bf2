"""Triton's ModelStreamInfer: many requests on one call, each with one reply or a stream of them."""

import asyncio
import math
import time
from typing import Any

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.codecs.v2.protobuf import encode_stream_error, read_head
from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import Buffer
from v2serve.server.api import handler_headers
from v2serve.server.api.tickets import ticket_for_body
from v2serve.server.inflating import joined
from v2serve.server.ipc.messages import ReplyChunk
from v2serve.server.models.repository import Repository
from v2serve.server.pool.backend import deadline_passed
from v2serve.server.pool.relay import PAUSE_BYTES
from v2serve.server.transport.grpc_calls import Call

# These limits are for one call. What the client sends beyond them waits, and its flow-control window closes.
MAX_OPEN_REQUESTS = 256
_MAX_OPEN_BYTES = 64 << 20


async def stream_infer(repository: Repository, call: Call) -> None:
    try:
        async with asyncio.timeout(call.timeout), asyncio.TaskGroup() as tasks:
            await _take_requests(repository, call, tasks)
    except TimeoutError:
        raise deadline_passed() from None
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _take_requests(repository: Repository, call: Call, tasks: asyncio.TaskGroup) -> None:
    sizes: dict[asyncio.Task[None], int] = {}
    errors_end_it = call.metadata.get("triton_grpc_error") == "true"
    most_bytes, before = min(_MAX_OPEN_BYTES, call.limits.queue_bytes // 2), None
    while (pieces := await call.receive()) is not None:
        call.check()
        call.owed += 1
        request = _Request(call, before)
        task = tasks.create_task(request.answer(repository, pieces, errors_end_it))
        sizes[task] = sum(map(len, pieces))
        task.add_done_callback(sizes.pop)
        before = request
        del pieces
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

    async def answer(self, repository: Repository, pieces: list[Buffer], errors_end_it: bool) -> None:
        call, failure = self._call, None
        head: Any = None
        try:
            body = await joined(pieces)
            pieces.clear()
            head = read_head([body], repository.limits.of_a_request)
            model = repository.find(head.model_name, head.model_version)
            headers = handler_headers.on_grpc(model, call)
            ticket = ticket_for_body(call, body, repository.limits, "grpc_stream", headers, head.model_version, self)
            # Each request has its time and its id. The deadline is the whole call's, and `stream_infer` keeps it.
            ticket.arrived_at, ticket.deadline = time.monotonic(), math.inf
            ticket.request_id = RequestId(call.request_id.id.encode() if call.request_id.is_given else None)
            ticket.request_id.trace = call.request_id.trace
            last = (await model.submit(ticket)).body
        except V2Error as error:
            last, failure = encode_stream_error(head, error.message), V2Error(error.kind, error.message)
        while self._before and not self._streams:
            await self._before._has_begun.wait()
            self._before = self._before._before  # a stream that has begun says nothing of those before it
        if failure and errors_end_it:
            raise failure
        if last:
            call.send(last)
        self._has_begun.set()
        call.settle()
