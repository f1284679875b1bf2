"""One version of a model as the front sees it, and the one way in which a request reaches it."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import ModelInfo
from v2serve.server.ipc.messages import CANCELLED, Done, Failed
from v2serve.server.limits import ALWAYS_ADMITTED, Allowance, Claim
from v2serve.server.observe.meters import ModelMetrics
from v2serve.server.pool.backend import ModelPlan, queue_full
from v2serve.server.pool.ticket import Ticket

from .instance import Instance
from .sessions import ModelSessions
from .store import Source


@dataclass(eq=False)
class Model:
    name: str
    version: str
    _metrics: ModelMetrics
    source: Source
    sessions: ModelSessions
    find: "Callable[[str, str], Model]"
    """Finds another model of the server by its name and version, or raises V2Error."""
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
    is_unknown: bool = False
    """Whether it may never have loaded. A route then awaits `learn`, before it asks what kind of handler this is."""
    _learning: int = 0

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
            if self.is_unknown:
                await self._learn(ticket.arrived_at, ticket.deadline)
            if self.sessions.is_used:
                reply = await self.sessions.run(ticket, self)
            else:
                instance = self.loaded()
                if instance.is_closed:
                    instance = await self.opened(ticket.arrived_at, ticket.deadline)
                reply = await instance.run(ticket)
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

    async def opened(self, arrived_at: float, deadline: float) -> Instance:
        """Returns an instance that takes requests, once it has been loaded on demand. Use it before the next await."""
        instance = self.loaded()
        while instance.is_closed:
            await instance.wait_until_open(self.name, min(deadline, arrived_at + (instance.plan.deadline or math.inf)))
            instance = self.loaded()
        return instance

    async def learn(self, timeout: float | None = None) -> None:
        """Loads the model if it has never loaded. A failure counts as that of a request."""
        started = time.monotonic()
        try:
            await self._learn(started, math.inf if timeout is None else started + timeout)
        except V2Error as error:
            self._metrics.count_request((error.kind.http, "", time.monotonic() - started, 0.0, 0))
            raise

    async def _learn(self, arrived_at: float, deadline: float) -> None:
        self._learning += 1
        try:
            if self.instance and not self.instance.has_info:
                await self.opened(arrived_at, deadline)
            else:  # Earlier callers have been woken, and must go on first: a session's requests keep their order.
                await asyncio.sleep(0)
        finally:
            self._learning -= 1
        self.is_unknown = self._learning > 0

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
        """A model that loads on demand is ready. A pipeline is ready when its models are."""
        return self.instance is not None and not self.reason

    @property
    def info(self) -> ModelInfo | None:
        """What it said of itself at its last load."""
        return self.instance.pool.info if self.instance and self.instance.has_info else None

    @property
    def handler(self) -> str:
        return self.instance.handler if self.instance else ""

    @property
    def is_stock(self) -> bool:
        return self.instance is not None and self.instance.pool.info.is_stock

    @property
    def keeps_sessions(self) -> bool:
        """Whether its workers do, or those of an earlier load still have some open."""
        return bool(self.instance and self.instance.pool.info.sessions) or bool(self.sessions.table.open)

    @property
    def workers(self) -> int:
        """How many it has, or will have once a request has loaded it."""
        return len(self.instance.pool.workers or self.instance.plan.gpu_ids) if self.instance else 0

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
        return self._reason(())

    def _reason(self, callers: "tuple[Model, ...]") -> str:
        instance = self.instance
        if instance is None:
            return "it is loading" if self.loading else self.failure or "it is not loaded"
        if self in callers:
            return f"the pipelines call each other in a cycle: {' -> '.join(model.name for model in (*callers, self))}"
        if not instance.pool.ready:
            return "its workers are restarting"
        for name in instance.pool.info.uses:
            try:
                reason = self.find(*name_and_version(name))._reason((*callers, self))
            except V2Error as error:
                reason = error.message
            if reason:
                return f"it uses {name!r}, which is not ready: {reason}"
        return instance.problem


def name_and_version(used: str) -> tuple[str, str]:
    """Reads one of a pipeline's `uses`."""
    name, _, version = used.partition("/")
    return name, version


def _trace_stages(ticket: Ticket, reply: Done | Failed | None) -> None:
    spans = [("queue", ticket.queued_at, ticket.queued_at + ticket.waited)]
    if reply and reply.spans:
        spans += reply.spans
    assert ticket.request_id.trace is not None
    ticket.request_id.trace.add(spans, ticket.request_id.id)
