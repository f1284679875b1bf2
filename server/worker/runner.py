"""The loop of a worker that has feeders. It holds the weights, and does nothing but run steps."""

import socket
import time
from contextlib import suppress

import torch

from v2serve.batching.job import Job
from v2serve.batching.scatter import assemble
from v2serve.batching.steps import StepLoop
from v2serve.common.logs import format_error
from v2serve.envelopes.errors import V2Error, for_the_client
from v2serve.envelopes.isolation import HANDLER_FAULTS, drop_tracebacks
from v2serve.envelopes.messages import Request
from v2serve.runtime.executors import let_the_device_work
from v2serve.server.ipc.channel import Channel, readable
from v2serve.server.ipc.messages import BEAT_SECONDS, Cancel, Pause, RowsMessage, Threads

from .feeder import cannot_cross
from .link import Link
from .report import Report

_MAX_STEPS_AHEAD = 1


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
        self._origins: dict[Job, tuple[Link, int, float]] = {}
        """Each job's feeder, id and time of arrival, oldest first."""

    def serve(self) -> None:
        """Until the front goes."""
        while True:
            self._listen()
            if self._report.is_due:
                self._front.send([self._report.take()])
            self._turn()

    def _seconds_to_wait(self) -> float:
        """Seconds for which the model's own delay says to wait for more requests."""
        steps = self._steps
        if (
            not self._delay
            or steps.launched
            or steps.open.is_open
            or not 0 < len(steps.ready.waiting) < steps.ready.max_requests
        ):
            return 0
        _, _, oldest = next(iter(self._origins.values()))
        return max(0, oldest + self._delay - time.monotonic())

    def _is_ahead(self) -> bool:
        """Of a feeder, by more chunks than should wait in memory."""
        return self._steps.open.is_open and any(len(link.channel.unsent) > _MAX_STEPS_AHEAD for link in self._links)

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
                    torch.set_num_threads(message.each)
        for link in [link for link in self._links if link.channel.connection.fileno() in ready]:
            self._read_from(link)
        if self._link_inbox.fileno() in ready:
            _, (descriptor,), _, _ = socket.recv_fds(self._link_inbox, 1, 1)
            with suppress(ConnectionError):
                self._links[Link(socket.socket(fileno=descriptor))] = {}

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
                    outputs, params, (inputs, rows, key, lengths, packed) = load()
                except HANDLER_FAULTS as error:
                    link.put_rows(message.id, ({}, None, _as_failure(cannot_cross("prepare", error)), 0.0))
                    continue
                job = Job(Request({}, None, {}, outputs, params), inputs, rows, key)
                job.lengths, job.packed, job.load_request = lengths, packed, load
                jobs[message.id], self._origins[job] = job, (link, message.id, time.monotonic())
                self._steps.add(job)
            elif type(message) is Pause and message.id in jobs:
                jobs[message.id].paused = message.paused
            elif type(message) is Cancel and message.id in jobs:
                self._steps.drop(job := jobs.pop(message.id))
                del self._origins[job]
                link.put(message)

    def _turn(self) -> None:
        ended = [] if self._seconds_to_wait() or self._is_ahead() else self._steps.turn()
        if self._steps.chunks:
            self._send_chunks(ended)
        reports = [self._report.take()] if ended else []
        while ended:
            self._send_back(ended.pop())
        if reports:
            self._front.send(reports)
        for link in self._links:
            with suppress(ConnectionError):  # its end is read next
                link.flush()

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
                return link.put_rows(
                    number, (assemble(job) if job.parts or job.checked_outputs else None, changed, None, job.began_at)
                )
            except HANDLER_FAULTS as error:
                job.error = error if isinstance(error, V2Error) else cannot_cross("forward", error)
        return link.put_rows(number, ({}, None, _as_failure(job.error), job.began_at))


def _as_failure(error: BaseException) -> tuple[int, str, str]:
    """The error itself may not be picklable. The feeder logs the traceback, with the request's id."""
    shown, trace = for_the_client(error), format_error(error)
    drop_tracebacks(error)
    return shown.kind.http, shown.message, trace
