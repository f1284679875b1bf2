"""Requests that are known to end a worker, by digest. The front keeps the list, and each taker has a copy."""

import hashlib
import time
from collections.abc import Iterable, Mapping

import numpy as np

from v2serve.envelopes.codecs.v2.raw import encode_raw
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Buffer, Request

MAX_CULPRITS = 1024
REMEMBERED_SECONDS = 600
# They differ from one try to the next, and say nothing of the request.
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

Known = dict[bytes | int, float]


def exact_digest(codec: str, headers: Mapping[str, str], body: Iterable[Buffer]) -> bytes:
    digest = hashlib.sha256(repr((codec, _telling(headers))).encode(errors="backslashreplace"))
    for piece in body:
        digest.update(piece)
    return digest.digest()


def digest_without_id(request: Request, headers: Mapping[str, str]) -> bytes:
    """Many clients give each try a new id."""
    tensors = request.inputs.values()
    outline = [(own.name, own.datatype, own.shape, own.parameters, own.from_json) for own in tensors]
    data = [
        encode_raw(own.data) if own.datatype == "BYTES" else np.ravel(own.data).view(np.uint8).data for own in tensors
    ]
    headers = {name: value for name, value in headers.items() if name != "inference-header-content-length"}
    return exact_digest(repr((outline, request.parameters, request.outputs)), headers, data)


def _telling(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted((name, value) for name, value in headers.items() if not name.lower().startswith(_TRACING_HEADERS))


class Culprits:
    """Each key has the time at which it is forgotten, on the monotonic clock that all processes share. Oldest first."""

    def __init__(self, exact: Known | None = None, sizes: Known | None = None, any_id: Known | None = None) -> None:
        self.exact = exact or {}
        self.sizes = sizes or {}
        """Of the bodies in `exact`. One of another size needs no hashing."""
        self.any_id = any_id or {}
        self._once: Known = {}

    def add(self, exact: bytes, size: int, without_id: bytes | None) -> None:
        """The id may be what did it. So it counts for nothing only once a second id has done the same."""
        _remember(self.exact, exact)
        _remember(self.sizes, size)
        if without_id:
            _remember(self.any_id if without_id in _current(self._once) else self._once, without_id)

    def has_body(self, codec: str, headers: Mapping[str, str], body: Iterable[Buffer], size: int) -> bool:
        return size in _current(self.sizes) and exact_digest(codec, headers, body) in _current(self.exact)

    def has_request(self, request: Request, headers: Mapping[str, str]) -> bool:
        return bool(_current(self.any_id)) and digest_without_id(request, headers) in self.any_id


def _remember(known: Known, key: bytes | int) -> None:
    known.pop(key, None)
    known[key] = time.monotonic() + REMEMBERED_SECONDS
    if len(known) > MAX_CULPRITS:
        del known[next(iter(known))]


def _current(known: Known) -> Known:
    while known and known[oldest := next(iter(known))] <= time.monotonic():
        del known[oldest]
    return known


def proven_culprit(how: str) -> V2Error:
    return V2Error(Kind.INTERNAL, f"this request {how} the model's worker, also when it was run again alone")


def known_culprit() -> V2Error:
    problem = f"killed or hung the model's worker when it was run alone, and is refused for {REMEMBERED_SECONDS} s"
    return V2Error(Kind.INTERNAL, f"this request was not run: one like it {problem}")
