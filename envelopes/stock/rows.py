"""Requests that reach a stock handler as TorchServe's own rows, and its results in the form that TorchServe sends."""

import hashlib
import io
import json
import re
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from v2serve.envelopes.codecs.torchserve.errors import TorchServeError
from v2serve.envelopes.errors import Kind, StatusError, V2Error, show
from v2serve.envelopes.messages import Head, Reply, Request
from v2serve.envelopes.outputs import is_torch_tensor

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# With `indent`, json does without its encoder in C.
_encode_one_a_line = json.JSONEncoder(separators=(",\n  ", ": ")).encode
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_SERVERS_HEADERS = (
    "content-length",
    "transfer-encoding",
    "connection",
    "keep-alive",
    "upgrade",
    "x-request-id",
    "date",
)


@dataclass(slots=True)
class RowsRequest(Request):
    """The rows are kept in `parameters`, as a request that kills its worker is recognised by those."""

    content_types: dict[str, str] = field(default_factory=dict)
    """The content type of each field of a row."""
    streams: bool = False
    has_status: bool = True
    listed_as: str = ""
    """On KServe's V1, each row has a result, and the reply lists them under this key."""

    @classmethod
    def of(
        cls, rows: list[Any], content_types: dict[str, str], streams: bool, has_status: bool = True
    ) -> "RowsRequest":
        return cls({}, parameters={"rows": rows}, content_types=content_types, streams=streams, has_status=has_status)

    @property
    def rows(self) -> list[Any]:
        return list(self.parameters["rows"])


def as_sent(result: Any) -> bytes:
    try:
        if isinstance(result, bytes | bytearray | str):
            return result.encode() if isinstance(result, str) else bytes(result)
        if is_torch_tensor(result):
            # A row that is a view would be saved with the whole batch, which holds its neighbours' results.
            file = io.BytesIO()
            sys.modules["torch"].save(result.clone(), file)
            return file.getvalue()
        if type(result) is list and result and set(map(type, result)) <= {float, int, str}:
            return f"[\n  {_encode_one_a_line(result)[1:-1]}\n]".encode()
        return json.dumps(result, indent=2).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise TorchServeError(503, "InternalServer", "Unsupported model output data type.") from error


def head_of(processor: Any) -> tuple[int, Head]:
    """The status, its phrase and the headers that the handler set."""
    status, phrase = processor.get_response_status_code() or 200, str(processor.get_response_status_phrase() or "")
    headers = processor.get_response_headers()
    if not headers and not phrase and status == 200:
        return 200, ("", {})
    headers = {str(name): str(value) for name, value in headers.items()}
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or _CONTROLS.search(value):
            raise V2Error(
                Kind.INTERNAL, f"the handler set the header {show(name)} to {show(value)}, which is not valid"
            )
    if not isinstance(status, int) or not 200 <= status <= 999:
        raise V2Error(Kind.INTERNAL, f"the handler set the status {show(status)}, which is not valid")
    kept = {name: value for name, value in headers.items() if name.lower() not in _SERVERS_HEADERS}
    return int(status), (_CONTROLS.sub(" ", phrase), kept)


def as_torchserve_fails(error: BaseException) -> V2Error:
    if isinstance(error, V2Error) and not isinstance(error, HandlerFailure):
        return error
    if isinstance(error, HandlerFailure):
        return TorchServeError(507 if error.status == 413 else error.status, "InternalServer", error.as_torchserve_says)
    if isinstance(error, MemoryError) or "CUDA" in str(error):
        return TorchServeError(507, "InternalServer", "Out of resources")
    return TorchServeError(503, "InternalServer", "Prediction failed")


class HandlerFailure(StatusError):
    """A failure for which TorchServe has its own status and words."""

    def __init__(self, kind: Kind, message: str, status: int, as_torchserve_says: str) -> None:
        super().__init__(kind, message)
        self.status = status if 400 <= status <= 999 else 500
        self.as_torchserve_says = as_torchserve_says


class SentChunks:
    """The chunks that one request's caller has had. A second try must begin with the same, which are then left out."""

    def __init__(self) -> None:
        self.count = self._repeated = 0
        self._digest = self._digest_again = hashlib.sha256()

    def begin_again(self) -> None:
        self._repeated, self._digest_again = 0, hashlib.sha256()

    def is_new(self, chunk: bytes) -> bool:
        if self._repeated < self.count:
            self._repeated += 1
            self._digest_again.update(chunk)
            return False
        self.check()
        self.count = self._repeated = self.count + 1
        self._digest.update(chunk)
        self._digest_again = self._digest
        return True

    def check(self) -> None:
        if self._repeated < self.count or self._digest.digest() != self._digest_again.digest():
            raise V2Error(Kind.UNAVAILABLE, "this stream's batch failed, and when run again it gave other chunks")


class ChunkSocket:
    """Stands in `context.cl_socket`, to which `send_intermediate_predict_response` writes in TorchServe's framing."""

    def __init__(self, take: Callable[[int, str, list[tuple[str, bytes]]], None]) -> None:
        """`take` is given the call's status and message, and each request's id with its chunk."""
        self._take = take

    def sendall(self, message: bytes) -> None:
        frame = io.BytesIO(message)

        def number() -> int:
            return int(struct.unpack("!i", frame.read(4))[0])

        def chunks() -> Iterator[tuple[str, bytes]]:
            while (size := number()) >= 0:
                request_id, _content_type, _status = frame.read(size).decode(), frame.read(number()), number()
                frame.read(number())  # the phrase, which like the headers is read from the context
                for _ in range(2 * number()):
                    frame.read(number())
                yield request_id, frame.read(number())

        self._take(number(), frame.read(number()).decode(), list(chunks()))


def reply_of(request: RowsRequest, result: Any, status: int, head: Head) -> Reply:
    if not request.listed_as:
        return Reply(status, as_sent(result), head=head) if request.has_status else Reply(200, as_sent(result))
    phrase, headers = head
    is_typed = any(name.lower() == "content-type" for name in headers)
    return Reply(
        status,
        as_sent({request.listed_as: result}),
        head=(phrase, headers if is_typed else headers | {"content-type": "application/json"}),
    )
