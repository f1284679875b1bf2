"""The loop that takes requests from the front and answers them: in each feeder, or in a worker that has none."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from v2serve.common.shared_memory import Reader
from v2serve.envelopes.codecs import codec_named
from v2serve.envelopes.envelope import EnvelopeStages, own_id
from v2serve.envelopes.isolation import HANDLER_FAULTS
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import Exchange, Head, Span
from v2serve.server.logs import Current

from .channel import Channel
from .culprits import Culprits, digest_without_id, exact_digest, known_culprit
from .messages import CANCELLED, Cancel, Chunk, Credit, Digests, Done, Message, Pause, Refuse, Released, Submit, Threads
from .report import Report, recorded

# Between two stages it looks for cancellations, if this long has passed since it last did.
_LISTEN_SECONDS = 0.002
_MAX_GATHERED_BYTES = 256 << 10


@dataclass(slots=True, eq=False)
class Held(Exchange):
    id: int = 0
    size: int = 0
    own_id: str = ""
    job: Any = None
    on_trial: bool = False
    arrived_at: float = 0.0
    chunked_at: float = 0.0
    spans: list[Span] | None = None
    """Kept only if it is traced."""


class Work(Protocol):
    """What happens to a request between its decoding and its encoding."""

    runs_elsewhere: bool
    """The forwards do, so each request should go as soon as it is prepared."""

    chunked: list[Held]
    """Those whose job has taken a chunk, once for each. The desk empties it."""

    @property
    def room(self) -> int:
        """How many requests it should hold."""

    def pause(self, held: Held, paused: bool) -> None: ...

    def add(self, held: Held) -> None: ...

    def drop(self, held: Held) -> bool:
        """False if it is not rid of it yet. A later turn then returns it, with its reply."""

    def turn(self) -> list[Held]:
        """Goes one step on, and returns those that `finish` can take."""

    def finish(self, held: Held) -> None:
        """Sets its result."""

    def listen(self, front: Channel) -> list[Message]:
        """The front's messages. It returns when there are some, or when a turn has something to do."""


