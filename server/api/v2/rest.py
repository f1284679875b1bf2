"""The V2 protocol over HTTP."""

import json
from typing import Any

from v2serve.envelopes.errors import InvalidRequest, V2Error, show
from v2serve.server.api import handler_headers
from v2serve.server.api.auth import Access, Gate
from v2serve.server.api.events import Events, plain_response, prefers_events
from v2serve.server.api.routing import Route
from v2serve.server.api.tickets import ticket_for_upload
from v2serve.server.api.whole_bodies import read_whole
from v2serve.server.limits import Allowance
from v2serve.server.models.repository import Repository
from v2serve.server.transport.bodies import Body
from v2serve.server.transport.deflating import ENCODINGS, compressed
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, json_response

MODEL_PATH = r"/v2/models/([^/]+)(?:/versions/([^/]+))?"


class RestApi:
    def __init__(self, repository: Repository, arriving: Allowance, gate: Gate) -> None:
        self._gate = gate
        self._repository = repository
        self._arriving = arriving

    def routes(self) -> list[Route]:
        return [
            Route("POST", f"{MODEL_PATH}/infer", self._infer),
            Route("POST", f"{MODEL_PATH}/(generate|generate_stream)", self._stream),
            Route("GET", "/v2/health/live", self._live, access=Access.PROBE),
            Route("GET", "/v2/health/ready", self._ready, access=Access.PROBE),
            Route("GET", "/v2", self._server_metadata),
            Route("GET", "", self._root, access=Access.PING),
            Route("GET", f"{MODEL_PATH}/ready", self._model_ready, access=Access.PROBE),
            Route("GET", MODEL_PATH, self._model_metadata),
            Route("POST GET", "/v2/repository/index", self._index, access=Access.INSPECT),
            Route("POST", "/v2/repository/models/([^/]+)/(load|unload)", self._control, access=Access.CHANGE),
        ]

    async def _infer(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        if b"accept" in request.headers and prefers_events(request.headers[b"accept"]):
            return await self._stream(request, name, version, "rest_stream")
        model = self._repository.find(name, version)
        if model.is_unknown:
            await model.learn(request.timeout)
        headers = handler_headers.on_v2(model, request)
        reply = await model.submit(ticket_for_upload(request, self._repository.limits, "rest", headers, version))
        encoding = request.headers.get(b"accept-encoding")
        if encoding in ENCODINGS:
            return await compressed(plain_response(reply), encoding)
        return plain_response(reply)

    async def _stream(self, request: HttpRequest, name: str, version: str, codec: str) -> HttpResponse:
        model, events = self._repository.find(name, version), Events(request)
        if model.is_unknown:
            await model.learn(request.timeout)
        headers = handler_headers.on_v2(model, request)
        ticket = ticket_for_upload(request, self._repository.limits, codec, headers, version, events)
        try:
            return events.end(await model.submit(ticket))
        except V2Error as error:
            return events.fail(error)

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
        # A caller with no key is not told the other models' names, or a load's error.
        is_stranger = self._gate.is_stranger(request)
        try:
            model = self._repository.find(name, version)
        except V2Error as error:
            if is_stranger:
                raise V2Error(error.kind, "no such model is loaded") from None
            raise
        if model.ready:
            return json_response({"name": name, "ready": True})
        reason = "it is not ready" if is_stranger else model.reason
        return json_response({"name": name, "ready": False, "error": reason}, 503)

    async def _model_metadata(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        return json_response(await self._repository.model_metadata(name, version))

    async def _index(self, request: HttpRequest) -> HttpResponse:
        body = await self._read_whole(request, 1 << 16)
        try:
            only_ready = json.loads(body).get("ready") is True
        except (ValueError, AttributeError, RecursionError):
            raise InvalidRequest('expected no body, or one like {"ready": true}') from None
        return json_response(await self._repository.index(only_ready))

    async def _control(self, request: HttpRequest, name: str, action: str) -> HttpResponse:
        repository = self._repository
        repository.allow_control(name)
        parameters = _parameters(await self._read_whole(request, repository.limits.request_bytes), repository)
        request.body = Body()  # frees the body, as a load may take minutes
        notes = await (repository.load(name, parameters) if action == "load" else repository.unload(name, parameters))
        return json_response({"name": name, action: True, **notes})

    async def _read_whole(self, request: HttpRequest, limit: int) -> bytes:
        body, _ = await read_whole(request, self._repository.limits, self._arriving, bytes, limit)
        return body.strip() or b"{}"


def _parameters(body: bytes, repository: Repository) -> dict[str, Any]:
    """Reads the body of a load or an unload."""
    most = repository.limits.small_message_bytes
    if len(body) > most:
        raise InvalidRequest(f"expected a body of at most {most} bytes: a load takes no file: parameters")
    try:
        fields = json.loads(body)
        parameters = {**(fields.pop("parameters", None) or {})}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InvalidRequest('expected no body, or one like {"parameters": {"config": "{...}"}}') from None
    misplaced = [name for name, value in fields.items() if value is not None]
    if misplaced:
        raise InvalidRequest(f'expected only "parameters" in the body, got {show(misplaced)}')
    return parameters
