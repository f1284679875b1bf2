"""What whoever loads a model tells its worker, beyond what the archive says."""

from dataclasses import dataclass, field

DEFAULT_MAX_RESPONSE_BYTES = 256 << 20
SEQUENCE_HEADERS = ("ts_request_sequence_id", "ts_request_sequence_start", "ts_request_sequence_end")


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """It travels as JSON in the private copy's `v2serve.json`, which reaches a worker under either backend."""

    name: str = ""
    on_cpu: bool = True
    threads: int | None = None
    memory_bytes: int | None = None
    """This worker's share of its device's memory budget, if its model were alone there."""
    packages: str | None = None
    """The folder that the archive's requirements were installed to."""
    metrics_config: str | None = None
    error_file: str | None = None
    """Where a worker writes why it did not load."""

    batch_size: int = 1
    """The most requests in one forward."""
    batch_bytes: int = 0
    """How many bytes of requests a worker takes for one batch."""
    delay_ms: int = 0
    feeders: int = 0
    max_rows: int | None = None
    """A load's `max_batch_size`, which outranks the YAML."""
    scheduling: list[str] = field(default_factory=list)
    """The request parameters that the queue acts on."""
    keeps_sessions: bool = False
    """Whether the driver brings each session's requests to one worker, in order. If not, such a model is refused."""
    sequence_headers: list[str] = field(default_factory=lambda: list(SEQUENCE_HEADERS))
    """The headers in which a stock handler looks for a session's id, start and end."""

    decodes_bodies: bool = True
    json_output: bool | None = None
    max_request_bytes: int | None = None
    max_request_strings: int | None = None
    max_request_tensors: int | None = None
    max_response_bytes: int | None = None

    # The rest is for `v2serve serve`.
    origins: dict[str, str] = field(default_factory=dict)
    """The user's own path of each Python file in the model's folder."""
    example_file: str | None = None
    """Where to write an example request that is too long to print."""
    terminal: str | None = None
    """The socket on which the front lends its terminal to a debugger."""
    is_edit: bool = False
    """Whether this load would replace code that serves. It is then checked as strictly as `pack` checks."""
    was_warmed_up: bool = False
    """Whether that code answered the warm-up's request."""