class Desk:
    def __init__(
        self, front: Channel, slots: Reader | None, envelope: EnvelopeStages, work: Work, size: int, report: Report
    ) -> None:
        """`size` is the bytes to hold at once."""
        self._front = front
        self._slots = slots
        self._envelope = envelope
        self._work = work
        self._size = size
        self._report = report
        self._arrived: dict[int, Submit] = {}
        self._held: dict[int, Held] = {}
        self._decoded: deque[Held] = deque()
        self._ended: deque[Held] = deque()
        self._paused: set[int] = set()
        self._outbox: list[Message] = []
        self._seen = 0
        self._asked: Credit | None = None
        self._heard_at = self._turned_at = 0.0
        self._culprits = Culprits()
        active_limits.set(envelope.limits)
        envelope.send_chunks_by(self._send_at_once)

    def serve(self) -> None:
        """Until the front goes. Each stage is a call of its own, so that no view of a body outlives its request."""
        work = self._work
        while True:
            self._tell()
            self._hear(self._front.receive(wait=False) if self._is_taking_in else work.listen(self._front))
            # A stage at a time: taking each request through both in turn costs a third more, in cache misses.
            if self._arrived and not self._decoded:
                self._decode_some()
            if self._decoded:
                self._prepare_some()
            if not self._is_taking_in or work.runs_elsewhere:
                self._listen_if_due()
                self._ended += work.turn()
                self._turned_at = time.perf_counter()
                if work.chunked:
                    self._pass_chunks_on()
                while self._ended:
                    self._listen_if_due()
                    self._answer_some()

    @property
    def _is_taking_in(self) -> bool:
        return bool(self._arrived or self._decoded)

    def _hear(self, messages: list[Message]) -> None:
        self._heard_at = time.perf_counter()
        if not (self._held or self._arrived):
            self._report.rest()
        for message in messages:
            if type(message) is Submit:
                self._seen += 1
                self._arrived[message.id] = message
            elif type(message) is Cancel:
                self._cancel(message.id)
            elif type(message) is Pause and message.id in self._held:
                self._pause(self._held[message.id], message.paused)
            elif type(message) is Refuse:
                self._culprits = Culprits(*message)
            elif type(message) is Threads:
                torch.set_num_threads(message.each)

    def _listen_if_due(self) -> None:
        if time.perf_counter() - self._heard_at > _LISTEN_SECONDS:
            self._hear(self._front.receive(wait=False))
            if self._report.is_due:
                self._tell(asks=False)

    def _pause(self, held: Held, paused: bool) -> None:
        """Paused streams make room for others, so only a window of them may wait. The front cuts off the rest."""
        self._paused = {number for number in self._paused if number in self._held and number != held.id}
        if paused := paused and len(self._paused) < self._work.room:
            self._paused.add(held.id)
        self._work.pause(held, paused)

    def _pass_chunks_on(self) -> None:
        chunked, self._work.chunked = self._work.chunked, []
        stats, now = self._report.stats, time.monotonic()
        for held in chunked:
            if held.id in self._held and held.reply is None:
                waits = stats.later_chunks if held.chunked_at else stats.first_chunks
                waits.append(now - (held.chunked_at or held.arrived_at))
                held.chunked_at = now
                self._send_chunks(held)
        stats.add_time("encode", time.monotonic() - now)
        if self._ended and self._outbox:  # a large reply would pass them
            self._tell(asks=False)

    def _send_chunks(self, held: Held) -> None:
        job = held.job
        try:
            while job.streams and job.chunks.ready:
                if body := self._envelope.encode_chunk(held, job.chunks.ready.popleft()):
                    self._outbox.append(Chunk(held.id, 200, None, held.own_id, (body,)))
        except HANDLER_FAULTS as error:
            job.error, job.chunks.has_failed = error, True
        if job.chunks.has_failed:
            held.result = job.error
            (held.reply,) = self._envelope.encode([held])
            if self._work.drop(held):
                self._ended.append(held)
        elif held.on_trial and not job.streams:
            self._outbox.append(Chunk(held.id))

    def _send_at_once(self, held: Any, chunk: bytes, status: int, head: Head) -> bool:
        """From within a stock handler's call. Returns whether the caller is still there."""
        self._listen_if_due()
        if held.id in self._held and (chunk or held.on_trial):
            self._front.send([Chunk(held.id, status, head, "", (chunk,))])
        return held.id in self._held

    def _cancel(self, number: int) -> None:
        if submit := self._arrived.pop(number, None):
            self._body_of(submit)  # a slot is released when its view goes
        elif (held := self._held.get(number)) and self._work.drop(held):
            del self._held[number]
        else:
            return
        self._outbox.append(Done(number, CANCELLED))

    def _body_of(self, submit: Submit) -> Any:
        return self._slots.read(submit.slot, submit.size) if self._slots and submit.slot is not None else submit.body[0]

    def _decode_some(self) -> None:
        arrived = self._arrived
        now = started = time.perf_counter()
        while arrived and now - started < _LISTEN_SECONDS:
            submit = arrived.pop(next(iter(arrived)))
            self._held[submit.id] = held = Held(0, submit.headers, submit.codec)
            held.id, held.size, held.on_trial = submit.id, submit.size, submit.on_trial
            held.arrived_at, held.request_id, held.is_id_given = (
                submit.arrived_at,
                submit.request_id,
                submit.is_id_given,
            )
            self._decode(held, submit)
            (self._decoded if held.reply is None else self._ended).append(held)
            before, now = now, time.perf_counter()
            if submit.is_traced:
                held.spans = [("decode", before, now)]
        self._report.stats.add_time("decode", now - started)

    def _prepare_some(self) -> None:
        self._listen_if_due()
        now = started = time.perf_counter()
        while self._decoded and now - started < _LISTEN_SECONDS:
            if (held := self._decoded.popleft()).id in self._held:
                Current.request_id = held.own_id or held.request_id
                self._work.add(held)
                before, now = now, time.perf_counter()
                if held.spans:
                    held.spans.append(("prepare", before, now))
        Current.request_id = ""
        self._report.stats.add_time("prepare", now - started)

    def _decode(self, held: Held, submit: Submit) -> None:
        body, culprits = self._body_of(submit), self._culprits
        if submit.on_trial:
            self._front.send([Digests(held.id, exact := exact_digest(held.codec, held.headers, [body]), None)])
        if not (is_known := culprits.sizes and culprits.has_body(held.codec, held.headers, [body], submit.size)):
            self._envelope.decode(held, body)
            held.own_id = own_id(held)
            is_known = culprits.any_id and held.reply is None and culprits.has_request(held.request, held.headers)
        if is_known:
            held.reply = codec_named(held.codec).refuse(known_culprit())
        elif submit.on_trial and held.reply is None:
            self._front.send([Digests(held.id, exact, digest_without_id(held.request, held.headers), held.own_id)])

    def _answer_some(self) -> None:
        ended, finished = self._ended, []
        now = started = time.perf_counter()
        while ended and now - started < _LISTEN_SECONDS:
            if self._held.pop((held := ended.popleft()).id, None):
                if held.reply is None:
                    Current.request_id = held.own_id or held.request_id
                    self._work.finish(held)
                finished.append(held)
                before, now = now, time.perf_counter()
                if held.spans and held.reply is None:
                    began_at = getattr(held.job, "began_at", 0) or held.spans[-1][2]
                    held.spans += [("forward", began_at, self._turned_at), ("finish", before, now)]
        Current.request_id = ""
        for held, reply in zip(finished, self._envelope.encode(finished), strict=True):
            spans = [*held.spans, ("encode", now, time.perf_counter())] if held.spans else ()
            rows, body = held.job.rows if held.job else 1, (reply.body,)
            done = Done(
                held.id, reply.status, reply.json_length, reply.head, reply.is_refusal, held.own_id, rows, spans, body
            )
            # Each large one is a frame of its own, so that the front never has to hold a window's worth.
            self._front.send([done]) if len(reply.body) > _MAX_GATHERED_BYTES else self._outbox.append(done)
        self._report.stats.add_time("finish", now - started)
        self._report.stats.add_time("encode", time.perf_counter() - now)

    def _tell(self, asks: bool = True) -> None:
        outbox, self._outbox = self._outbox, []
        if outbox or self._report.is_due or ((self._report.stats.forwards or recorded) and not self._held):
            outbox.append(self._report.take(with_metrics=asks))
        if self._slots and (released := self._slots.done_with()):
            outbox.append(Released(released))
        if asks and (not self._is_taking_in or self._work.runs_elsewhere) and (credit := self._credit()) != self._asked:
            self._asked = credit
            outbox.append(credit)
        if outbox:
            self._front.send(outbox)

    def _credit(self) -> Credit:
        sizes = [own.size for waiting in (self._held, self._arrived) for own in waiting.values()]
        # The largest does not count, so that small requests come in between its parts.
        paused = len(self._paused & self._held.keys()) if self._paused else 0
        return Credit(
            self._seen, self._work.room - len(sizes) + paused, self._size - sum(sizes) + max(sizes, default=0)
        )
