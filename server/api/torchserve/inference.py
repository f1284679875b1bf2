"""TorchServe's inference API over HTTP."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from urllib.parse import parse_qs

from v2serve.envelopes.codecs.torchserve.errors import TorchServeError, as_java_writes, refuse
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import QUERY_HEADER, Head, Reply
from v2serve.server.api import handler_headers
from v2serve.server.api.auth import Access
from v2serve.server.api.routing import Route
from v2serve.server.models.admission import admit
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.transport.http_messages import JSON_TYPE, HttpRequest, HttpResponse, error_response

# With a `service_envelope`, TorchServe applies it on every route.
_ENVELOPE_CODECS = {"kservev2": "rest", "kserve": "v1", "json": "v1_b64", "body": "predictions_body"}
_NO_CACHING = (
    b"Pragma: no-cache\r\nCache-Control: no-cache; no-store, must-revalidate, private\r\n"
    b"Expires: Thu, 01 Jan 1970 00:00:00 UTC\r\n"
)
_ANY_METHOD = "POST PUT GET DELETE PATCH"


def torchserve_route(
    methods: str, path: str, answer: Callable[..., Awaitable[HttpResponse]], access: Access = Access.USE
) -> Route:
    async def with_its_headers(request: HttpRequest, *arguments: str) -> HttpResponse:
        try:
            response = await answer(request, *arguments)
        except V2Error as error:
            response = error_response(error, refuse(error))
        response.headers += _NO_CACHING
        return response

    return Route(methods, path, with_its_headers, refuse, access)


def java_response(document: object, status: int = 200) -> HttpResponse:
    return HttpResponse(status, as_java_writes(document))


def find(repository: Repository, name: str, version: str = "") -> Model:
    try:
        return repository.find(name, version)
    except V2Error as error:
        if error.kind is not Kind.NOT_FOUND:
            raise
        if repository.versions(name):
            raise TorchServeError(
                404, "ModelVersionNotFound", f"Model version: {version} does not exist for model: {name}"
            ) from None
        raise TorchServeError(404, "ModelNotFound", f"Model not found: {name}") from None


def health(repository: Repository) -> dict[str, str]:
    return {"status": "Healthy" if repository.is_healthy else "Unhealthy"}


def as_response(reply: Reply) -> HttpResponse:
    if reply.head is None:
        return HttpResponse(reply.status, reply.body, JSON_TYPE)
    has_body = reply.status not in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)
    return HttpResponse(reply.status, reply.body if has_body else b"", _lines(reply.head), reply.head[0])


class TorchServeApi:
    def __init__(self, repository: Repository, envelope: Callable[[], str]) -> None:
        self._repository = repository
        self._envelope = envelope

    def routes(self) -> list[Route]:
        return [
            torchserve_route(_ANY_METHOD, "/(predictions|explanations)/([^/]+)(?:/([^/]+)(?:/(.*?))?)?", self._predict),
            torchserve_route("GET POST", "/ping", self._ping, Access.PING),
            torchserve_route(_ANY_METHOD, "/invocations()()", self._invoke),
            torchserve_route("POST", "/models/([^/]+)()/invoke", self._invoke),
            torchserve_route("POST PUT", "/(?!v2/|models/)([^/]+)(?:/([^/]+))?/predict", self._invoke),
        ]

    async def _ping(self, request: HttpRequest) -> HttpResponse:
        return java_response(health(self._repository), 200 if self._repository.is_healthy else 500)

    async def _predict(self, request: HttpRequest, route: str, name: str, version: str, more: str) -> HttpResponse:
        model, explains = find(self._repository, name, version), route == "explanations"
        if explains and model.instance and not model.is_stock:
            raise TorchServeError(400, "BadRequest", f"model {name!r} gives no explanations")
        headers = {"url_path": more, "explain": str(explains)}
        return await self._answer(request, model, version, headers, with_query=not model.is_stock)

    async def _invoke(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        name = name or parse_qs(request.target.partition("?")[2]).get("model_name", [""])[0]
        if not name and len(at_start := self._repository.names_at_start) != 1:
            raise TorchServeError(400, "BadRequest", "Parameter model_name is required.")
        model = find(self._repository, name or at_start[0], version)
        return await self._answer(request, model, version, {}, with_query=True)

    async def _answer(
        self, request: HttpRequest, model: Model, version: str, own: dict[str, str], with_query: bool
    ) -> HttpResponse:
        codec = _ENVELOPE_CODECS.get(self._envelope(), "predictions") if model.is_stock else "predictions"
        if codec.startswith("predictions") and model.is_stock:
            # Its handler gets a compressed body as it came, and so must see the header that the envelope must not.
            headers = {
                "Content-Encoding" if k == "content-encoding" else k: v
                for k, v in handler_headers.as_sent(request).items()
            }
            request.headers.pop(b"content-encoding", None)
        else:
            headers = handler_headers.on_v2(model, request) | {"Content-Type": request.header(b"content-type") or ""}
        if with_query and (query := request.target.partition("?")[2]):
            headers[QUERY_HEADER] = query
        try:
            reply = await admit(
                model, self._repository.limits, codec, request, headers | own, _Pieces(request), version
            )
        except V2Error as error:
            reply = refuse(error)
            if not request.is_answering:
                raise
        if request.is_answering and reply.is_refusal:  # the stream has no framing, so only its breaking can tell
            request.connection.transport.close()
        return as_response(reply)


class _Pieces:
    def __init__(self, request: HttpRequest) -> None:
        self._request = request

    @property
    def unsent_bytes(self) -> int:
        return self._request.connection.transport.get_write_buffer_size()

    def send(self, chunk: Reply) -> None:
        head = chunk.head or ("", {})
        self._request.send(chunk.body, _lines(head) + _NO_CACHING, chunk.status, head[0])


def _lines(head: Head) -> bytes:
    """The worker has checked them."""
    return "".join(f"{name}: {value}\r\n" for name, value in head[1].items()).encode("latin-1", "replace")
