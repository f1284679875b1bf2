"""OpenAI's routes."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from v2serve.envelopes.codecs.openai import read_model_name, refuse
from v2serve.envelopes.compression import is_compressed
from v2serve.envelopes.messages import Reply
from v2serve.server.models.admission import Arrived, admit
from v2serve.server.models.repository import Repository
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, json_response
from v2serve.server.transport.inflating import inflated, joined, off_the_loop
from v2serve.server.transport.limits import Allowance, Claim, refuse_arrival

from .events import Events
from .routing import Route

MAX_BODY_BYTES = 16 << 20
_MAX_BYTES_SCANNED_AT_ONCE = 256 << 10


class OpenAiApi:
    def __init__(self, repository: Repository, arriving: Allowance) -> None:
        self._repository = repository
        self._arriving = arriving
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        """KServe's V1 answers `/v1/models` for both."""
        codecs = {"embeddings": "embeddings", "completions": "completions", "chat/completions": "chat"}
        return [
            *(
                Route("POST", f"(?:/openai)?/v1/{path}", partial(self.answer, codec), refuse)
                for path, codec in codecs.items()
            ),
            Route("GET", "(?:/openai)?/v1/models", self._models, refuse),
            Route("GET", "(?:/openai)?/v1/models/([^/]+)", self._model, refuse),
        ]

    async def answer(self, codec: str, request: HttpRequest) -> HttpResponse:
        events = Events(request, refuse)

        async def ask() -> Reply:
            name, arrived = await self._read(request)
            return await admit(self._repository.find(name), self._repository.limits, codec, arrived, {}, events)

        response = await events.respond(ask())
        if response.status == 500:  # its client would try twice more, to the same end
            response.headers += b"X-Should-Retry: false\r\n"
        return response

    def listed(self) -> dict[str, Any]:
        names = dict.fromkeys(model.name for model in self._repository.models)
        return {"object": "list", "data": list(map(self.describe, names))}

    async def _models(self, request: HttpRequest) -> HttpResponse:
        return json_response(self.listed())

    async def _model(self, request: HttpRequest, name: str) -> HttpResponse:
        return json_response(self.describe(self._repository.find(name).name))

    def describe(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "v2serve"}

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
        return name, Arrived([body], request.arrived_at, timeout, request.connection, request.tag)
