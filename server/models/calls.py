"""A pipeline's calls, in the front: each becomes a ticket, and enters its model as any route's request does."""

import asyncio
import logging
import time
from collections import defaultdict

from v2serve.common import shared_memory
from v2serve.common.request_ids import CallId
from v2serve.envelopes.errors import Kind, V2Error, http_status
from v2serve.envelopes.messages import Buffer
from v2serve.server.ipc.messages import (
    CANCELLED,
    NO_BODY,
    Call,
    CallReply,
    CancelCall,
    ChunksRead,
    Done,
    Failed,
    Message,
    ReplyChunk,
    SlotLent,
    WantSlot,
)
from v2serve.server.pool.backend import Deployment
from v2serve.server.pool.dispatch import Consumer
from v2serve.server.pool.ticket import Ticket

from .catalogue import Catalogue
from .model import Model, name_and_version

logger = logging.getLogger("v2serve")


class _ModelCalls:
    """One request's calls to one model."""

    open = 0
    opened_at = 0.0
    unanswered = 0
    """How many have been submitted, and have had neither a reply nor a chunk."""
    answered: asyncio.Event | None = None
    """Exists while other calls wait for one of those."""


class _Parent:
    """A request of the pipeline that has made calls."""

    def __init__(self, ticket: Ticket, pipeline: str) -> None:
        self.ticket = ticket
        self.path: dict[str, Ticket] = {pipeline: ticket}
        """The pipelines that have led here, the outermost first. Each is NAME/VERSION, with its request."""
        if type(ticket.outlet) is _Call:
            self.path = ticket.outlet.parent.path | self.path
        self.calls: set[_Call] = set()
        self.by_model: defaultdict[str, _ModelCalls] = defaultdict(_ModelCalls)

    def note_stream(self) -> None:
        """A request that waits for a stream may never end either."""
        for ticket in self.path.values():
            if not ticket.is_suspect:
                ticket.is_stream = True

    def note_side_effects(self) -> None:
        for ticket in self.path.values():
            ticket.has_side_effects = True


class _Call:
    """One open call. It is also its ticket's outlet."""

    task: asyncio.Task[None]
    unsent_bytes = 0
    """The bytes of chunks that the pipeline has not read."""
    is_unanswered = False

    def __init__(self, router: "CallRouter", consumer: Consumer, message: Call, parent: _Parent) -> None:
        self.consumer = consumer
        self.id = message.id
        self.parent = parent
        self.siblings = parent.by_model[message.model]
        self._router = router

    def send(self, chunk: ReplyChunk) -> None:
        self.count_answered()
        self.unsent_bytes += len(chunk.body)
        self.parent.note_stream()
        self._router.reply(self.consumer, CallReply(self.id, chunk.status, NO_BODY, is_chunk=True), chunk.body)

    def count_answered(self) -> None:
        siblings = self.siblings
        if self.is_unanswered:
            self.is_unanswered = False
            siblings.unanswered -= 1
        if siblings.answered:
            siblings.answered.set()
            siblings.answered = None


