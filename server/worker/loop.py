"""The loop that takes requests from the front, drives an engine and sends the replies back.

It runs in each feeder, or in a worker that has none.
"""

import time
from collections.abc import Callable

from v2serve.common.shared_memory import Reader
from v2serve.envelopes.codecs import Served
from v2serve.envelopes.envelope import KServeV2Envelope
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS
from v2serve.envelopes.messages import ActiveRequest, Buffer, Head, Response
from v2serve.envelopes.stock.envelope import StockHandlerEnvelope
from v2serve.runtime.engine import SLICE_SECONDS, Engine
from v2serve.runtime.pipeline_executor import PipelineExecutor
from v2serve.server.ipc.channel import Channel, readable
from v2serve.server.ipc.culprits import Culprits, digest_without_id, exact_digest, known_culprit
from v2serve.server.ipc.messages import (
    BEAT_SECONDS,
    CANCELLED,
    Cancel,
    Credit,
    Digests,
    Done,
    Failed,
    Forget,
    Message,
    Pause,
    Refuse,
    Released,
    ReplyChunk,
    Submit,
    Threads,
)

from .calls import FrontCalls
from .report import Report, recorded
from .threads import use_threads

# A larger reply is written at once, so that the front never has to hold a whole batch of them.
_MAX_GATHERED_BYTES = 256 << 10
# A pipeline's requests mostly wait, so it holds the bytes of this many batches.
_BATCHES_IN_A_PIPELINE = 8
# Fewer calls than this are not worth a write before the step has ended.
_MIN_EARLY_CALLS = 4
_CALLER_LEFT = V2Error(Kind.UNAVAILABLE, "the caller has left")


