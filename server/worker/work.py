"""The kinds of `Work` that a worker with no feeders does itself."""

import uuid

from ts.context import RequestProcessor

from v2serve.batching.job import Job
from v2serve.envelopes.envelope import EnvelopeStages
from v2serve.envelopes.messages import StreamEncoder, in_lower_case
from v2serve.handlers.stages import Stages

from .channel import Channel, let_the_device_work, readable
from .desk import Held
from .messages import Message
from .report import BEAT_SECONDS


class OwnSteps:
    """A `Handler`'s stages and its step loop, in one process."""

    runs_elsewhere = False

    def __init__(self, stages: Stages, window: int) -> None:
        self._stages = stages
        self._steps = stages.steps
        self._capacity = window * stages.steps.depth
        self._owners: dict[Job, Held] = {}
        self.chunked: list[Held] = []

    @property
    def room(self) -> int:
        return self._capacity + self._steps.ready.in_parts

    def add(self, held: Held) -> None:
        held.job = job = self._stages.prepare(held.request)
        job.streams = isinstance(held.encode, StreamEncoder)
        self._owners[job] = held
        self._steps.add(job)

    def pause(self, held: Held, paused: bool) -> None:
        held.job.paused = paused

    def drop(self, held: Held) -> bool:
        if self._owners.pop(held.job, None):
            self._steps.drop(held.job)
        return True

    def turn(self) -> list[Held]:
        steps = self._steps
        ended = steps.turn()
        if steps.chunks:
            chunks, steps.chunks = steps.chunks, []
            for chunk in chunks:
                self._stages.take(chunk)
                self.chunked.append(self._owners[chunk.job])
        return [self._owners.pop(job) for job in ended]

    def finish(self, held: Held) -> None:
        held.result = self._stages.finish(held.job)

    def listen(self, front: Channel) -> list[Message]:
        has_work = self._steps.has_work
        if self._steps.launched and not has_work:
            let_the_device_work()
        elif self._owners and not has_work:  # all are paused, and the front must not take that for a hang
            readable([front], BEAT_SECONDS)
            return front.receive(wait=False)
        return front.receive(wait=not (has_work or self._steps.launched))


class WholeWindows:
    """A handler that takes its requests in one call: one made for stock TorchServe, or with a `handle` of its own."""

    runs_elsewhere = False

    def __init__(self, envelope: EnvelopeStages, window: int, reads_headers: bool) -> None:
        self.room = window
        self._envelope = envelope
        self._reads_headers = reads_headers
        self._waiting: dict[int, Held] = {}
        self.chunked: list[Held] = []

    def pause(self, held: Held, paused: bool) -> None:
        pass

    def add(self, held: Held) -> None:
        self._waiting[held.id] = held

    def drop(self, held: Held) -> bool:
        self._waiting.pop(held.id, None)
        return True

    def turn(self) -> list[Held]:
        window, self._waiting = list(self._waiting.values()), {}
        if self._reads_headers:
            self._show_to_handler(window)
        self._envelope.run(window)
        return window

    def finish(self, held: Held) -> None:
        pass

    def listen(self, front: Channel) -> list[Message]:
        return front.receive(wait=not self._waiting)

    def _show_to_handler(self, window: list[Held]) -> None:
        """Fills the context as TorchServe does. The envelope then needs the names in lower case."""
        context = self._envelope.context
        context.request_processor = [RequestProcessor(held.headers) for held in window]
        # A handler may keep state by these, so they are never of a client's choosing.
        ids = [str(uuid.uuid4()) if held.is_id_given else held.request_id for held in window]
        context.request_ids = context.metrics.request_ids = dict(enumerate(ids))
        for index, held in enumerate(window):
            held.index, held.headers = index, in_lower_case(held.headers)
