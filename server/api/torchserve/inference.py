"""TorchServe's inference API over HTTP."""

from collections.abc import Awaitable, Callable
from urllib.parse import parse_qs, parse_qsl, urlencode

from v2serve.envelopes.codecs.torchserve.errors import TorchServeError, as_java_writes, refuse
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error
from v2serve.envelopes.messages import QUERY_HEADER
from v2serve.envelopes.sessions import Mark, read_mark
from v2serve.server.api import handler_headers
from v2serve.server.api.auth import Access
from v2serve.server.api.routing import Route
from v2serve.server.api.tickets import ticket_for_upload
from v2serve.server.ipc.messages import Done, ReplyChunk
from v2serve.server.models.marks import MARK_PARAMETERS, mark_in_headers, new_session_id
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.pool.relay import OutletClosed
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, error_response

# With a `service_envelope`, TorchServe applies it on every route.
_ENVELOPE_CODECS = {"kservev2": "rest", "kserve": "v1", "json": "v1_b64", "body": "predictions_body"}
_NO_CACHING = (
    b"Pragma: no-cache\r\nCache-Control: no-cache; no-store, must-revalidate, private\r\n"
    b"Expires: Thu, 01 Jan 1970 00:00:00 UTC\r\n"
)
ANY_METHOD = "POST PUT GET DELETE PATCH"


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


def as_response(reply: Done) -> HttpResponse:
    if reply.head is None:
        return HttpResponse(reply.status, reply.body)
    phrase, headers = reply.head
    return HttpResponse(reply.status, reply.body, _lines(headers), phrase)


class TorchServeApi:
    def __init__(self, repository: Repository, envelope: Callable[[], str]) -> None:
        self._repository = repository
        self._envelope = envelope

    def routes(self) -> list[Route]:
        return [
            torchserve_route(ANY_METHOD, "/(predictions|explanations)/([^/]+)(?:/([^/]+)(?:/(.*?))?)?", self._predict),
            torchserve_route("GET POST", "/ping", self._ping, Access.PING),
            torchserve_route(ANY_METHOD, "/invocations()()", self._invoke),
            torchserve_route("POST", "/models/([^/]+)()/invoke", self._invoke),
            torchserve_route("POST PUT", "/(?!v2/|models/)([^/]+)(?:/([^/]+))?/predict", self._invoke),
        ]

    async def _ping(self, request: HttpRequest) -> HttpResponse:
        return java_response(health(self._repository), 200 if self._repository.is_healthy else 500)

    async def _predict(self, request: HttpRequest, route: str, name: str, version: str, more: str) -> HttpResponse:
        model, explains = find(self._repository, name, version), route == "explanations"
        if model.is_unknown:
            await model.learn(request.timeout)
        if explains and model.instance and not model.is_stock:
            raise TorchServeError(400, "BadRequest", f"model {name!r} gives no explanations")
        headers = {"url_path": more, "explain": str(explains)}
        return await self._answer(request, model, version, headers, with_query=not model.is_stock)

    async def _invoke(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        name = name or parse_qs(request.target.partition("?")[2]).get("model_name", [""])[0]
        at_start = self._repository.names_at_start
        if not name and len(at_start) != 1:
            raise TorchServeError(400, "BadRequest", "Parameter model_name is required.")
        model = find(self._repository, name or at_start[0], version)
        if model.is_unknown:
            await model.learn(request.timeout)
        return await self._answer(request, model, version, {}, with_query=True)

    async def _answer(
        self, request: HttpRequest, model: Model, version: str, added_headers: dict[str, str], with_query: bool
    ) -> HttpResponse:
        codec = _ENVELOPE_CODECS.get(self._envelope(), "predictions") if model.is_stock else "predictions"
        if codec.startswith("predictions") and model.is_stock:
            headers = handler_headers.with_body_as_sent(request)
        else:
            headers = handler_headers.on_v2(model, request) | {"Content-Type": request.header(b"content-type") or ""}
        query, mark = request.target.partition("?")[2], None
        if model.sessions.is_used and model.keeps_sessions:
            mark = _mark(request, model, query)
            if not model.is_stock:  # a Handler reads these as parameters
                query = "&".join(filter(None, [query, urlencode(dict(zip(MARK_PARAMETERS, mark, strict=True)))]))
        if with_query and query:
            headers[QUERY_HEADER] = query
        headers |= added_headers
        ticket = ticket_for_upload(request, self._repository.limits, codec, headers, version, _Pieces(request))
        ticket.mark = mark
        try:
            return as_response(await model.submit(ticket))
        except V2Error as error:
            if request.is_answering:  # the stream has no framing, so only a broken connection can tell of the error
                request.connection.transport.close()
            if ticket.failed_in_worker and not codec.startswith("predictions"):
                return error_response(error)  # under a service_envelope, the handler's errors have that protocol's form
            raise


def _mark(request: HttpRequest, model: Model, query: str) -> Mark:
    """As on TorchServe, a stock handler's request that names no session starts one, which the handler may name."""
    names = model.loaded().plan.sequence_headers
    mark = mark_in_headers(handler_headers.as_sent(request), names)
    if mark:
        return mark
    if model.is_stock:
        return Mark(new_session_id(), starts=True, ends=False)
    parameters = dict(parse_qsl(query))
    if "sequence_id" not in parameters:
        raise InvalidRequest(f"this model keeps sessions: send the header {names[0]}, or ?sequence_id= in the query")
    return read_mark(parameters)


class _Pieces:
    """The outlet of a stream that is sent as plain bytes."""

    def __init__(self, request: HttpRequest) -> None:
        self._request = request

    @property
    def unsent_bytes(self) -> int:
        return self._request.connection.transport.get_write_buffer_size()

    def send(self, chunk: ReplyChunk) -> None:
        phrase, headers = chunk.head or ("", {})
        self._request.send(chunk.body, _lines(headers) + _NO_CACHING, chunk.status, phrase)
        if self._request.method == "HEAD":  # the reply is complete with its head, and the stream may never end
            raise OutletClosed


def _lines(headers: dict[str, str]) -> bytes:
    """The worker has checked that these headers are valid."""
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode("latin-1", "replace")
