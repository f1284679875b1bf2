"""The messages between the front, a worker and its feeders. No I/O, and no torch.

A message about a request names it by an id that is never used again. A message with an unknown id is dropped.
"""

from msgspec import Struct

from v2serve.common.settings import BatchLimits
from v2serve.envelopes.codecs.json_fields import BadField
from v2serve.envelopes.codecs.torchserve.errors import TorchServeError
from v2serve.envelopes.errors import Kind, StatusError, V2Error, http_status
from v2serve.envelopes.messages import Head, Span

CANCELLED = 499
# A process that holds work sends a message at least this often, unless a hook is running.
BEAT_SECONDS = 0.1


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Submit(_Message):
    """A request. Its body is `body`, unless it is in a `slot` of the front's shared memory."""

    id: int
    codec: str
    headers: dict[str, str]
    size: int
    arrived_at: float
    """The time on the monotonic clock, which all processes share."""
    request_id: str
    is_id_given: bool
    is_traced: bool
    body: memoryview
    slot: int | None = None
    on_trial: bool = False
    """Whether the request runs alone, because a worker was lost while it held it."""
    session: int = 0
    """The number of its session's state, if the model keeps sessions."""


class Cancel(_Message):
    """The caller has left, or its deadline has passed. The request is still answered once; a runner echoes this."""

    id: int


class Pause(_Message):
    """A stream's caller is behind with reading, or has caught up. The stream waits only if that holds up no other."""

    id: int
    paused: bool


class Forget(_Message):
    """These sessions have closed, so their states can be freed."""

    sessions: list[int]


class Refuse(_Message):
    """A copy of the front's `Culprits`."""

    exact: dict[bytes, float]
    sizes: dict[int, float]
    any_id: dict[bytes, float]


class Threads(_Message):
    """A worker's share of the cores, now that its model has another number of workers."""

    each: int


class Ready(_Message):
    """A worker's first message."""

    info_json: str
    """The model's `ModelInfo`."""
    max_wait: int = BatchLimits.max_wait


class NotLoaded(_Message):
    reason: str


class Credit(_Message):
    """Asks for one delivery, of at most so many requests and bytes. It is void if more than `seen` have been sent."""

    seen: int
    requests: int
    size: int
    set_aside: int = 0
    """How many of the sender's requests wait for streams to end. No other request should wait for these."""


class SetAside(_Message):
    """How many of a feeder's requests cannot run beside the runner's open streams. They take none of its places."""

    count: int


class ReplyChunk(_Message):
    """The next part of a streamed reply. An empty one only says that the request is a stream."""

    id: int
    body: bytes = b""
    request_id: str = ""
    status: int = 200
    head: Head | None = None


class Done(_Message):
    """A request's reply, or the end of a streamed one. Only a stock handler sets a status other than 200."""

    id: int
    status: int
    body: bytes = b""
    json_length: int | None = None
    """Where the JSON ends, if binary tensors follow it."""
    head: Head | None = None
    request_id: str = ""
    """The id in the request's body, if that is to replace the one that the front made."""
    rows: int = 0
    spans: list[Span] | None = None


class Failed(_Message):
    """A request's error. The front raises it, and the request's API words it."""

    id: int
    status: int
    message: str
    field: str | None = None
    """The field at fault, which OpenAI's errors name."""
    java_type: str = ""
    """The name of the exception, which TorchServe's errors give."""
    request_id: str = ""
    spans: list[Span] | None = None
    left_state_alone: bool = False
    """A worker sets this if no forward held the request, so that its session can go on."""
    code: str | None = None
    """With `field`: the name that OpenAI's API has for the fault."""

    @classmethod
    def of(cls, number: int, error: V2Error) -> "Failed":
        failed = cls(number, http_status(error), error.message)
        if isinstance(error, BadField):
            failed.field, failed.code = error.field, error.code
        elif isinstance(error, TorchServeError):
            failed.java_type = error.type
        return failed

    def error(self) -> V2Error:
        if self.field is not None:
            return BadField(self.field, self.message, self.code)
        if self.java_type:
            error: StatusError = TorchServeError(self.status, self.java_type, self.message)
            if self.status >= 500:  # TorchServe calls a handler's failure a 503, but a retry would not help
                error.kind = Kind.INTERNAL
            return error
        error = StatusError(Kind.from_http(self.status), self.message)
        error.status = self.status
        return error


class Digests(_Message):
    """Names a request on trial: once before it is decoded, and again, with `without_id`, before it is run."""

    id: int
    exact: bytes
    without_id: bytes | None = None
    request_id: str = ""


class Released(_Message):
    """The receiver's shared slots that the sender no longer reads."""

    slots: list[int]


class Recorded(Struct, array_like=True, gc=False):
    """One value of a handler's metric."""

    kind: str
    name: str
    labels: dict[str, str]
    value: float


class Stats(_Message):
    """The work since the last one, as `BatchStats` has it. An empty one still shows that the process is not hung."""

    seconds: dict[str, float]
    forwards: list[tuple[int, int, int, int]]
    first_chunks: list[float] = []
    later_chunks: list[float] = []
    recorded: list[Recorded] = []
    gpu_bytes: dict[str, int] | None = None
    tokens: dict[str, int] = {}


class RowsMessage(_Message):
    """A request's prepared rows on their way to the runner, or its outputs on their way back.

    They are a pickle in `body`, or else a pickle and its buffers, of these `sizes`, in a `slot` of shared memory.
    """

    id: int
    body: memoryview
    is_chunk: bool = False
    slot: int | None = None
    sizes: list[int] = []


class Call(_Message):
    """A pipeline's call to another model, for the request `parent`. The worker numbers its calls.

    The front answers with `CallReply` or `Failed`.
    """

    id: int
    parent: int
    model: str
    """NAME or NAME/VERSION."""
    codec: str
    headers: dict[str, str]
    request_id: str
    size: int
    body: memoryview
    slot: int | None = None
    timeout: float | None = None
    """The seconds that the model has to answer, from when it is loaded."""


class CallReply(_Message):
    """A call's reply, or one of the chunks before it. Its body is `body`, unless it is in a `slot`."""

    id: int
    status: int
    body: memoryview
    json_length: int | None = None
    head: Head | None = None
    is_chunk: bool = False
    size: int = 0
    slot: int | None = None


class CancelCall(_Message):
    id: int


class ChunksRead(_Message):
    """The pipeline has read this many more bytes of a call's chunks."""

    id: int
    size: int


class WantSlot(_Message):
    """Asks for shared memory, into which the worker will write a call's large body."""

    id: int
    size: int


class SlotLent(_Message):
    """Answers `WantSlot`. The worker must release the slot, whether it makes the call or not."""

    id: int
    slot: int | None


_AboutCalls = Call | CallReply | CancelCall | ChunksRead | WantSlot | SlotLent
_FromFront = Submit | Cancel | Pause | Forget | Refuse | Threads
_ToFront = Ready | NotLoaded | Credit | ReplyChunk | Done | Failed | Digests | Released | Stats
Message = _AboutCalls | _FromFront | _ToFront | RowsMessage | SetAside
NO_BODY = memoryview(b"")