class CallRouter:
    """Serves the workers of one pipeline."""

    def __init__(self, catalogue: Catalogue, deployment: Deployment) -> None:
        self._catalogue = catalogue
        self._pipeline = f"{deployment.name}/{deployment.model.version}"
        self._metrics = deployment.metrics
        self._loop = asyncio.get_running_loop()
        self._parents: dict[asyncio.Future[Done | Failed], _Parent] = {}
        """The requests that have made calls, by their tickets' futures."""
        self._calls: dict[tuple[Consumer, int], _Call] = {}
        self._outboxes: dict[Consumer, list[Message]] = {}

    def __call__(self, consumer: Consumer, message: Message) -> None:
        if type(message) is Call:
            self._start(consumer, message)
        elif type(message) is WantSlot:
            self._send(consumer, SlotLent(message.id, _lend(consumer, shared_memory.take(message.size))))
        elif type(message) is CancelCall and (consumer, message.id) in self._calls:
            self._cancel(self._calls[consumer, message.id])
        elif type(message) is ChunksRead and (consumer, message.id) in self._calls:
            self._calls[consumer, message.id].unsent_bytes -= message.size

    def reply(self, consumer: Consumer, reply: CallReply, body: bytes) -> None:
        reply.size = len(body)
        memory = None if reply.is_chunk else shared_memory.take(reply.size)
        if memory is None:
            reply.body = memoryview(body)
        else:
            memory[:] = body
            reply.slot = _lend(consumer, memory)
        self._send(consumer, reply)

    def _start(self, consumer: Consumer, message: Call) -> None:
        ticket = consumer.held.get(message.parent)
        if ticket is None or ticket.future.done():
            self._send(consumer, Failed.of(message.id, V2Error(Kind.UNAVAILABLE, "the caller has left")))
            return
        parent = self._parents.get(ticket.future)
        if parent is None:
            parent = self._parents[ticket.future] = _Parent(ticket, self._pipeline)
            ticket.future.add_done_callback(self._end_parent)
        elif ticket.losses:  # it is being run again, so a worker that died may have left calls open
            for call in [call for call in parent.calls if call.consumer is not consumer]:
                self._cancel(call)
        self._calls[consumer, message.id] = call = _Call(self, consumer, message, parent)
        parent.calls.add(call)
        body = message.body if message.slot is None else consumer.lent[message.slot]
        call.task = self._loop.create_task(
            self._run(call, message.model, _ticket(message, body, call), message.timeout)
        )

    async def _run(self, call: _Call, entry: str, ticket: Ticket, timeout: float | None) -> None:
        siblings, times = call.siblings, self._metrics.calls[entry]
        if not siblings.open:
            siblings.opened_at = ticket.arrived_at
        siblings.open += 1
        status = CANCELLED
        try:
            model = self._catalogue.find(name_and_version(entry)[0], ticket.version)
            if siblings.unanswered:
                model = await self._wait_for_room(siblings, model, ticket)
            called = f"{model.name}/{model.version}"
            if called in call.parent.path:
                raise _cycle([*call.parent.path], called)
            if timeout is not None:
                await model.opened(ticket.arrived_at, ticket.deadline)
                ticket.deadline = min(ticket.deadline, time.monotonic() + timeout)
            info = model.info
            if not (info and info.retry):
                call.parent.note_side_effects()
            call.is_unanswered = True
            siblings.unanswered += 1
            done = await model.submit(ticket)
            status = done.status
            self.reply(call.consumer, CallReply(call.id, done.status, NO_BODY, done.json_length, done.head), done.body)
        except Exception as error:
            times.failed += 1
            if not isinstance(error, V2Error):
                logger.exception("a pipeline's call to %s failed in the front", entry, extra=ticket.request_id.in_log)
                error = V2Error(Kind.INTERNAL, "the server failed; its log has the traceback")
            status = http_status(error)
            self._send(call.consumer, Failed.of(call.id, error))
        finally:
            if ticket.request_id.trace:
                ticket.request_id.trace.end("call", entry, status, ticket.request_id.id)
            self._forget(call)
            call.count_answered()
            now = time.monotonic()
            times.calls += 1
            times.seconds += now - ticket.arrived_at
            times.queue_seconds += ticket.waited
            siblings.open -= 1
            if not siblings.open:
                times.waited_seconds += now - siblings.opened_at

    async def _wait_for_room(self, siblings: _ModelCalls, model: Model, ticket: Ticket) -> Model:
        """A fan-out may fill only half of a model's queue. Beyond that, a request's calls go one at a time.

        A call waits only for another of the same request that is in that queue already, so this cannot deadlock.
        """
        while siblings.unanswered and _is_crowded(model, ticket):
            siblings.answered = siblings.answered or asyncio.Event()
            await siblings.answered.wait()
            model = self._catalogue.find(model.name, ticket.version)
        return model

    def _end_parent(self, future: "asyncio.Future[Done | Failed]") -> None:
        for call in list(self._parents.pop(future).calls):
            self._cancel(call)
            # The run may go on, as when it is on trial, and must not wait for ever.
            self._send(call.consumer, Failed.of(call.id, V2Error(Kind.UNAVAILABLE, "the caller has left")))

    def _cancel(self, call: _Call) -> None:
        self._forget(call)
        call.task.cancel()

    def _forget(self, call: _Call) -> None:
        self._calls.pop((call.consumer, call.id), None)
        call.parent.calls.discard(call)

    def _send(self, consumer: Consumer, message: Message) -> None:
        """The replies to a whole batch go in one write."""
        if not self._outboxes:
            self._loop.call_soon(self._flush)
        self._outboxes.setdefault(consumer, []).append(message)

    def _flush(self) -> None:
        outboxes, self._outboxes = self._outboxes, {}
        for consumer, messages in outboxes.items():
            consumer.send(messages)


def _ticket(message: Call, body: Buffer, call: _Call) -> Ticket:
    """The call takes its turn in the queue as the pipeline's caller, and has that caller's key and deadline."""
    parent = call.parent.ticket
    return Ticket(
        message.codec,
        message.headers,
        [body],
        message.size,
        parent.limits,
        CallId(parent.request_id, message.request_id),
        time.monotonic(),
        parent.caller,
        name_and_version(message.model)[1],
        call,
        caller_key=parent.caller_key,
        deadline=parent.deadline,
        on_stream=call.parent.note_stream,  # chunks that are joined never reach the outlet
    )


def _cycle(callers: list[str], called: str) -> V2Error:
    cycle = " -> ".join(name_and_version(each)[0] for each in (*callers[callers.index(called) :], called))
    return V2Error(Kind.INTERNAL, f"pipelines cannot call each other in a cycle: {cycle}")


def _is_crowded(model: Model, ticket: Ticket) -> bool:
    if model.instance is None:
        return True
    has_many = 2 * (model.instance.pool.queued + len(model.instance.waiters)) >= model.instance.plan.queue_size
    return has_many or 2 * (model.allowance.held + ticket.size) > ticket.limits.queue_bytes


def _lend(consumer: Consumer, memory: memoryview | None) -> int | None:
    """The slot is not used again until the worker has released it, or has ended."""
    if memory is None:
        return None
    slot = shared_memory.Slots.number_of(memory)
    consumer.lent[slot] = memory
    return slot
