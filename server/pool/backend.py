"""What the front asks of an engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from v2serve.archives.reader import UnpackedModel
from v2serve.common.request_ids import RequestId
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Buffer, ModelInfo, Reply
from v2serve.server.observe.meters import ModelMetrics


class LoadError(Exception):
    """A model did not load. The message is its real error."""


class Chunks(Protocol):
    """Where the chunks of a reply go."""

    def send(self, chunk: Reply, pause: Callable[[bool], None]) -> None:
        """`pause` is told when the caller falls behind, and when it has caught up. Raises V2Error to cut it off."""


@dataclass(slots=True, eq=False)
class Payload:
    """A request's body, not decoded and not joined."""

    chunks: list[Buffer]
    size: int
    """In bytes, after decompression."""
    codec: str
    headers: dict[str, str]
    deadline: float | None = None
    """On the `time.monotonic` clock."""
    client: int = 0
    """The same for the requests of one connection."""
    arrived_at: float = 0.0
    outlet: Chunks | None = None
    tag: RequestId = field(default_factory=RequestId)
    waited: float = 0.0
    """Seconds in the queue, once it has left that."""
    left_queue_at: float = 0.0
    is_traced: bool = False
    priority: int = 0
    """The lowest goes first."""
    patience: float = 0.0
    """Seconds that it may wait in the queue, if there is a limit."""


@dataclass(frozen=True)
class ModelPlan:
    gpu_ids: list[int | None]
    """One entry for each worker; None is the CPU."""
    feeders: int
    """For each worker."""
    threads: int | None
    window: int
    window_bytes: int
    delay_ms: int
    queue_size: int
    response_timeout: int
    startup_timeout: int
    deadline: float | None
    """Seconds that a request may take, unless it brings a deadline of its own that is sooner."""
    gpus: Sequence[int] = ()
    """Those that more workers would go to, in turn."""
    cores: int | None = None
    """To be shared out as threads."""
    priority_levels: int = 0
    default_priority: int = 0
    takes_timeout: bool = False

    @property
    def scheduling(self) -> list[str]:
        """The request parameters that the queue acts on."""
        return ["priority"] * bool(self.priority_levels) + ["timeout"] * self.takes_timeout

    def with_workers(self, count: int) -> "ModelPlan":
        gpu_ids = [self.gpus[index % len(self.gpus)] if self.gpus else None for index in range(count)]
        return replace(self, gpu_ids=gpu_ids, threads=self.cores and max(1, self.cores // (count or 1)))

    @property
    def front_delay_ms(self) -> int:
        """With feeders, it is the runner that waits for a window to fill."""
        return 0 if self.feeders else self.delay_ms


@dataclass(frozen=True)
class Deployment:
    """One version of a model, unpacked and ready to be given workers."""

    name: str
    model: UnpackedModel
    plan: ModelPlan
    metrics: ModelMetrics
    error_file: Path
    """Why the last of its workers to fail did not load. Under TorchServe they have no other way to say."""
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


class Runner(Protocol):
    """A loaded model."""

    info: ModelInfo

    @property
    def ready(self) -> bool: ...

    @property
    def queued(self) -> int: ...

    @property
    def workers(self) -> Sequence[WorkerState]: ...

    async def scale(self, count: int) -> None:
        """Drops no request. Raises LoadError, and changes nothing, if a new worker does not load."""

    async def call(self, payload: Payload) -> Reply:
        """Raises V2Error where no worker answered. Cancel it when the caller leaves."""

    def displace(self, client: int, size: int, lacking: int) -> bool:
        """Frees the bytes that a request of this size lacks, if another connection has over its share."""

    async def close(self) -> None:
        """Ends the workers. Calls still open get a 503."""


class Backend(Protocol):
    async def start(self) -> None: ...

    async def load(self, deployment: Deployment) -> Runner:
        """Returns once a worker is loaded and warmed up, or raises LoadError."""

    async def stop(self) -> None: ...


def queue_full(name: str) -> V2Error:
    return V2Error(Kind.UNAVAILABLE, f"the queue of model {name!r} is full: try again later")


def worker_lost(name: str) -> V2Error:
    return V2Error(Kind.UNAVAILABLE, f"the worker of model {name!r} died or hung while it held this request: try again")


def deadline_passed() -> V2Error:
    return V2Error(Kind.DEADLINE, "the deadline passed before the request was answered")
