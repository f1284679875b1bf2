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
from v2serve.server.transport.http1 import Responder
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

    def over_http(self, answer: Responder) -> Responder:
        async def logged(request: HttpRequest) -> HttpResponse:
            status = CANCELLED
            self._begin(request.request_id, request.headers)
            try:
                response = await answer(request)
                status = response.status
                return response
            finally:  # the query is left out, as it may hold a secret
                self._end(request, request.method, request.target.partition("?")[0], status)

        return logged if self._logs_access or self._tracer else answer

    def over_grpc(self, path: str, method: Method) -> Method:
        async def logged(call: Call) -> bytes | None:
            code = Kind.INTERNAL.grpc_code
            self._begin(call.request_id, call.headers)
            try:
                last, code = await method(call), 0
                return last
            except (V2Error, asyncio.CancelledError) as error:
                code = grpc_code(error) if isinstance(error, V2Error) else _GRPC_CANCELLED
                raise
            finally:
                self._end(call, "gRPC", path, code)

        return logged if self._logs_access or self._tracer else method

    def _begin(self, request_id: RequestId, headers: Mapping[bytes, bytes]) -> None:
        if self._tracer:
            request_id.trace = self._tracer.prepare(headers)

    def _end(self, request: HttpRequest | Call, method: str, path: str, status: int) -> None:
        request_id, path = request.request_id, path[:_MAX_PATH_LENGTH]
        if request_id.trace:
            request_id.trace.end(method, path, status, request_id.id)
        if self._logs_access:
            fields = {"peer": request.connection.peer, "method": method, "path": path, "status": status}
            fields |= {"ms": round(1000 * (time.monotonic() - request.arrived_at), 1), **request_id.in_log}
            if request_id.model:
                fields["model"] = request_id.model
            # The record is made by hand, as looking for the caller's line would double its cost.
            _access.handle(_access.makeRecord(ACCESS_LOGGER, logging.INFO, "", 0, _LINE % fields, (), None, "", fields))
