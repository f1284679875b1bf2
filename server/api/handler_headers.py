"""What a worker is told of a request's headers: all for a stock handler, and else only what the codec needs."""

from v2serve.envelopes.messages import JSON_LENGTH_HEADER
from v2serve.server.models.model import Model
from v2serve.server.transport.grpc_calls import Call
from v2serve.server.transport.http_messages import HttpRequest

_JSON_LENGTH_KEY = JSON_LENGTH_HEADER.encode()
_NOT_ON_V2 = frozenset(
    {"host", "connection", "keep-alive", "expect", "upgrade", "te", "trailer", "transfer-encoding", "http2-settings"}
    | {"content-length", "content-encoding", JSON_LENGTH_HEADER}
)


def on_v2(model: Model, request: HttpRequest) -> dict[str, str]:
    headers = _passed_on(as_sent(request)) if model.is_stock else {}
    if _JSON_LENGTH_KEY in request.headers:
        headers[JSON_LENGTH_HEADER] = _escaped(request.headers[_JSON_LENGTH_KEY])
    if b"content-encoding" in request.headers:
        headers["content-encoding"] = _escaped(request.headers[b"content-encoding"])
    return headers


def on_grpc(model: Model, call: Call) -> dict[str, str]:
    if not model.is_stock:
        return {}
    return _passed_on({name: value for name, value in call.metadata.items() if not name.startswith("grpc-")})


def as_sent(request: HttpRequest) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1").strip() for name, value in request.fields}


def with_body_as_sent(request: HttpRequest) -> dict[str, str]:
    """On TorchServe's routes, a stock handler gets a compressed body as it came, and all the headers."""
    headers = as_sent(request)
    if "content-encoding" in headers:  # The envelope would act on it in lower case.
        headers["Content-Encoding"] = headers.pop("content-encoding")
    request.headers.pop(b"content-encoding", None)
    return headers


def _passed_on(headers: dict[str, str]) -> dict[str, str]:
    """Keeps the headers that can cross TorchServe as headers again."""
    kept = {name: value for name, value in headers.items() if name.lower() not in _NOT_ON_V2 and _is_plain(value)}
    return kept if any(name.lower() == "explain" for name in kept) else kept | {"explain": "False"}


def _escaped(value: bytes) -> str:
    """Returns a header's value in printable ASCII, so that it can cross TorchServe as a header again."""
    return repr(value.strip())[2:-1]


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()
