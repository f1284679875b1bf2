"""What the front asks of a backend: the embedded one, or a real TorchServe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from v2serve.archives.reader import UnpackedModel
from v2serve.common.settings import SessionLimits
from v2serve.common.worker_config import SEQUENCE_HEADERS
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import ModelInfo
from v2serve.envelopes.sessions import Session
from v2serve.server.observe.meters import ModelMetrics

from .ticket import Ticket

SERVER_STOPPING = "the server is stopping"


class LoadError(Exception):
    """A model did not load. The message is its real error."""


@dataclass(frozen=True)
class ModelPlan:
    gpu_ids: list[int | None]
    """One entry for each worker; None is the CPU."""
    feeders: int
    """How many feeders each worker has."""
    threads: int | None
    """How many threads each worker has while no other model is busy."""
    batch_size: int
    batch_bytes: int
    delay_ms: int
    queue_size: int
    response_timeout: int
    startup_timeout: int
    deadline: float | None
    """Seconds that a request may take, unless it brings a sooner deadline."""
    gpus: Sequence[int] = ()
    """The GPUs that further workers would go to, in turn."""
    cores: int | None = None
    """The cores that the workers share out as threads."""
    shares_weights: bool = True
    """Whether CPU workers may be forked from the first one, in place of loading."""
    priority_levels: int = 0
    default_priority: int = 0
    takes_timeout: bool = False
    stream_grace: float = 0.0
    """Seconds for which streams and sessions may go on, once their workers take no new requests."""
    session_limits: SessionLimits = SessionLimits()  # noqa: RUF009
    sequence_headers: Sequence[str] = SEQUENCE_HEADERS

    @property
    def scheduling(self) -> list[str]:
        """The request parameters that the queue acts on."""
        switches = {"priority": self.priority_levels, "timeout": self.takes_timeout}
        return [name for name, is_on in switches.items() if is_on]

    @cached_property
    def is_scheduled(self) -> bool:
        """Whether every request needs a timer or a look at its parameters."""
        return self.deadline is not None or bool(self.scheduling)

    def with_workers(self, count: int) -> "ModelPlan":
        gpu_ids = [self.gpus[index % len(self.gpus)] if self.gpus else None for index in range(count)]
        return replace(self, gpu_ids=gpu_ids, threads=self.cores and max(1, self.cores // (count or 1)))

    @property
    def front_delay_ms(self) -> int:
        """With feeders, it is the runner that waits for a batch to fill."""
        return 0 if self.feeders else self.delay_ms


@dataclass(frozen=True)
class Deployment:
    """One version of a model, unpacked and ready to be given workers."""

    name: str
    model: UnpackedModel
    plan: ModelPlan
    metrics: ModelMetrics
    error_file: Path
    """Where a worker writes why it did not load. Under TorchServe it has no other way to say."""
    packages: Path | None
    metrics_config: Path | None = None

    @property
    def in_log(self) -> dict[str, str]:
        """A log record's `extra`."""
        return {"model": self.name, "version": self.model.version}


class WorkerState(NamedTuple):
    slot: int
    started_at: float
    is_ready: bool
    pid: int
    gpu: int | None


class Pool(Protocol):
    """A loaded model's queue and workers."""

    info: ModelInfo

    @property
    def ready(self) -> bool: ...

    @property
    def queued(self) -> int: ...

    @property
    def waiting(self) -> int:
        """The requests in the queue, and those that workers and feeders hold and have not begun."""

    @property
    def workers(self) -> Sequence[WorkerState]: ...

    @property
    def pids(self) -> list[int]:
        """The model's processes are these and all their descendants."""

    @property
    def has_lasting_work(self) -> bool:
        """Whether the workers have work that may never end, such as a stream. No call waits for such work."""

    def end_lasting_work(self, cause: str) -> None:
        """Ends that work with an error that gives the cause. Other requests go on."""

    async def scale(self, count: int) -> None:
        """Raises LoadError, and changes nothing, if a new worker does not load. Spare workers end in the background."""

    def submit(self, ticket: Ticket) -> None:
        """Raises V2Error if the request is refused. Otherwise the ticket's future gets the reply."""

    @property
    def max_wait(self) -> int:
        """Seconds for which open streams may keep a request from running."""

    def forget(self, session: Session[Any]) -> None:
        """Frees the state of a session that has closed."""

    def cancel(self, ticket: Ticket) -> None:
        """Drops a request whose reply is no longer wanted."""

    def expire(self, ticket: Ticket) -> None:
        """Fails the request if it is still in the queue."""

    def displace(self, caller: int, size: int, lacking: int) -> bool:
        """Frees the bytes that a request of this size lacks, if another caller has more than its share."""

    async def close(self) -> None:
        """Ends the workers. Requests that are still open get a 503."""


class Backend(Protocol):
    @property
    def shared_pids(self) -> list[int]:
        """The processes that belong to no one model. Their descendants are the models'."""

    async def start(self) -> None: ...

    async def load(self, deployment: Deployment) -> Pool:
        """Returns once a worker is loaded and warmed up, or raises LoadError."""

    async def stop(self) -> None: ...


def queue_full(name: str) -> V2Error:
    return V2Error(Kind.UNAVAILABLE, f"the queue of model {name!r} is full: try again later")


def worker_lost(name: str) -> V2Error:
    return V2Error(Kind.UNAVAILABLE, f"the worker of model {name!r} died or hung while it held this request: try again")


def server_stopping(name: str) -> V2Error:
    return V2Error(Kind.UNAVAILABLE, f"model {name!r} did not finish this request, as {SERVER_STOPPING}")


def deadline_passed() -> V2Error:
    return V2Error(Kind.DEADLINE, "the deadline passed before the request was answered")
