"""The access log and the traces: what is recorded of each call, on either transport."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.server.ipc.messages import CANCELLED
from v2serve.server.logs import ACCESS_LOGGER
from v2serve.server.transport.grpc_calls import Call, Method, grpc_code
from v2serve.server.transport.http1 import Answer
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse

if TYPE_CHECKING:
    from .tracing import Tracer

_GRPC_CANCELLED = 1
_MAX_PATH_LENGTH = 256
_LINE = "%(peer)s %(method)s %(path)s %(status)d %(ms).1f ms, request %(request_id)r"
_access = logging.getLogger(ACCESS_LOGGER)


class CallLog:
    def __init__(self, logs_access: bool, tracer: "Tracer | None") -> None:
        self._logs_access = logs_access
        self._tracer = tracer

    def over_http(self, answer: Answer) -> Answer:
        async def witnessed(request: HttpRequest) -> HttpResponse:
            status = CANCELLED
            self._begin(request.tag, request.headers)
            try:
                status = (response := await answer(request)).status
                return response
            finally:  # a query may hold a secret
                self._end(request, request.method, request.target.partition("?")[0], status)

        return witnessed if self._logs_access or self._tracer else answer

    def over_grpc(self, path: str, method: Method) -> Method:
        async def witnessed(call: Call) -> bytes | None:
            code = Kind.INTERNAL.grpc_code
            self._begin(call.tag, call.headers)
            try:
                last, code = await method(call), 0
                return last
            except (V2Error, asyncio.CancelledError) as error:
                code = grpc_code(error) if isinstance(error, V2Error) else _GRPC_CANCELLED
                raise
            finally:
                self._end(call, "gRPC", path, code)

        return witnessed if self._logs_access or self._tracer else method

    def _begin(self, tag: RequestId, headers: Mapping[bytes, bytes]) -> None:
        if self._tracer:
            tag.trace = self._tracer.prepare(headers)

    def _end(self, request: HttpRequest | Call, method: str, path: str, status: int) -> None:
        tag, path = request.tag, path[:_MAX_PATH_LENGTH]
        if tag.trace:
            tag.trace.end(method, path, status, tag)
        if self._logs_access:
            fields = {"peer": request.connection.peer, "method": method, "path": path, "status": status}
            fields |= {"ms": round(1000 * (time.monotonic() - request.arrived_at), 1), **tag.in_log}
            fields |= {"model": tag.model} if tag.model else {}
            # Made by hand, as looking for the caller's line would double its cost.
            _access.handle(_access.makeRecord(ACCESS_LOGGER, logging.INFO, "", 0, _LINE % fields, (), None, "", fields))
