"""The one way to a model, for every API: it holds the bytes to the limits, sets the deadline and counts the outcome."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Buffer, Reply
from v2serve.server.ipc.messages import CANCELLED
from v2serve.server.pool.backend import Payload, Runner, deadline_passed, queue_full
from v2serve.server.transport.connections import Connection
from v2serve.server.transport.limits import Claim, SizeLimits

from .model import Model
from .relay import Outlet, Relay
from .scheduling import schedule


class Incoming(Protocol):
    """A request whose body may still be arriving."""

    @property
    def arrived_at(self) -> float: ...

    @property
    def connection(self) -> Connection: ...

    @property
    def tag(self) -> RequestId: ...

    @property
    def timeout(self) -> float | None:
        """In seconds from its arrival."""

    async def read(self, limit: int, hold: Callable[[int], None]) -> tuple[list[Buffer], int]:
        """Its pieces, and their size once inflated. `hold` is told the size so far, and may refuse it."""


@dataclass(slots=True)
class Arrived:
    """A request that had to be read before its model was known."""

    pieces: list[Buffer]
    arrived_at: float
    timeout: float | None
    connection: Connection
    tag: RequestId

    async def read(self, limit: int, hold: Callable[[int], None]) -> tuple[list[Buffer], int]:
        hold(size := sum(map(len, self.pieces)))
        return self.pieces, size


async def admit(
    model: Model,
    limits: SizeLimits,
    codec: str,
    request: Incoming,
    headers: dict[str, str],
    outlet: Outlet | None = None,
    version: str = "",
) -> Reply:
    """`codec` names the worker's way to read the body. Raises V2Error where no worker answered.

    If the request streams, its chunks go to `outlet`, and the reply is what follows them. `version` is as asked for.
    """
    relay = None if outlet is None else Relay(outlet, request.tag, request.connection, limits.queue_bytes)
    metrics, status, payload, reply = model.metrics, 500, None, None
    connection, tag = request.connection, request.tag
    tag.model = model.name
    is_traced = tag.trace is not None and tag.trace.begin(model.name, model.version, request.arrived_at)

    def when_full(size: int, lacking: int) -> None:
        if not model.loaded().runner.displace(id(connection), size, lacking):
            raise queue_full(model.name)

    claim = Claim(model.allowance, limits, when_full)
    metrics.in_flight += 1
    try:
        model.loaded()  # one that cannot answer refuses before the upload
        if connection.port.crowd.is_over_limit:  # the last few are for probes
            raise V2Error(Kind.UNAVAILABLE, "the server has too many connections (--max-connections): try again later")
        timeout = request.timeout
        pieces, size = await request.read(limits.request_bytes, claim.hold)
        if version and model.successor:
            raise V2Error(Kind.NOT_FOUND, f"version {model.version} of model {model.name!r} has just been unloaded")
        instance = model.loaded()
        if instance.plan.deadline is not None:
            timeout = instance.plan.deadline if timeout is None else min(timeout, instance.plan.deadline)
        deadline = None if timeout is None else request.arrived_at + timeout
        payload = Payload(pieces, size, codec, headers, deadline, id(connection), request.arrived_at, relay, tag)
        payload.is_traced = is_traced
        instance.calls += 1
        try:
            if instance.plan.priority_levels or instance.plan.takes_timeout:
                await schedule(payload, instance.plan, limits.of_a_request)
            reply = await (
                instance.runner.call(payload) if timeout is None else _call_in_time(instance.runner, payload)
            )
        finally:
            instance.calls -= 1
        connection.port.crowd.make_room(connection, len(reply.body), limits.queue_bytes)
        # TorchServe's APIs call a handler's failure a 503.
        status = 500 if reply.is_refusal and reply.head and reply.status >= 500 else reply.status
        if reply.request_id:
            tag.id = reply.request_id
        return reply
    except V2Error as error:
        status = error.kind.http
        raise
    except (asyncio.CancelledError, ConnectionError):
        status = CANCELLED
        raise
    finally:
        claim.release()
        if relay:
            relay.close()
        metrics.in_flight -= 1
        waited, rows = payload.waited if payload else 0, reply.rows if reply else 0
        metrics.count_request(status, time.monotonic() - request.arrived_at, waited, version, rows)
        if is_traced and payload and payload.left_queue_at:
            queue = ("queue", payload.left_queue_at - waited, payload.left_queue_at)
            tag.trace.add([queue, *(reply.spans if reply else ())], tag)


async def _call_in_time(runner: Runner, payload: Payload) -> Reply:
    if (left := (payload.deadline or 0) - time.monotonic()) <= 0:
        raise deadline_passed()
    try:
        async with asyncio.timeout(left):
            return await runner.call(payload)
    except TimeoutError:
        raise deadline_passed() from None
