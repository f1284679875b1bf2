"""The V2 protocol over HTTP."""

import json

from v2serve.envelopes.errors import InvalidRequest
from v2serve.envelopes.messages import Buffer
from v2serve.server.models.admission import admit
from v2serve.server.models.repository import Repository
from v2serve.server.transport.bodies import Body
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, json_response
from v2serve.server.transport.limits import Allowance, Claim, refuse_arrival

from . import handler_headers
from .events import Events, plain_response
from .routing import Route

_MODEL = r"/v2/models/([^/]+)(?:/versions/([^/]+))?"


class RestApi:
    def __init__(self, repository: Repository, arriving: Allowance) -> None:
        self._repository = repository
        self._arriving = arriving

    def routes(self) -> list[Route]:
        return [
            Route("POST", f"{_MODEL}/infer", self._infer),
            Route("POST", f"{_MODEL}/(generate|generate_stream)", self._generate),
            Route("GET", "/v2/health/live", self._live),
            Route("GET", "/v2/health/ready", self._ready),
            Route("GET", "/v2", self._server_metadata),
            Route("GET", "", self._root),
            Route("GET", f"{_MODEL}/ready", self._model_ready),
            Route("GET", _MODEL, self._model_metadata),
            Route("POST GET", "/v2/repository/index", self._index),
            Route("POST", "/v2/repository/models/([^/]+)/(load|unload)", self._control),
        ]

    async def _infer(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        model, limits = self._repository.find(name, version), self._repository.limits
        headers = handler_headers.on_v2(model, request)
        if request.headers.get(b"accept") != b"text/event-stream":
            return plain_response(await admit(model, limits, "rest", request, headers, None, version))
        events = Events(request)
        return await events.respond(admit(model, limits, "rest_stream", request, headers, events, version))

    async def _generate(self, request: HttpRequest, name: str, version: str, codec: str) -> HttpResponse:
        model, events = self._repository.find(name, version), Events(request)
        headers = handler_headers.on_v2(model, request)
        return await events.respond(admit(model, self._repository.limits, codec, request, headers, events, version))

    async def _root(self, request: HttpRequest) -> HttpResponse:
        """KServe's V1 asks here whether the server is live."""
        return json_response({"status": "alive", **self._repository.server_metadata()})

    async def _live(self, request: HttpRequest) -> HttpResponse:
        return json_response({"live": True})

    async def _ready(self, request: HttpRequest) -> HttpResponse:
        ready = self._repository.ready
        return json_response({"live": True, "ready": ready}, 200 if ready else 503)

    async def _server_metadata(self, request: HttpRequest) -> HttpResponse:
        return json_response(self._repository.server_metadata())

    async def _model_ready(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        model = self._repository.find(name, version)
        if model.ready:
            return json_response({"name": name, "ready": True})
        return json_response({"name": name, "ready": False, "error": model.reason}, 503)

    async def _model_metadata(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        return json_response(self._repository.model_metadata(name, version))

    async def _index(self, request: HttpRequest) -> HttpResponse:
        chunks = await self._read_whole(request, 1 << 16)
        try:
            only_ready = json.loads(b"".join(chunks).strip() or b"{}").get("ready") is True
        except (ValueError, AttributeError, RecursionError):
            raise InvalidRequest('expected no body, or one like {"ready": true}') from None
        return json_response(await self._repository.index(only_ready))

    async def _control(self, request: HttpRequest, name: str, action: str) -> HttpResponse:
        await self._read_whole(request, self._repository.limits.request_bytes)  # a load may take minutes
        request.body = Body()
        await (self._repository.load(name) if action == "load" else self._repository.unload(name))
        return json_response({"name": name, action: True})

    async def _read_whole(self, request: HttpRequest, limit: int) -> list[Buffer]:
        claim = Claim(self._arriving, self._repository.limits, refuse_arrival)
        try:
            return (await request.read(limit, claim.hold))[0]
        finally:
            claim.release()
