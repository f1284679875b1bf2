"""Requests and responses, decoded; payloads and replies, still bytes.

None is frozen: each is made for one request, and a frozen class takes several times as long to make.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from .datatypes import Array
from .errors import V2Error, http_status
from .text_model import TextFacts

Buffer = bytes | bytearray | memoryview
Parameters = dict[str, Any]
Head = tuple[str, dict[str, str]]
"""A status phrase, and headers."""
Span = tuple[str, float, float]
"""A stage's name, and its start and end on the monotonic clock that all processes share."""

JSON_LENGTH_HEADER = "inference-header-content-length"
QUERY_HEADER = ":query"
CALLER_HEADER = "v2serve-caller"
SALT_PARAMETER = "cache_salt"
"""A model that declares this parameter caches prefixes, so it needs to know its callers apart."""
ROWS_PARAMETER = "chunk_rows"
"""A chunk that holds only some of its request's rows names them in this parameter, as in "0,2"."""


BATCH_WIDE_HEADERS = ("explain", "describe")
"""A stock handler reads these headers from its first request, and applies them to the whole batch."""


def in_lower_case(headers: Mapping[str, str]) -> dict[str, str]:
    """A batch-wide header that is true in any spelling stays true: the handler may read that one."""
    lowered = {name.lower(): value for name, value in headers.items()}
    if len(lowered) < len(headers):
        true = {name.lower() for name, value in headers.items() if value.lower() == "true"}
        lowered |= dict.fromkeys(true.intersection(BATCH_WIDE_HEADERS), "True")
    return lowered


@dataclass(slots=True)
class Tensor:
    """One named array. BYTES are an object array of `bytes`, or of `str` where a Spec asks for text."""

    name: str
    datatype: str
    data: Array
    parameters: Parameters = field(default_factory=dict)
    from_json: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape


@dataclass(slots=True)
class Request:
    """One client's request."""

    inputs: dict[str, Tensor]
    id: str | None = None
    parameters: Parameters = field(default_factory=dict)
    outputs: dict[str, Parameters] = field(default_factory=dict)
    """The outputs asked for, each with its parameters. Empty means all."""
    params: Parameters = field(default_factory=dict)
    """The handler's declared parameters: checked, and with their defaults."""
    layout: Hashable | None = field(default=None, repr=False, compare=False)
    """If it is set, requests with an equal one differ in nothing but their ids and their tensors' values."""
    caller: str = field(default="", repr=False, compare=False)
    """A digest of the caller's API key, which the front gives to a model that declares `cache_salt`."""

    def __getitem__(self, name: str) -> Array:
        return self.inputs[name].data

    def __contains__(self, name: str) -> bool:
        return name in self.inputs


@dataclass(slots=True)
class Response:
    """Named outputs, with parameters for the reply."""

    outputs: Mapping[str, Any]
    parameters: Mapping[str, Any] | None = None


class CheckedResponse(Response):
    """Its outputs are plain numeric arrays, and just those that the request asked for, in its order."""

    __slots__ = ()


@dataclass(slots=True)
class Answer:
    """All that a codec writes."""

    model_name: str
    model_version: str | None
    request: Request
    outputs: list[Tensor]
    parameters: Parameters


@dataclass(slots=True)
class Reply:
    """What goes back to one client. Over gRPC too, an error's body is JSON."""

    status: int
    body: bytes
    json_length: int | None = None
    """Set where binary tensors follow the JSON."""
    head: Head | None = None
    """The status phrase and headers, where the API leaves them to the handler or the codec."""
    is_refusal: bool = False
    """The status does not tell, where a handler may set any."""
    request_id: str = ""
    """The request's own, where that is to replace the one that the front made."""
    rows: int = 0
    spans: Sequence[Span] = ()

    @classmethod
    def of_error(cls, error: V2Error) -> "Reply":
        return cls(http_status(error), error.body(), is_refusal=True)

    @property
    def content_type(self) -> str:
        return "application/json" if self.json_length is None else "application/octet-stream"


