"""What a web page may do. A browser sends any page's plain POST, and asks only whether it may show the reply."""

import ipaddress
import re
from collections.abc import Iterable, Mapping

from v2serve.envelopes.errors import Kind, V2Error, show
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://((\[[0-9a-f:.]+\]|[a-z0-9._-]+)(?::\d+)?)")
_IS_TOKENS = re.compile(rb"[\w!#$%&'*+.^`|~, -]*").fullmatch
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_EXPOSED = b"Access-Control-Expose-Headers: x-request-id, Inference-Header-Content-Length, Retry-After\r\n"


class Origins:
    def __init__(self, allowed: Iterable[str], methods: str = "", headers: str = "", everywhere: bool = False) -> None:
        """With "*", any page may infer. Only one that is named may change models.

        A preflight is told `methods` and `headers`. By default that is every method, and the headers that it asks for.
        With `everywhere`, each address counts as loopback, as in a container whose ports are published there.
        """
        self._methods = methods.encode() or b"GET, POST, PUT, DELETE"
        self._headers = headers.encode()
        self._everywhere = everywhere
        self._allowed = set()
        for given in filter(None, (item.strip() for listed in allowed for item in listed.split(","))):
            origin = _DEFAULT_PORT.sub(r"\1\2", given.lower().rstrip("/"))  # A browser sends it in this form.
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise ValueError(f"expected * or an origin, like https://app.example:3000, got {given!r}")
            self._allowed.add(origin)

    def __bool__(self) -> bool:
        return bool(self._allowed)

    def check_change(self, headers: Mapping[bytes, bytes]) -> None:
        if b"origin" in headers and not self._is_trusted(headers):
            raise _refusal(headers, "change models")

    def check_keyless(self, headers: Mapping[bytes, bytes], local_host: str) -> None:
        """Checks a call with an Origin and no key. Loopback keeps other machines out, but not a browser on this one."""
        is_local = self._everywhere or ipaddress.ip_address(local_host).is_loopback
        if is_local and not ("*" in self._allowed or self._is_trusted(headers)):
            raise _refusal(headers, "call this server")

    def _is_trusted(self, headers: Mapping[bytes, bytes]) -> bool:
        """Whether the page's origin is allowed by name, or is the server itself."""
        origin = headers[b"origin"].decode("latin-1").strip().lower()
        found = _ORIGIN.fullmatch(origin)
        if not found:
            return False
        host = headers.get(b"host") or headers.get(b":authority", b"")
        # A name's owner can point it at this machine, and its page would then seem to be the server's.
        return origin in self._allowed or (found[1].encode() == host.strip().lower() and _is_address(found[2]))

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
        headers = self._headers or (asked if _IS_TOKENS(asked) else b"")
        lines = b"Access-Control-Allow-Methods: %s\r\nAccess-Control-Allow-Headers: %s\r\n" % (self._methods, headers)
        return HttpResponse(200, b"", lines + b"Access-Control-Max-Age: 600\r\n")


def _refusal(headers: Mapping[bytes, bytes], action: str) -> V2Error:
    origin = show(headers[b"origin"].decode("latin-1").strip())
    return V2Error(Kind.FORBIDDEN, f"a page of the origin {origin} may not {action}: allow it with --cors-origin")


def _is_address(host: str) -> bool:
    try:
        return host == "localhost" or bool(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        return False
