"""A port that speaks both HTTP/1.1 and gRPC, and tells them apart by each connection's first bytes."""

from collections.abc import Callable, Iterable, Mapping

from v2serve.server.limits import SizeLimits

from .connections import READ_BUFFER, Connection
from .grpc_calls import GrpcPort, Method
from .http1 import HttpPort, Responder
from .http2 import PREFACE

# No HTTP/1.1 method begins with these bytes.
_HTTP2_START = PREFACE[:3]


class DualProtocolPort(HttpPort, GrpcPort):
    def __init__(
        self,
        answer: Responder,
        methods: Mapping[str, Method],
        limits: Callable[[], SizeLimits],
        two_way: Iterable[str],
        probes: Iterable[str],
    ) -> None:
        GrpcPort.__init__(self, methods, limits, two_way, probes)
        self.answer = answer

    def connect(self) -> Connection:
        return _Undecided(self)


class _Undecided(Connection):
    """Holds a connection until its first bytes show the protocol, and then hands it over."""

    port: DualProtocolPort
    busy = is_owed = False
    _first = b""

    def get_buffer(self, sizehint: int) -> memoryview:
        return READ_BUFFER[: 16 << 10]

    def buffer_updated(self, nbytes: int) -> None:
        self._first = first = self._first + READ_BUFFER[:nbytes]
        if len(first) < len(_HTTP2_START) and _HTTP2_START.startswith(first):
            return
        successor = GrpcPort.connect(self.port) if first.startswith(_HTTP2_START) else HttpPort.connect(self.port)
        self.connection_lost(None)
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)
        memoryview(successor.get_buffer(0))[: len(first)] = first
        successor.buffer_updated(len(first))

    def end_stalled(self, before: float) -> None:
        pass
