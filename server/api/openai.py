"""OpenAI's `POST /v1/embeddings`."""

from dataclasses import replace
from functools import partial

from v2serve.envelopes.codecs.openai import read_model_name, refuse
from v2serve.envelopes.compression import is_compressed
from v2serve.envelopes.errors import V2Error
from v2serve.server.models.admission import Arrived, admit
from v2serve.server.models.repository import Repository
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, error_response
from v2serve.server.transport.inflating import inflated, joined, off_the_loop
from v2serve.server.transport.limits import Allowance, Claim, refuse_arrival

MAX_BODY_BYTES = 16 << 20
_MAX_BYTES_SCANNED_AT_ONCE = 256 << 10


class OpenAiApi:
    def __init__(self, repository: Repository, arriving: Allowance) -> None:
        self._repository = repository
        self._arriving = arriving

    async def embeddings(self, request: HttpRequest) -> HttpResponse:
        repository = self._repository
        try:
            name, arrived = await self._read(request)
            reply = await admit(repository.find(name), repository.limits, "embeddings", arrived, {})
        except V2Error as error:
            return error_response(error, refuse(error).body)
        return HttpResponse(reply.status, reply.body)

    async def _read(self, request: HttpRequest) -> tuple[str, Arrived]:
        """The model's name, and the body."""
        limits, timeout = self._repository.limits, request.timeout
        limit = min(MAX_BODY_BYTES, limits.request_bytes)
        claim = Claim(self._arriving, replace(limits, request_bytes=limit), refuse_arrival)
        try:
            pieces, _ = await request.read(limit, claim.hold)  # it holds the size once inflated
            body = await joined(pieces)
            pieces.clear()
            if is_compressed(request.header(b"content-encoding")):
                body = await inflated(body, limit)
            scan = partial(read_model_name, body)
            name = scan() if len(body) <= _MAX_BYTES_SCANNED_AT_ONCE else await off_the_loop(scan)
        finally:
            claim.release()
        return name, Arrived([body], request.arrived_at, timeout, request.connection)
