"""What a web page may do. A browser sends any page's plain POST, and asks only whether it may show the reply."""

import ipaddress
import re
from collections.abc import Iterable

from v2serve.envelopes.errors import Kind, V2Error, show
from v2serve.server.options import StartError
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://((\[[0-9a-f:.]+\]|[a-z0-9._-]+)(?::\d+)?)")
_IS_TOKENS = re.compile(rb"[\w!#$%&'*+.^`|~, -]*").fullmatch
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_EXPOSED = b"Access-Control-Expose-Headers: x-request-id, Inference-Header-Content-Length, Retry-After\r\n"


class Origins:
    def __init__(self, allowed: Iterable[str]) -> None:
        """With "*", any page may infer. Only one that is named may change models."""
        self._allowed = set()
        for given in filter(None, (own.strip() for listed in allowed for own in listed.split(","))):
            origin = _DEFAULT_PORT.sub(r"\1\2", given.lower().rstrip("/"))  # as a browser sends it
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise StartError(f"CORS: expected * or an origin, like https://app.example:3000, got {given!r}")
            self._allowed.add(origin)

    def __bool__(self) -> bool:
        return bool(self._allowed)

    def check_change(self, origin: bytes | None, host: bytes | None) -> None:
        if origin is None or (text := origin.decode("latin-1").strip().lower()) in self._allowed - {"*"}:
            return
        found = _ORIGIN.fullmatch(text)
        # A name's owner can point it at this machine, and its page would then seem to be the server's own.
        if not (found and found[1].encode() == (host or b"").strip().lower() and _is_address(found[2])):
            raise V2Error(Kind.FORBIDDEN, f"a page of the origin {show(text)} may not change models (--cors-origin)")

    def allow(self, request: HttpRequest) -> HttpResponse | None:
        """Gives the response its CORS headers. Returns the answer if the request is a preflight."""
        origin = (request.header(b"origin") or "").lower()
        request.more_headers += b"Vary: Origin\r\n"
        if not origin or not self._allowed & {origin, "*"}:
            return None
        shown = origin.encode() if origin in self._allowed else b"*"
        request.more_headers += b"Access-Control-Allow-Origin: %s\r\n%s" % (shown, _EXPOSED)
        if request.method != "OPTIONS" or b"access-control-request-method" not in request.headers:
            return None
        asked = request.headers.get(b"access-control-request-headers", b"").strip()
        headers = b"Access-Control-Allow-Methods: GET, POST, PUT, DELETE\r\nAccess-Control-Max-Age: 600\r\n"
        return HttpResponse(
            200, b"", headers + b"Access-Control-Allow-Headers: %s\r\n" % (asked * bool(_IS_TOKENS(asked)))
        )


def _is_address(host: str) -> bool:
    try:
        return host == "localhost" or bool(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        return False
