"""Finds a request's route among those of all the APIs on one port, and gives each error its API's form."""

import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from v2serve.envelopes.codecs.openai.common import refuse_unknown_route
from v2serve.envelopes.codecs.torchserve.errors import as_java_writes
from v2serve.envelopes.errors import Kind, StatusError, V2Error, show
from v2serve.envelopes.messages import Reply
from v2serve.server.transport.http_messages import JSON_TYPE, HttpRequest, HttpResponse, error_response, json_response

from .auth import Access, Gate, InvalidToken

logger = logging.getLogger("v2serve")

# Longer targets are not remembered, or any caller could fill the cache with megabytes.
_MAX_CACHED_TARGET = 512


class Route(NamedTuple):
    methods: str
    """The methods, with spaces between them. An empty text allows any."""
    path: str
    """A pattern, whose groups are passed to `answer` after the request."""
    answer: Callable[..., Awaitable[HttpResponse]]
    refuse: Callable[[V2Error], Reply] = Reply.of_error
    access: Access = Access.USE


class _WrongMethod(StatusError):
    status = 405


class Router:
    def __init__(self, routes: Sequence[Route], responses: list[int], gate: Gate) -> None:
        """The router counts each response in `responses`, by the first digit of the status."""
        self._routes = [(re.compile(f"(?:https?://[^/]*)?(?:{route.path})/?").fullmatch, route) for route in routes]
        self._responses = responses
        self._gate = gate
        self._find = lru_cache(256)(self._match)

    async def __call__(self, request: HttpRequest) -> HttpResponse:
        find = self._find if len(request.target) <= _MAX_CACHED_TARGET else self._match
        route, arguments = find(request.method, request.target)
        gate = self._gate
        if gate.origins:
            preflight = gate.origins.allow(request)
            if preflight:
                return preflight
        try:
            if gate.has_keys or b"origin" in request.headers:
                gate.check(request, route.access)
            response = await route.answer(request, *arguments)
        except InvalidToken as error:
            response = _refuse_token(request, error)
        except V2Error as error:
            response = error_response(error, route.refuse(error))
        except Exception:
            request_id, path = request.request_id, show(request.target.partition("?")[0])
            logger.exception("request %r for %s failed in the front", request_id.id, path, extra=request_id.in_log)
            if request.is_answering:  # only a broken connection can still tell that it failed
                request.connection.transport.abort()
            failure = V2Error(Kind.INTERNAL, "the server failed; its log has the traceback")
            response = error_response(failure, route.refuse(failure))
        self._responses[response.status // 100] += 1
        return response

    def _match(self, method: str, target: str) -> tuple[Route, list[str]]:
        path, other = target.partition("?")[0], None
        for match, route in self._routes:
            found = match(path)
            if found:
                if not route.methods or method in _allowed(route):
                    return route, [unquote(part) for part in found.groups("")]
                other = other or route
        return Route("", "", _refuse_method(other) if other else _refuse_path, access=Access.UNKNOWN), []


def _allowed(route: Route) -> list[str]:
    return route.methods.replace("GET", "GET HEAD").split()


def _refuse_method(route: Route) -> Callable[[HttpRequest], Awaitable[HttpResponse]]:
    async def answer(request: HttpRequest) -> HttpResponse:
        body = route.refuse(_WrongMethod(Kind.INVALID, f"expected {_allowed(route)[0]}, got {request.method}")).body
        return HttpResponse(405, body, JSON_TYPE + f"Allow: {', '.join(_allowed(route))}\r\n".encode())

    return answer


def _refuse_token(request: HttpRequest, error: InvalidToken) -> HttpResponse:
    """The refusal has TorchServe's form on every route. V2's and OpenAI's clients also get the `error` they read."""
    fields = {"code": error.status, "type": "InvalidKeyException", "message": error.message}
    if request.target.startswith(("/v", "/openai/", "/rerank", "/tei/", "/embed", "/tokenize", "/info")):
        fields["error"] = f"{error.message}: {error.cure}"
    return HttpResponse(error.status, as_java_writes(fields))


async def _refuse_path(request: HttpRequest) -> HttpResponse:
    """The refusal has a form that both V2's clients and TorchServe's can read, except under OpenAI's paths."""
    if request.target.startswith(("/v1/", "/openai/")):
        return HttpResponse(404, refuse_unknown_route(request.method, request.target.partition("?")[0]).body)
    problem = f"no route {show(request.target.partition('?')[0])}; inference is POST /v2/models/NAME/infer"
    if request.target.startswith("/v"):
        return json_response({"error": problem}, 404)
    return json_response({"error": problem, "code": 404, "type": "ResourceNotFoundException", "message": problem}, 404)
