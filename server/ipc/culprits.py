"""Requests that are known to end a worker, by digest. The front keeps the list, and each worker has a copy."""

import hashlib
import time
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from v2serve.envelopes.codecs.v2.raw import encode_raw
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Buffer, Request

MAX_CULPRITS = 1024
REMEMBERED_SECONDS = 600
# These headers differ from one try to the next, and say nothing of the request.
_TRACING_HEADERS = (
    "x-request-",
    "x-correlation-",
    "x-b3-",
    "x-amzn-trace",
    "x-envoy-",
    "traceparent",
    "tracestate",
    "date",
    "baggage",
)

Key = TypeVar("Key", bytes, int)


def exact_digest(codec: str, headers: Mapping[str, str], body: Iterable[Buffer]) -> bytes:
    digest = hashlib.sha256(repr((codec, _significant(headers))).encode(errors="backslashreplace"))
    for piece in body:
        digest.update(piece)
    return digest.digest()


def digest_without_id(request: Request, headers: Mapping[str, str]) -> bytes:
    """Hashes all of a request but its id, as many clients give each try a new one."""
    tensors = request.inputs.values()
    outline = [(t.name, t.datatype, t.shape, t.parameters, t.from_json) for t in tensors]
    data = [encode_raw(t.data) if t.datatype == "BYTES" else np.ravel(t.data).view(np.uint8).data for t in tensors]
    headers = {name: value for name, value in headers.items() if name != "inference-header-content-length"}
    return exact_digest(repr((outline, request.parameters, request.outputs)), headers, data)


def _significant(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted((name, value) for name, value in headers.items() if not name.lower().startswith(_TRACING_HEADERS))


class Culprits:
    """Each table maps its keys, oldest first, to the time on the monotonic clock at which they are forgotten."""

    def __init__(
        self,
        exact: dict[bytes, float] | None = None,
        sizes: dict[int, float] | None = None,
        any_id: dict[bytes, float] | None = None,
    ) -> None:
        self.exact = exact or {}
        self.sizes = sizes or {}
        """The sizes of the bodies in `exact`. A body of another size needs no hashing."""
        self.any_id = any_id or {}
        self._seen_with_one_id: dict[bytes, float] = {}

    def add(self, exact: bytes, size: int, without_id: bytes | None) -> None:
        """The id itself may be the cause, so all ids are refused only after a crash with a second id."""
        _remember(self.exact, exact)
        _remember(self.sizes, size)
        if without_id:
            is_repeat = without_id in _current(self._seen_with_one_id)
            _remember(self.any_id if is_repeat else self._seen_with_one_id, without_id)

    def has_body(self, codec: str, headers: Mapping[str, str], body: Iterable[Buffer], size: int) -> bool:
        return size in _current(self.sizes) and exact_digest(codec, headers, body) in _current(self.exact)

    def has_request(self, request: Request, headers: Mapping[str, str]) -> bool:
        return bool(_current(self.any_id)) and digest_without_id(request, headers) in self.any_id


def _remember(known: dict[Key, float], key: Key) -> None:
    known.pop(key, None)
    known[key] = time.monotonic() + REMEMBERED_SECONDS
    if len(known) > MAX_CULPRITS:
        del known[next(iter(known))]


def _current(known: dict[Key, float]) -> dict[Key, float]:
    while known and next(iter(known.values())) <= time.monotonic():
        del known[next(iter(known))]
    return known


def proven_culprit(how: str) -> V2Error:
    return V2Error(Kind.INTERNAL, f"this request {how} the model's worker, also when it was run again alone")


def known_culprit() -> V2Error:
    problem = f"killed or hung the model's worker when it was run alone, and is refused for {REMEMBERED_SECONDS} s"
    return V2Error(Kind.INTERNAL, f"this request was not run: one like it {problem}")
