"""TorchServe's /token, which renews one of its tokens."""

import logging
import socket
from urllib.parse import parse_qs

from v2serve.envelopes.codecs.torchserve.errors import TorchServeError
from v2serve.server.access.tokens import INFERENCE, KEY_FILE, MANAGEMENT, Tokens
from v2serve.server.api.auth import RENEWAL_REFUSED, Access
from v2serve.server.api.routing import Route
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse

from .inference import torchserve_route

logger = logging.getLogger("v2serve")


class TokenApi:
    def __init__(self, tokens: Tokens, host: str) -> None:
        """The route answers only at the management API's `host`, though its port may be bound more widely."""
        self._tokens = tokens
        self._hosts = {found[4][0] for found in socket.getaddrinfo(host, None)}

    def routes(self) -> list[Route]:
        return [torchserve_route("GET POST PUT", "/token", self._renew, Access.RENEW)]

    async def _renew(self, request: HttpRequest) -> HttpResponse:
        if not self._hosts & {request.connection.local_host, "0.0.0.0", "::"}:
            raise TorchServeError(404, "ResourceNotFound", "/token answers only at the management_address")
        name = parse_qs(request.target.partition("?")[2]).get("type", [""])[0]
        if name not in (INFERENCE, MANAGEMENT):
            raise TorchServeError(400, "InvalidKey", f"{RENEWAL_REFUSED}: expected type={INFERENCE} or {MANAGEMENT}")
        try:
            self._tokens.issue(name)
        except OSError as error:
            problem = f"the {name} token stays as it was: cannot write {KEY_FILE}: {error.strerror}"
            raise TorchServeError(500, "InternalServer", problem) from None
        logger.info("renewed the %s token in %s", name, self._tokens.path)
        return HttpResponse(200, b"\n")
