"""Requests and responses, decoded; payloads and replies, still bytes.

None is frozen: each is made for one request, and a frozen class takes several times as long to make.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .datatypes import Array
from .errors import V2Error

Buffer = bytes | bytearray | memoryview
Parameters = dict[str, Any]

JSON_LENGTH_HEADER = "inference-header-content-length"
# Set by v2serve's own front, to "rest" or "grpc". Replies to it carry it back, which tells them from TorchServe's.
PROTOCOL_HEADER = "v2serve-protocol"
STATS_HEADER = "v2serve-stats"
DESCRIBE_HEADER = "describe"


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

    def __getitem__(self, name: str) -> Array:
        return self.inputs[name].data

    def __contains__(self, name: str) -> bool:
        return name in self.inputs


@dataclass(slots=True)
class Response:
    """Named outputs, with parameters for the reply."""

    outputs: Mapping[str, Any]
    parameters: Mapping[str, Any] | None = None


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
    """What goes back to one client. An error's body is V2's JSON, whatever the protocol."""

    status: int
    body: bytes
    json_length: int | None = None
    """Set where binary tensors follow the JSON."""

    @classmethod
    def of_error(cls, error: V2Error) -> "Reply":
        return cls(error.kind.http, error.body())

    @property
    def content_type(self) -> str:
        return "application/json" if self.json_length is None else "application/octet-stream"
