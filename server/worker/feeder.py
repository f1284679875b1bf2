"""A feeder's `Work`: it prepares and finishes, and the runner computes."""

from v2serve.batching.job import Job
from v2serve.batching.open_rows import Chunk
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS
from v2serve.envelopes.messages import Reply, StreamEncoder
from v2serve.handlers.stages import Stages

from .channel import Channel, readable
from .desk import Held
from .link import Link
from .messages import CANCELLED, Cancel, Message, Parcel, Pause
from .report import BEAT_SECONDS


class RunnersSteps:
    runs_elsewhere = True

    def __init__(self, stages: Stages, runner: Link, room: int) -> None:
        self.room = room
        self._stages = stages
        self._runner = runner
        self._away: dict[int, Held] = {}
        self._ended: list[Held] = []
        self.chunked: list[Held] = []

    def add(self, held: Held) -> None:
        held.job = job = self._stages.prepare(held.request)
        job.streams = isinstance(held.encode, StreamEncoder)
        if job.error is None:
            try:
                request, rows = job.request, (job.inputs, job.rows, job.key, job.lengths, job.packed)
                self._runner.put_parcel(held.id, (request.outputs, request.params, rows), request)
            except HANDLER_FAULTS as error:
                job.error = cannot_cross("prepare", error)
            else:
                self._away[held.id], job.inputs = held, {}
                return
        self._ended.append(held)

    def pause(self, held: Held, paused: bool) -> None:
        self._runner.put(Pause(held.id, paused))

    def drop(self, held: Held) -> bool:
        """It stays held until the runner has let go: it may be what hangs the runner, and must then be a suspect."""
        if held.id in self._away:
            held.reply = held.reply or Reply(CANCELLED, b"")
            self._runner.put(Cancel(held.id))
        return held.id not in self._away

    def turn(self) -> list[Held]:
        runner = self._runner
        runner.flush()
        for message in runner.receive() if readable([runner.channel], 0) else ():
            if type(message) is Parcel and message.is_chunk:
                held = self._away[message.id]
                self._take_chunk(held, message) if held.reply is None else runner.discard(message)
            elif isinstance(message, Parcel | Cancel):
                self._ended.append(held := self._away.pop(message.id))
                if isinstance(message, Parcel):
                    self._take_outputs(held.job, message) if held.reply is None else runner.discard(message)
        ended, self._ended = self._ended, []
        return ended

    def finish(self, held: Held) -> None:
        held.result = self._stages.finish(held.job)

    def listen(self, front: Channel) -> list[Message]:
        self._runner.flush()
        # While it waits for the runner, it must still show the front that it is not the one that hangs.
        ready = readable([front, self._runner.channel], BEAT_SECONDS if self._away else None)
        return front.receive(wait=False) if front.connection.fileno() in ready else []

    def _take_chunk(self, held: Held, parcel: Parcel) -> None:
        try:
            rows, outputs = self._runner.open(parcel)()
        except HANDLER_FAULTS as error:
            self._stages.take(Chunk(held.job, [], None))
            held.job.error, held.job.chunks.has_failed = cannot_cross("forward", error), True
        else:
            self._stages.take(Chunk(held.job, rows, outputs))
        self.chunked.append(held)

    def _take_outputs(self, job: Job, parcel: Parcel) -> None:
        try:
            outputs, changed, failure, job.began_at = self._runner.open(parcel)()
        except HANDLER_FAULTS as error:
            job.error = cannot_cross("forward", error)
            return
        job.parts = [] if outputs is None else [(range(job.rows), outputs)]
        if changed:
            job.request.params, job.request.parameters = changed
        if failure and job.error is None:
            status, message, trace = failure
            job.error = InvalidRequest(message) if status == 400 else V2Error(Kind.from_http(status), message)
            job.error.add_note(trace)


def cannot_cross(hook: str, error: BaseException) -> V2Error:
    problem = V2Error(
        Kind.INTERNAL, f"with feeders, all that {hook} returns must be picklable ({type(error).__name__})"
    )
    problem.__cause__ = error
    return problem