class Answered(Exception):
    """A codec raises this where it has the reply, and the handler need not run."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


ReplyTemplate = Callable[[str | None, Mapping[str, Array]], Reply]
"""Writes the reply to a request like an earlier one, from only its id and its outputs."""


class StreamEncoder:
    """The encoder of a request that takes its answer in chunks. Called, it writes an answer that came whole."""

    def chunk(self, answer: Answer) -> bytes:
        """Empty if there is nothing to tell."""
        raise NotImplementedError

    def end(self) -> bytes:
        return b""

    def __call__(self, answer: Answer) -> Reply:
        return Reply(200, self.chunk(answer) + self.end())


STREAM_END = Response({})
"""The result of a request whose chunks have all been sent."""


class ActiveRequest:
    """One request in a worker, from its arrival to its reply.

    Most fields are rarely set, so they have their defaults on the class: one of these is made for every request.
    """

    request: Request = None  # type: ignore[assignment]
    encode: Callable[[Answer], Reply]
    streams = False
    """Whether its caller takes chunks as they come."""
    result: Any = None
    """What the handler gave, or the error that ended the request."""
    cancel_reason: BaseException | None = None

    request_id = ""
    """The id that the front or TorchServe knows it by."""
    is_id_given = False
    """Whether that came from the client, in a header. It then outranks the id in the body."""
    body_id = ""
    """The V2 id in the body, if the request is to be known by it."""
    size = 0
    arrived_at = 0.0
    last_chunk_at = 0.0
    spans: list[Span] | None = None
    """Kept only if the request is traced."""
    on_trial = False
    """Whether it runs alone, as a worker was lost while it held this request."""

    session: int = 0
    """The number of its session's state, if the model keeps sessions."""
    was_called = False
    """Whether a stock handler has been given it."""
    kept: bytearray | None = None
    """Is set after its first step of `continuousBatching`. It holds the chunks that are to be joined."""

    job: Any = None
    """For a `Handler`, its prepared rows."""
    chunks: Any = None
    """What has become of its chunks, once it has had one."""
    index = 0
    """Its place in TorchServe's context."""

    def __init__(self, id: int, headers: dict[str, str], codec: str) -> None:
        self.id = id
        self.headers = headers
        self.codec = codec

    @property
    def log_id(self) -> str:
        return self.body_id or self.request_id

    @property
    def has_begun(self) -> bool:
        """Whether a forward has held it, and so may have changed its session's state."""
        return self.was_called or bool(self.job and self.job.began_at)


class TensorMetadata(TypedDict):
    name: str
    datatype: str
    shape: list[int]


@dataclass(frozen=True)
class ModelInfo:
    """What a loaded model says of itself."""

    inputs: list[TensorMetadata] = field(default_factory=list)
    outputs: list[TensorMetadata] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    """The names of the inputs that may be left out."""
    parameters: dict[str, float | None] = field(default_factory=dict)
    """The declared parameters, each with its maximum."""
    element_schemas: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each input, what JSON Schema can say of an element beyond its datatype."""
    parameter_schemas: dict[str, dict[str, Any]] = field(default_factory=dict)
    text: TextFacts | None = None
    batched: bool = True
    is_declared: bool = True
    """False for a bare envelope, whose function may read anything."""
    is_stock: bool = False
    """Whether the handler was written for TorchServe. It then gets headers, and on TorchServe's APIs its rows."""
    decodes_bodies: bool = True
    """Whether such a handler gets JSON and text decoded."""
    device: str = "cpu"
    precision: str = ""
    """Empty where the handler chooses it."""
    example: str | None = None
    """A request that is known to work, as the banner shows it."""
    packed_example: str = ""
    """That request whatever its size, from `pack_example`."""
    retry: bool = True
    """Whether a request may be run twice."""
    max_rows: int = 0
    """The most rows in one forward, where the handler has such a limit."""
    unbatched_reason: str = ""
    """Why each request gets a forward to itself, if the check of batching failed."""
    equal_to_the_bit: bool | None = None
    """Whether a request gets the same bits alone and in any batch. None for a handler that has no check of it."""
    scheduling: list[str] = field(default_factory=list)
    """The request parameters that the queue acts on."""
    sessions: bool = False
    is_continuous: bool = False
    """Whether a stock handler has `continuousBatching`."""
    joins_last: list[str] = field(default_factory=list)
    """The outputs of which only the last chunk counts."""
    uses: list[str] = field(default_factory=list)
    """The models that a pipeline may call, each as NAME or NAME/VERSION."""

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> "ModelInfo":
        """Reads the JSON form, which a model's `describe` call gives."""
        return cls(**{known.name: described[known.name] for known in fields(cls) if known.name in described})