class WorkerLoop:
    def __init__(
        self,
        front: Channel,
        slots: Reader | None,
        engine: Engine,
        envelope: KServeV2Envelope,
        model: Served,
        max_bytes: int,
        report: Report,
        wait_for_runner: Callable[[Channel], None] | None = None,
    ) -> None:
        """`max_bytes` is how much to hold at once. A feeder waits for either process in `wait_for_runner`."""
        self._front = front
        self._slots = slots
        self._engine = engine
        self._envelope = envelope
        self._model = model
        self._max_bytes = max_bytes
        self._report = report
        self._wait = wait_for_runner
        self._arrived: dict[int, Submit] = {}
        """Requests that are not decoded yet."""
        self._paused: set[int] = set()
        self._streams: set[int] = set()
        """The requests that the front knows to be streams. Some may have ended."""
        self._usual_capacity = engine.executor.capacity
        self._outbox: list[Message] = []
        self._has_replied = False
        """Whether a request has ended since the last statistics."""
        self._received_count = 0
        self._last_credit: Credit | None = None
        self._last_read_at = 0.0
        self._culprits = Culprits()
        if isinstance(envelope, StockHandlerEnvelope):
            envelope.send_chunk = self._send_stock_chunk
        self._calls: FrontCalls | None = None
        if isinstance(engine.executor, PipelineExecutor):
            self._calls = FrontCalls(engine.executor, slots, self._send_call)
            self._wait = self._calls.wait
            self._max_bytes *= _BATCHES_IN_A_PIPELINE

    def serve(self) -> None:
        """Runs until the front goes. Each round sends replies and asks for work, takes what has come, and steps.

        Each stage is a separate call, so that no view of a body outlives its request.
        """
        engine = self._engine
        with engine.running(self._report.stats, self._envelope.limits):
            while True:
                self._reply_and_ask()
                self._handle(self._receive())
                if self._arrived:
                    self._decode_some()
                if not self._arrived or engine.executor.is_remote:
                    self._step()

    def _send_call(self, message: Message) -> None:
        """Calls go once they are half as many as the open requests, so that the front works while the rest are made.

        Otherwise all requests would move as one group, and only one process of a chain would run at a time.
        """
        self._outbox.append(message)
        if len(self._outbox) >= max(_MIN_EARLY_CALLS, len(self._engine.requests) / 2):
            messages = self._outbox.copy()
            self._outbox.clear()
            self._front.send(messages)

    def _receive(self) -> list[Message]:
        """Waits for the front only if there is nothing else to do."""
        engine = self._engine
        if self._arrived or engine.has_work:
            return self._front.receive(wait=False)
        if self._wait:
            self._wait(self._front)
        elif engine.executor.is_on_device:
            engine.executor.wait_for_device()
        elif engine.requests:  # all are paused, and the front must not take the silence for a hang
            readable([self._front], BEAT_SECONDS)
        else:
            return self._front.receive(wait=True)
        return self._front.receive(wait=False)

    def _handle(self, messages: list[Message]) -> None:
        self._last_read_at = time.perf_counter()
        arrived = self._arrived
        if not (self._engine.requests or arrived):
            self._report.restart_clock()
        for message in messages:
            if type(message) is Submit:
                self._received_count += 1
                arrived[message.id] = message
            elif type(message) is Cancel:
                self._cancel(message.id)
            elif type(message) is Pause:
                self._pause(message.id, message.paused)
            elif type(message) is Forget:
                self._engine.executor.forget(message.sessions)
            elif type(message) is Refuse:
                self._culprits = Culprits(message.exact, message.sizes, message.any_id)
            elif type(message) is Threads:
                use_threads(message.each)
            elif self._calls:
                self._calls.handle(message)

    def _cancel(self, number: int) -> None:
        submit = self._arrived.pop(number, None)
        if submit:
            self._body_of(submit)  # a slot is released when its view goes
            self._outbox.append(Done(number, CANCELLED))
        else:
            self._engine.cancel(number, _CALLER_LEFT)

    def _pause(self, number: int, paused: bool) -> None:
        """Paused streams make room for others, so only one batch of them may wait. The front cuts off the rest."""
        self._paused = (self._paused & self._engine.requests.keys()) - {number}
        paused = paused and len(self._paused) < self._engine.executor.capacity
        if paused:
            self._paused.add(number)
        self._engine.pause(number, paused)

    def _body_of(self, submit: Submit) -> Buffer:
        if submit.slot is None:
            return submit.body
        assert self._slots is not None
        return self._slots.read(submit.slot, submit.size)

    def _decode_some(self) -> None:
        """Decodes all before it prepares any: taking each request through both costs a third more, in cache misses."""
        arrived, decode, model, add = self._arrived, self._envelope.decode, self._model, self._engine.add
        has_culprits = bool(self._culprits.sizes)
        now = started = time.perf_counter()
        slice_end = started + SLICE_SECONDS
        for submit in list(arrived.values()):
            del arrived[submit.id]
            active = ActiveRequest(submit.id, submit.headers, submit.codec)
            active.size = submit.size
            active.arrived_at = submit.arrived_at
            active.request_id = submit.request_id
            active.is_id_given = submit.is_id_given
            active.session = submit.session
            body = submit.body if submit.slot is None else self._body_of(submit)
            if has_culprits or submit.on_trial:
                self._decode_suspect(active, body, submit.on_trial)
            else:
                decode(active, body, model)
            if submit.is_traced:
                active.spans = [("decode", now, time.perf_counter())]
            if active.result is None:
                add(active)
            else:  # decoding failed, and the result is its error
                self._send_replies([active])
            now = time.perf_counter()
            if now > slice_end:
                break
        self._report.stats.add_time("decode", now - started)

    def _decode_suspect(self, active: ActiveRequest, body: Buffer, on_trial: bool) -> None:
        """Refuses a request that is known to end a worker. One on trial is named to the front before each risk."""
        culprits, active.on_trial = self._culprits, on_trial
        exact = exact_digest(active.codec, active.headers, [body]) if on_trial else b""
        if on_trial:
            self._front.send([Digests(active.id, exact)])
        if culprits.has_body(active.codec, active.headers, [body], active.size):
            active.result = known_culprit()
            return
        self._envelope.decode(active, body, self._model)
        if active.result is not None:
            return
        if culprits.has_request(active.request, active.headers):
            active.result = known_culprit()
        elif on_trial:
            without_id = digest_without_id(active.request, active.headers)
            self._front.send([Digests(active.id, exact, without_id, active.body_id)])

    def _step(self) -> None:
        chunks, finished = self._engine.step()
        if chunks:
            self._send_chunks(chunks)
        if finished:
            self._send_replies(finished)

    def _send_chunks(self, chunks: list[tuple[ActiveRequest, Response | None]]) -> None:
        started = time.perf_counter()
        for active, chunk in chunks:
            if active.cancel_reason is not None:
                continue
            body = b""
            try:
                if chunk is not None:
                    body = self._envelope.encode_chunk(active, chunk, self._model)
            except HANDLER_FAULTS as error:
                self._engine.cancel(active.id, error)
                active.cancel_reason = active.result = error  # this step may have finished it already
                continue
            if body or active.on_trial or active.id not in self._streams:
                self._streams.add(active.id)
                self._outbox.append(ReplyChunk(active.id, body, active.body_id))
        self._report.stats.add_time("encode", time.perf_counter() - started)

    def _send_stock_chunk(self, active: ActiveRequest, chunk: bytes, status: int, head: Head) -> bool:
        """Sends a chunk from within a stock handler's call. Returns whether the caller is still there."""
        requests = self._engine.requests
        if active.id not in self._streams:  # no request of the call can end before the call does
            self._streams = set(requests)
            self._front.send([ReplyChunk(number) for number in requests])
        if time.perf_counter() - self._last_read_at > SLICE_SECONDS:
            self._listen_in_call()
        may_block = not self._model.info.is_continuous  # such a handler pauses between its calls
        while (
            may_block
            and active.cancel_reason is None
            and all(number in self._paused or other.cancel_reason is not None for number, other in requests.items())
        ):
            readable([self._front], BEAT_SECONDS)
            self._listen_in_call()
        is_wanted = active.cancel_reason is None
        if is_wanted and (chunk or active.on_trial):
            self._front.send([ReplyChunk(active.id, chunk, status=status, head=head)])
        return is_wanted

    def _listen_in_call(self) -> None:
        self._handle(self._front.receive(wait=False))
        if self._report.is_due:  # without the handler's metrics, which a retry of this call would count again
            self._front.send([self._report.take(with_metrics=False)])

    def _send_replies(self, finished: list[ActiveRequest]) -> None:
        encode, model, outbox = self._envelope.encode_result, self._model, self._outbox
        started, self._has_replied = time.perf_counter(), True
        for active in finished:
            if active.result is _CALLER_LEFT:
                outbox.append(Done(active.id, CANCELLED))
                continue
            reply, spans = encode(active, model), active.spans
            if spans:
                spans.append(("encode", started, time.perf_counter()))
            if isinstance(reply, V2Error):
                failed = Failed.of(active.id, reply)
                failed.request_id, failed.spans, failed.left_state_alone = active.body_id, spans, not active.has_begun
                outbox.append(failed)
                continue
            body, rows = reply.body, active.job.rows if active.job else 1
            outbox.append(
                Done(active.id, reply.status, body, reply.json_length, reply.head, active.body_id, rows, spans)
            )
            if len(body) > _MAX_GATHERED_BYTES:
                self._front.send(outbox)
                outbox.clear()
        self._report.stats.add_time("encode", time.perf_counter() - started)

    def _reply_and_ask(self) -> None:
        """Sends the replies, the slots that are free again and any new credit.

        The statistics go on the beat, and with each request's end, so that its caller finds it in the metrics.
        """
        engine, report = self._engine, self._report
        outbox, self._outbox = self._outbox, []
        if self._has_replied or report.is_due or ((report.stats.forwards or recorded) and not engine.requests):
            self._has_replied = False
            outbox.append(report.take())
        if self._slots:
            released = self._slots.done_with()
            if released:
                outbox.append(Released(released))
        # Asking in the middle of a batch would split the next one, or hold it here while another worker is idle.
        if not (self._arrived or engine.is_mid_batch) or engine.executor.is_remote:
            credit = self._credit()
            if credit != self._last_credit:
                self._last_credit = credit
                outbox.append(credit)
        if outbox:
            self._front.send(outbox)

    def _credit(self) -> Credit:
        engine = self._engine
        if not (engine.requests or self._arrived):
            return Credit(self._received_count, engine.executor.capacity, self._max_bytes)
        capacity, set_aside = engine.executor.capacity, 0
        sizes = [active.size for active in engine.requests.values()]
        free_places = capacity - len(sizes) - len(self._arrived)
        if self._streams:
            self._streams &= engine.requests.keys()
            # A stream's bytes may never be free, so they do not count.
            sizes = [0 if number in self._streams else active.size for number, active in engine.requests.items()]
            if not self._model.info.is_continuous:  # there, a paused stream keeps its place in each call
                free_places += len(self._paused & self._streams)
        if self._streams or engine.executor.is_remote:
            set_aside = capacity - self._usual_capacity
        if self._arrived:
            sizes += [submit.size for submit in self._arrived.values()]
        # The largest request does not count, so that small ones come in between its parts.
        return Credit(self._received_count, free_places, self._max_bytes - sum(sizes) + max(sizes), set_aside)
