"""The V2 protocol over HTTP."""

import json
import logging
import re
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from urllib.parse import unquote

from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error, show
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, Buffer
from v2serve.server.models.admission import admit
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.transport.bodies import Body
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, error_response, json_response
from v2serve.server.transport.limits import Allowance, Claim, refuse_arrival

from .events import Events, plain_response
from .openai import OpenAiApi

logger = logging.getLogger("v2serve")

_MODEL = r"/v2/models/([^/]+)(?:/versions/([^/]+))?"
_OPENAI = "(?:/openai)?/v1"
_FOR_THE_ENVELOPE = [(name.encode(), name) for name in (JSON_LENGTH_HEADER, "content-encoding")]
_NOT_FOR_HANDLERS = frozenset(
    {"host", "connection", "keep-alive", "expect", "upgrade", "te", "trailer", "transfer-encoding", "http2-settings"}
    | {"content-length", "content-type", "content-encoding", JSON_LENGTH_HEADER}
)

Route = Callable[..., Awaitable[HttpResponse]]


class RestApi:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._arriving = Allowance()
        """For the bodies whose model is not known until they are whole, or that have none."""
        openai = OpenAiApi(repository, self._arriving)
        routes: list[tuple[str, str, Route]] = [
            ("POST", f"{_MODEL}/infer", self._infer),
            ("POST", f"{_MODEL}/(generate|generate_stream)", self._generate),
            ("POST", f"{_OPENAI}/embeddings", partial(openai.answer, "embeddings")),
            ("POST", f"{_OPENAI}/completions", partial(openai.answer, "completions")),
            ("POST", f"{_OPENAI}/chat/completions", partial(openai.answer, "chat")),
            ("GET", f"{_OPENAI}/models", openai.models),
            ("GET", f"{_OPENAI}/models/([^/]+)", openai.model),
            ("GET", "/v2/health/live", self._live),
            ("GET", "/v2/health/ready", self._ready),
            ("GET", "(?:/v2)?", self._server_metadata),
            ("GET", f"{_MODEL}/ready", self._model_ready),
            ("GET", _MODEL, self._model_metadata),
            ("POST GET", "/v2/repository/index", self._index),
            ("POST", "/v2/repository/models/([^/]+)/(load|unload)", self._control),
        ]
        self._routes = [
            (methods.replace("GET", "GET HEAD").split(), re.compile(f"(?:https?://[^/]*)?{path}/?").fullmatch, route)
            for methods, path, route in routes
        ]
        self._find_route = lru_cache(256)(self._match_route)

    async def __call__(self, request: HttpRequest) -> HttpResponse:
        try:
            methods, route, arguments = self._find_route(request.target)
            if request.method not in methods:
                return _wrong_method(request.method, methods)
            return await route(request, *arguments)
        except V2Error as error:
            return error_response(error)
        except Exception:
            logger.exception("the request for %s failed in the front", show(request.target))
            if request.is_answering:  # only a broken connection can still tell that it failed
                request.connection.transport.abort()
            return json_response({"error": "the server failed; its log has the traceback"}, 500)

    def _match_route(self, target: str) -> tuple[list[str], Route, list[str]]:
        path = target.partition("?")[0]
        for methods, match, route in self._routes:
            if found := match(path):
                return methods, route, [unquote(part) for part in found.groups("")]
        raise V2Error(Kind.NOT_FOUND, f"no route {show(path)}; inference is POST /v2/models/NAME/infer")

    async def _infer(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        model, limits = self._repository.find(name, version), self._repository.limits
        headers = _headers_for(model, request)
        if request.headers.get(b"accept") != b"text/event-stream":
            return plain_response(await admit(model, limits, "rest", request, headers))
        events = Events(request)
        return await events.respond(admit(model, limits, "rest_stream", request, headers, events))

    async def _generate(self, request: HttpRequest, name: str, version: str, codec: str) -> HttpResponse:
        model, events = self._repository.find(name, version), Events(request)
        headers = _headers_for(model, request)
        return await events.respond(admit(model, self._repository.limits, codec, request, headers, events))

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


def _wrong_method(method: str, allowed: list[str]) -> HttpResponse:
    response = json_response({"error": f"expected {allowed[0]}, got {method}"}, 405)
    response.headers += f"Allow: {', '.join(allowed)}\r\n".encode()
    return response


def _headers_for(model: Model, request: HttpRequest) -> dict[str, str]:
    headers = _for_handlers(request.fields) if model.instance and model.instance.runner.info.reads_headers else {}
    for key, own_name in _FOR_THE_ENVELOPE:
        if key in request.headers:
            text = request.header(key) or ""
            headers[own_name] = text if _is_plain(text) else ascii(text)
    return headers


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _for_handlers(fields: list[tuple[bytes, bytes]]) -> dict[str, str]:
    decoded = ((name.decode("latin-1"), value.decode("latin-1").strip()) for name, value in fields)
    return {name: value for name, value in decoded if name.lower() not in _NOT_FOR_HANDLERS and _is_plain(value)}
