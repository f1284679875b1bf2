"""The sessions of one model's name, over all its versions and loads. Each one's requests run one at a time."""

import asyncio
import math
import time
from functools import partial
from typing import TYPE_CHECKING

from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error, show
from v2serve.envelopes.messages import Head
from v2serve.envelopes.sessions import (
    FAILED_IN_FORWARD,
    MAX_REMEMBERED,
    Ending,
    Mark,
    Session,
    SessionTable,
    as_headers,
    with_farewell,
)
from v2serve.server.inflating import scanned
from v2serve.server.ipc.messages import Done, Failed
from v2serve.server.pool.backend import deadline_passed, queue_full
from v2serve.server.pool.ticket import Ticket

from .marks import GRPC_CODECS, mark_in_body, mark_in_headers, usual_mark
from .scheduling import whole_body

if TYPE_CHECKING:
    from .instance import Instance
    from .model import Model

Key = tuple[bytes, str]
"""The key of the caller that began a session, and the session's id."""

_SWEEP_SECONDS = 0.5


class ModelSessions:
    def __init__(self, name: str) -> None:
        self.is_used = False
        """Whether any load of the model has kept sessions. Until then, requests do not come here."""
        self.table: SessionTable[Instance] = SessionTable(lambda session: session.home.pool.forget(session))
        self.waiting = 0
        """How many requests wait for an earlier one of their session."""
        self._name = name
        self._lines: dict[Key, dict[Ticket, asyncio.Future[None] | None]] = {}
        """Each session's requests, in order. The first has its turn, and each of the others waits for its future."""
        self._owners: dict[str, bytes] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, ticket: Ticket, model: "Model") -> Done | Failed:
        """A gRPC request is in line before this first suspends, so the requests of a stream keep their order."""
        mark = ticket.mark or usual_mark(ticket) or await self._find_mark(ticket, model.loaded())
        if mark is None:
            return await (await model.opened(ticket.arrived_at, ticket.deadline)).run(ticket)
        key = (ticket.caller_key, mark.id)
        try:
            if key in self._lines:
                await self._wait_for_turn(key, ticket, model.loaded())
            else:
                self._lines[key] = {ticket: None}
            session = self.table.open.get(key)
            if session is None or mark.starts or ticket.version or not session.resume(time.monotonic()):
                # While a model is drained, its open sessions go on, and only new ones wait.
                if session is None or mark.starts or session.home is not model.instance:
                    await model.opened(ticket.arrived_at, ticket.deadline)
                session = self._enter(key, mark, ticket, model)
                if session is None:
                    return await model.loaded().run(ticket)
            ticket.session, instance = session, session.home
            if instance.pool.info.is_stock:
                ticket.headers |= as_headers(mark, instance.plan.sequence_headers)
                if instance.pool.info.is_continuous:  # as in TorchServe, a later request may steer an open stream
                    ticket.on_stream = partial(self._leave_line, key, ticket)
            try:
                reply = await instance.run(ticket)
                if ticket.make_room and type(reply) is Done:  # a reply that cannot be sent is a failure too
                    ticket.make_room(len(reply.body), ticket.limits.queue_bytes)
                    ticket.make_room = None
            except V2Error as error:
                reply = Failed.of(ticket.id, error)
            except BaseException:
                self._settle_failure(session, ticket, None)
                raise
            if type(reply) is Done and not ticket.was_cut_short:
                ends = mark.ends or (reply.head is not None and _ends_session(reply.head, instance))
                self.table.answered(session, time.monotonic(), ends)
            else:
                self._settle_failure(session, ticket, reply)
            return reply
        finally:
            self._leave_line(key, ticket)

    def lose_all(self, instance: "Instance", cause: str) -> None:
        for session in list(self.table.open.values()):
            if session.home is instance:
                self.table.close(session, Ending.LOST, cause)

    async def _find_mark(self, ticket: Ticket, instance: "Instance") -> Mark | None:
        """Returns None for a request that needs no session, as when only an earlier load keeps any."""
        info = instance.pool.info
        if ticket.codec == "describe" or not (info.sessions or self.table.open):
            return None
        try:
            mark = mark_in_headers(ticket.headers, instance.plan.sequence_headers) if info.is_stock else None
            if mark:
                return mark
            body, read = await whole_body(ticket), partial(mark_in_body, ticket)
            # A protobuf's tensors are stepped over, so reading it at once costs little.
            return read(body) if ticket.codec in GRPC_CODECS else await scanned(read, body)
        except InvalidRequest:
            if info.sessions:
                raise
            return None

    async def _wait_for_turn(self, key: Key, ticket: Ticket, instance: "Instance") -> None:
        line, plan = self._lines[key], instance.plan
        if len(line) > (plan.session_limits.most_waiting or math.inf):
            raise V2Error(
                Kind.UNAVAILABLE,
                f"session {show(key[1])} has its limit of {len(line) - 1} waiting requests (maxSequenceJobQueueSize): "
                "wait for a reply, and send this one again",
            )
        if self.waiting >= plan.queue_size:
            raise queue_full(self._name)
        line[ticket] = turn = asyncio.get_running_loop().create_future()
        ticket.queued_at = time.monotonic()
        deadline = min(ticket.deadline, ticket.arrived_at + (plan.deadline or math.inf))
        self.waiting += 1
        try:
            async with asyncio.timeout(deadline - ticket.queued_at if deadline < math.inf else None):
                await turn
        except TimeoutError:
            raise deadline_passed() from None
        finally:
            self.waiting -= 1

    def _leave_line(self, key: Key, ticket: Ticket) -> None:
        if key not in self._lines:
            return
        line = self._lines[key]
        line.pop(ticket, None)
        if not line:
            del self._lines[key]
            return
        turn = next(iter(line.values()))
        if turn and not turn.done():
            turn.set_result(None)

    def _enter(self, key: Key, mark: Mark, ticket: Ticket, model: "Model") -> "Session[Instance] | None":
        """Returns None for a new session of a model that no longer keeps any. Its worker words that refusal."""
        instance, table, now = model.loaded(), self.table, time.monotonic()
        info, plan = instance.pool.info, instance.plan
        if not (info.sessions or table.knows(key)):
            return None
        if info.is_stock and key[0]:
            self._claim(*key)
        if not table.is_start(key, mark, info.is_stock):
            session = table.enter(key, mark, now)
            if ticket.version and session.home.version != model.version:
                table.refused(session, now)
                raise InvalidRequest(f"session {show(mark.id)} is open on version {session.home.version} of the model")
            return session
        if not info.sessions:
            return None
        limits = plan.session_limits
        if info.is_stock:
            limits = limits.for_stock_handler(plan.batch_size * len(plan.gpu_ids))
        self._timer = self._timer or asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        return table.start(key, mark, now, instance, limits)

    def _claim(self, caller_key: bytes, session_id: str) -> None:
        """A stock handler keeps its states by id alone, even after their end, so two keys must never share an id."""
        owners = self._owners
        if owners.get(session_id, caller_key) != caller_key:
            raise V2Error(Kind.FORBIDDEN, f"session {show(session_id)} belongs to another key: use another id")
        owners.pop(session_id, None)
        owners[session_id] = caller_key
        if len(owners) > MAX_REMEMBERED:
            del owners[next(iter(owners))]

    def _settle_failure(self, session: "Session[Instance]", ticket: Ticket, reply: Done | Failed | None) -> None:
        """Once a worker has had the request, only its word that no forward held it keeps the session open."""
        if not ticket.was_sent or (isinstance(reply, Failed) and reply.left_state_alone):
            self.table.refused(session, time.monotonic())
        elif isinstance(reply, Failed):
            reply.message = with_farewell(reply.message, self.table.failed(session, FAILED_IN_FORWARD))
        else:
            self.table.failed(session, "the caller of one of its requests left while its worker had that request")

    def _sweep(self) -> None:
        now = time.monotonic()
        self.table.expire_all_due(now)
        if self.waiting:
            self._refuse_behind_streams(now)
        self._timer = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep) if self.table.open else None

    def _refuse_behind_streams(self, now: float) -> None:
        """A stream may never end, so the requests behind one do not wait for ever."""
        for (_, session_id), line in self._lines.items():
            first = next(iter(line))
            if not (first.is_stream and first.session):
                continue
            seconds = first.session.home.pool.max_wait
            for ticket, turn in line.items():
                if turn and not turn.done() and now - max(ticket.queued_at, first.queued_at) >= seconds:
                    cause = f"a stream of session {show(session_id)} is still open"
                    problem = f"the request could not run for {seconds} s (batching.max_wait), as {cause}"
                    turn.set_exception(V2Error(Kind.UNAVAILABLE, problem))


def _ends_session(head: Head, instance: "Instance") -> bool:
    """With `continuousBatching`, a stock handler ends a session by setting a header."""
    _, headers = head
    return instance.pool.info.is_continuous and instance.plan.sequence_headers[-1] in headers
