"""The loop of a worker that has feeders. It holds the weights, and does nothing but run steps."""

import socket
import time
from contextlib import suppress
from typing import NamedTuple

from v2serve.batching.job import Job
from v2serve.batching.scatter import assemble
from v2serve.batching.sessions import SessionLoop
from v2serve.batching.steps import StepLoop
from v2serve.common.logs import format_error
from v2serve.envelopes.errors import V2Error, for_the_client
from v2serve.envelopes.isolation import HANDLER_FAULTS, drop_tracebacks
from v2serve.envelopes.messages import Request
from v2serve.runtime.executors import let_the_device_work
from v2serve.server.ipc.channel import Channel, readable
from v2serve.server.ipc.messages import BEAT_SECONDS, Cancel, Forget, Pause, RowsMessage, SetAside, Threads

from .feeder import cannot_cross
from .link import Link
from .report import Report
from .threads import use_threads

_MAX_UNSENT_STEPS = 1
# A pause reaches a stream this many steps late, at most. Fewer would let one slow `prepare` stall all the streams.
_MAX_STEPS_IN_FLIGHT = 128
_MAX_SET_ASIDE = 1024


class _Origin(NamedTuple):
    link: Link
    id: int
    arrived_at: float


class Runner:
    def __init__(
        self, front: Channel, link_inbox: socket.socket, steps: StepLoop, delay: float, report: Report
    ) -> None:
        """Each new feeder sends its link through `link_inbox`. `delay` is the model's maxBatchDelay, in seconds."""
        self._front = front
        self._link_inbox = link_inbox
        self._steps = steps
        self._delay = delay
        self._report = report
        self._links: dict[Link, dict[int, Job]] = {}
        self._origins: dict[Job, _Origin] = {}
        """Where each job came from, oldest first."""
        self._set_aside: dict[Link, int] = {}
        """The last count that each feeder was sent, unless it was 0."""

    def serve(self) -> None:
        """Runs until the front goes."""
        while True:
            self._listen()
            if self._report.is_due:
                self._front.send([self._report.take()])
            self._turn()

    def _seconds_to_wait(self) -> float:
        """How long the model's maxBatchDelay says to wait for more requests."""
        steps = self._steps
        if not self._delay or steps.launched or steps.open.is_open:
            return 0
        if not 0 < len(steps.ready.waiting) < steps.ready.max_requests:
            return 0
        oldest = next(iter(self._origins.values()))
        return max(0, oldest.arrived_at + self._delay - time.monotonic())

    def _is_ahead(self) -> bool:
        """Whether more chunks wait for some feeder than should be kept in memory."""
        return self._steps.open.is_open and any(
            len(link.channel.unsent) > _MAX_UNSENT_STEPS
            or link.chunks_in_flight > _MAX_STEPS_IN_FLIGHT * max(1, len(jobs))
            for link, jobs in self._links.items()
        )

    def _listen(self) -> None:
        steps = self._steps
        if steps.launched and not steps.has_work:
            let_the_device_work()
        is_busy = (steps.has_work or steps.launched) and not self._is_ahead()
        seconds = min(self._seconds_to_wait(), BEAT_SECONDS) if is_busy else BEAT_SECONDS
        ready = readable([self._front, *(link.channel for link in self._links)], seconds, self._link_inbox)
        if self._front.connection.fileno() in ready:
            for message in self._front.receive(wait=False):
                if type(message) is Threads:
                    use_threads(message.each)
                elif type(message) is Forget:
                    self._forget(message.sessions)
        for link in [link for link in self._links if link.channel.connection.fileno() in ready]:
            self._read_from(link)
        if self._link_inbox.fileno() in ready:
            _, (descriptor,), _, _ = socket.recv_fds(self._link_inbox, 1, 1)
            with suppress(ConnectionError):
                self._links[Link(socket.socket(fileno=descriptor))] = {}

    def _forget(self, sessions: list[int]) -> None:
        if isinstance(self._steps, SessionLoop):
            self._steps.forget(sessions)

    def _read_from(self, link: Link) -> None:
        jobs = self._links[link]
        try:
            messages = link.receive()
        except (EOFError, ConnectionError):  # the front answers a dead feeder's requests, and replaces it
            messages = [Cancel(number) for number in self._links.pop(link)]
            link.channel.connection.close()
        for message in messages:
            if type(message) is RowsMessage:
                try:
                    load = link.open(message)
                    outputs, params, (inputs, rows, key, lengths, packed, session) = load()
                except HANDLER_FAULTS as error:
                    link.put_rows(message.id, ({}, None, _as_failure(cannot_cross("prepare", error)), 0.0))
                    continue
                job = Job(Request({}, None, {}, outputs, params), inputs, rows, key)
                job.lengths, job.packed, job.session, job.load_request = lengths, packed, session, load
                jobs[message.id], self._origins[job] = job, _Origin(link, message.id, time.monotonic())
                self._steps.add(job)
            elif type(message) is Pause and message.id in jobs:
                jobs[message.id].paused = message.paused
            elif type(message) is Cancel and message.id in jobs:
                job = jobs.pop(message.id)
                self._steps.drop(job)
                self._forget([job.session])  # the front's word may have come before the job did
                del self._origins[job]
                link.put(message)

    def _turn(self) -> None:
        ended = [] if self._seconds_to_wait() or self._is_ahead() else self._steps.turn()
        if self._steps.chunks:
            self._send_chunks(ended)
        if ended:
            self._front.send([self._report.take()])
        while ended:
            self._send_back(ended.pop())
        if self._steps.open.set_aside or self._set_aside:
            self._report_set_aside()
        for link in self._links:
            with suppress(ConnectionError):  # the next read finds that the feeder has gone
                link.flush()

    def _report_set_aside(self) -> None:
        """Requests that cannot share the open streams' step must not keep a feeder from taking those that can."""
        waiting, most = self._steps.ready.waiting, min(self._steps.open.set_aside, _MAX_SET_ASIDE)
        counts = {link: min(most, sum(job in waiting for job in jobs.values())) for link, jobs in self._links.items()}
        for link, count in counts.items():
            if count != self._set_aside.get(link, 0):
                link.put(SetAside(count))
        self._set_aside = {link: count for link, count in counts.items() if count}

    def _send_chunks(self, ended: list[Job]) -> None:
        chunks, self._steps.chunks = self._steps.chunks, []
        for job, rows, outputs in chunks:
            link, number, _ = self._origins[job]
            try:
                link.put_rows(number, (rows, outputs), is_chunk=True)
            except HANDLER_FAULTS as error:
                job.error = cannot_cross("forward", error)
                if job not in ended:
                    self._steps.drop(job)
                    ended.append(job)

    def _send_back(self, job: Job) -> None:
        link, number, _ = self._origins.pop(job)
        del self._links[link][number]
        if job.error is None:
            changed = None if job.load_request else (job.request.params, job.request.parameters)
            try:
                outputs = assemble(job) if job.parts or job.checked_outputs else None
                link.put_rows(number, (outputs, changed, None, job.began_at))
                return
            except HANDLER_FAULTS as error:
                job.error = error if isinstance(error, V2Error) else cannot_cross("forward", error)
        link.put_rows(number, ({}, None, _as_failure(job.error), job.began_at))


def _as_failure(error: BaseException) -> tuple[int, str, str]:
    """The error itself may not be picklable. The feeder logs the traceback, with the request's id."""
    shown, trace = for_the_client(error), format_error(error)
    drop_tracebacks(error)
    return shown.kind.http, shown.message, trace
