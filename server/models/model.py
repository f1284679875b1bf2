"""One version of a model as the front sees it, and the one way in which a request reaches it."""

import asyncio
import math
import shutil
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from v2serve.envelopes.errors import Kind, V2Error
from v2serve.server.ipc.messages import CANCELLED, Done, Failed
from v2serve.server.limits import ALWAYS_ADMITTED, Allowance, Claim
from v2serve.server.observe.meters import ModelMetrics
from v2serve.server.pool.backend import ModelPlan, Pool, queue_full
from v2serve.server.pool.ticket import Ticket

from .scheduling import run_scheduled
from .sessions import ModelSessions
from .store import Source


@dataclass(eq=False)
class Instance:
    """The result of one load. A reload makes a new one, and retires the old."""

    pool: Pool
    plan: ModelPlan
    scratch: Path
    open_requests: int = 0
    version: str = ""

    async def run(self, ticket: Ticket) -> Done | Failed:
        self.open_requests += 1
        try:
            if ticket.deadline < math.inf or self.plan.is_scheduled:
                return await run_scheduled(ticket, self.pool, self.plan)
            self.pool.submit(ticket)
            return await ticket.future
        except asyncio.CancelledError:
            self.pool.cancel(ticket)
            raise
        finally:
            self.open_requests -= 1

    async def retire(self, cause: str) -> None:
        """Ends the workers once they have answered their requests. Streams that outlast the grace are told `cause`."""
        grace_ends_at = time.monotonic() + self.plan.stream_grace
        try:
            while self.open_requests or (self.pool.has_lasting_work and time.monotonic() < grace_ends_at):
                if time.monotonic() >= grace_ends_at:
                    self.pool.end_lasting_work(cause)
                await asyncio.sleep(0.02)
            self.pool.end_lasting_work(cause)  # sessions that have no open request
        finally:
            await self.pool.close()
        await asyncio.to_thread(shutil.rmtree, self.scratch, ignore_errors=True)


@dataclass(eq=False)
class Model:
    name: str
    version: str
    _metrics: ModelMetrics
    source: Source
    sessions: ModelSessions
    instance: Instance | None = None
    plan: ModelPlan | None = None
    """The plan of its last load, which may have had no workers."""
    is_parked: bool = False
    """Whether it was asked to have no workers."""
    successor: "Model | None" = None
    """Is set when a load leaves this version out. A request that is still arriving, and named none, goes there."""
    loading: bool = True
    failure: str = ""
    allowance: Allowance = field(default_factory=Allowance)
    """The bytes that its large requests hold."""

    async def submit(self, ticket: Ticket) -> Done:
        """Runs a request within the limits, counts its outcome, and returns its reply or raises V2Error.

        A stream's chunks go to the ticket's outlet, and the reply is what follows them. Cancel it if the caller leaves.
        """
        metrics = self._metrics
        request_id = ticket.request_id
        request_id.model = self.name
        if request_id.trace:
            ticket.is_traced = request_id.trace.begin(self.name, self.version, ticket.arrived_at)
        status, rows = 500, 0
        claim = reply = None
        metrics.in_flight += 1
        try:
            if ticket.receive or ticket.size > ALWAYS_ADMITTED:
                claim = Claim(self.allowance, ticket.limits, partial(self._free_bytes, ticket.caller))
                await self._admit(ticket, claim)
            if self.sessions.is_used:
                reply = await self.sessions.run(ticket, self)
            else:
                reply = await self.loaded().run(ticket)
            if reply.request_id:
                request_id.id = reply.request_id
            if isinstance(reply, Failed):
                raise reply.error()
            if ticket.make_room:
                ticket.make_room(len(reply.body), ticket.limits.queue_bytes)
            status, rows = reply.status, reply.rows
            return reply
        except V2Error as error:
            status = error.kind.http
            raise
        except (asyncio.CancelledError, ConnectionError):
            status = CANCELLED
            raise
        finally:
            if claim:
                claim.release()
            if ticket.relay:
                ticket.relay.close()
            metrics.in_flight -= 1
            metrics.count_request((status, ticket.version, time.monotonic() - ticket.arrived_at, ticket.waited, rows))
            if ticket.is_traced and ticket.waited:
                _trace_stages(ticket, reply)

    async def _admit(self, ticket: Ticket, claim: Claim) -> None:
        """Counts a large body against the allowance, and waits for it if it is still arriving."""
        self.loaded()  # a model that cannot answer refuses before the upload
        if ticket.receive:
            await ticket.receive(ticket, claim.hold)
        else:
            claim.hold(ticket.size)
        if ticket.version and self.successor:
            raise V2Error(Kind.NOT_FOUND, f"version {self.version} of model {self.name!r} has just been unloaded")

    def _free_bytes(self, caller: int, size: int, lacking: int) -> None:
        if not self.loaded().pool.displace(caller, size, lacking):
            raise queue_full(self.name)

    def loaded(self) -> Instance:
        if self.successor:
            return self.successor.loaded()
        if self.instance is None:
            raise V2Error(Kind.UNAVAILABLE, f"model {self.name!r} is not ready: {self.reason}")
        return self.instance

    @property
    def metrics(self) -> ModelMetrics:
        """The metrics, with every request so far summed up."""
        self._metrics.sum_up()
        return self._metrics

    @property
    def ready(self) -> bool:
        return self.instance is not None and self.instance.pool.ready

    @property
    def is_stock(self) -> bool:
        return self.instance is not None and self.instance.pool.info.is_stock

    @property
    def keeps_sessions(self) -> bool:
        """Whether its workers do, or those of an earlier load still have some open."""
        return bool(self.instance and self.instance.pool.info.sessions) or bool(self.sessions.table.open)

    @property
    def workers(self) -> int:
        return len(self.instance.pool.workers) if self.instance else 0

    @property
    def processes(self) -> dict[tuple[int, str], int]:
        """How many processes it has, by worker and role."""
        if self.instance is None:
            return {}
        counts = {"runner": 1, "feeders": self.instance.plan.feeders}
        return {(worker.slot, role): n for worker in self.instance.pool.workers for role, n in counts.items() if n}

    @property
    def url(self) -> str:
        return self.source.path.name

    @property
    def reason(self) -> str:
        """Why the model is not ready."""
        if self.instance is None:
            return "it is loading" if self.loading else self.failure
        return "" if self.ready else "its workers are restarting"


def _trace_stages(ticket: Ticket, reply: Done | Failed | None) -> None:
    spans = [("queue", ticket.queued_at, ticket.queued_at + ticket.waited)]
    if reply and reply.spans:
        spans += reply.spans
    assert ticket.request_id.trace is not None
    ticket.request_id.trace.add(spans, ticket.request_id.id)
