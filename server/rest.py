"""The V2 protocol over HTTP."""

import json
import logging
import math
import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from aiohttp import web

from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error, show
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, PROTOCOL_HEADER

from .engine import Payload
from .http_body import read_body
from .model import Passage
from .openai import embeddings
from .repository import Repository

logger = logging.getLogger("v2serve")

TIMEOUT_HEADER = "X-Request-Timeout-Ms"
_MODEL = r"/v2/models/([^/]+)(?:/versions/([^/]+))?"
_NOT_FOR_HANDLERS = frozenset(
    {"host", "connection", "keep-alive", "expect", "upgrade", "te", "trailer", "transfer-encoding"}
    | {"content-length", "content-type", "content-encoding", JSON_LENGTH_HEADER, PROTOCOL_HEADER}
)
_JSON = {"Content-Type": "application/json"}

Route = Callable[..., Awaitable[web.Response]]


class RestApi:
    """A handler for aiohttp's low-level server: its router and middleware would cost more than a small model."""

    def __init__(self, repository: Repository) -> None:
        self.open_requests = 0
        self._repository = repository
        routes: list[tuple[str, str, Route]] = [
            ("POST", f"{_MODEL}/infer", self._infer),
            ("POST", "/v1/embeddings", lambda request: embeddings(request, repository)),
            ("GET", "/v2/health/live", self._live),
            ("GET", "/v2/health/ready", self._ready),
            ("GET", "(?:/v2)?", self._server_metadata),
            ("GET", f"{_MODEL}/ready", self._model_ready),
            ("GET", _MODEL, self._model_metadata),
            ("POST GET", "/v2/repository/index", self._index),
            ("POST", "/v2/repository/models/([^/]+)/(load|unload)", self._control),
        ]
        self._routes = [
            (methods.replace("GET", "GET HEAD").split(), re.compile(rf"{path}/?(?:\?.*)?").fullmatch, route)
            for methods, path, route in routes
        ]

    async def __call__(self, request: web.BaseRequest) -> web.Response:
        self.open_requests += 1
        try:
            response = await self._route(request)
        except V2Error as error:
            headers = {**_JSON, "Retry-After": "1"} if error.kind is Kind.UNAVAILABLE else _JSON
            response = web.Response(status=error.kind.http, body=error.body(), headers=headers)
        except ConnectionError:
            raise
        except Exception:
            logger.exception("the request for %s failed in the front", show(request.raw_path))
            response = _json({"error": "the server failed; its log has the traceback"}, 500)
        finally:
            self.open_requests -= 1
        if self._repository.draining:
            response.force_close()  # so that the client's next request finds another replica
        return response

    def _route(self, request: web.BaseRequest) -> Awaitable[web.Response]:
        path = request.raw_path if request.raw_path[:1] == "/" else request.rel_url.raw_path
        for methods, match, route in self._routes:
            if found := match(path):
                if request.method not in methods:
                    return _wrong_method(request.method, methods)
                return route(request, *[unquote(part) for part in found.groups("")])
        raise V2Error(Kind.NOT_FOUND, f"no route {show(path)}; inference is POST /v2/models/NAME/infer")

    async def _infer(self, request: web.BaseRequest, name: str, version: str) -> web.Response:
        limits = self._repository.limits
        given = request.headers
        with Passage(self._repository.find(name, version), limits) as passage:
            headers = {PROTOCOL_HEADER: "rest"}
            if passage.model.loaded().runner.metadata.get("reads_headers"):
                headers |= {str(key): text for key, text in given.items() if _is_for_handlers(key, text)}
            for key in (JSON_LENGTH_HEADER, "content-encoding"):
                if key in given:
                    headers[key] = given[key] if _is_plain(given[key]) else ascii(given[key])
            timeout = _timeout(given[TIMEOUT_HEADER]) if TIMEOUT_HEADER in given else None
            chunks, size = await read_body(request, limits.request_bytes, passage.hold)
            reply = await passage.call(Payload(chunks, size, headers), timeout)
        if reply.json_length is None:
            return web.Response(status=reply.status, body=reply.body, headers=_JSON)
        binary = {"Content-Type": reply.content_type, "Inference-Header-Content-Length": str(reply.json_length)}
        return web.Response(body=reply.body, headers=binary)

    async def _live(self, request: web.BaseRequest) -> web.Response:
        return _json({"live": True})

    async def _ready(self, request: web.BaseRequest) -> web.Response:
        ready = self._repository.ready
        return _json({"live": True, "ready": ready}, 200 if ready else 503)

    async def _server_metadata(self, request: web.BaseRequest) -> web.Response:
        return _json(self._repository.server_metadata())

    async def _model_ready(self, request: web.BaseRequest, name: str, version: str) -> web.Response:
        model = self._repository.find(name, version)
        if model.ready:
            return _json({"name": name, "ready": True})
        return _json({"name": name, "ready": False, "error": model.reason}, 503)

    async def _model_metadata(self, request: web.BaseRequest, name: str, version: str) -> web.Response:
        return _json(self._repository.model_metadata(name, version))

    async def _index(self, request: web.BaseRequest) -> web.Response:
        chunks, _ = await read_body(request, 1 << 16, lambda size: None)
        try:
            only_ready = json.loads(b"".join(chunks).strip() or b"{}").get("ready") is True
        except (ValueError, AttributeError, RecursionError):
            raise InvalidRequest('expected no body, or one like {"ready": true}') from None
        return _json(await self._repository.index(only_ready))

    async def _control(self, request: web.BaseRequest, name: str, action: str) -> web.Response:
        await (self._repository.load(name) if action == "load" else self._repository.unload(name))
        return _json({"name": name, action: True})


def _json(document: Any, status: int = 200) -> web.Response:
    return web.json_response(document, status=status)


async def _wrong_method(method: str, allowed: list[str]) -> web.Response:
    response = _json({"error": f"expected {allowed[0]}, got {method}"}, 405)
    response.headers["Allow"] = ", ".join(allowed)
    return response


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _is_for_handlers(name: str, value: str) -> bool:
    return name.lower() not in _NOT_FOR_HANDLERS and _is_plain(value)


def _timeout(milliseconds: str) -> float:
    try:
        if math.isfinite(value := float(milliseconds)) and value >= 0:
            return min(value / 1000, 1e6)
    except ValueError:
        pass
    raise InvalidRequest(f"expected {TIMEOUT_HEADER} as a number of milliseconds, got {show(milliseconds)}")
