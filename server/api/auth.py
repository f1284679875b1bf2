"""Who may make a call, on either transport. That is decided from the headers, before any of the body is read."""

import logging
import shlex
from collections.abc import Coroutine, Mapping
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

from v2serve.envelopes.errors import Kind, StatusError, V2Error
from v2serve.server.access.keys import Keys
from v2serve.server.access.tokens import API, INFERENCE, KEY_FILE, MANAGEMENT, Tokens
from v2serve.server.config.server_config import ServerConfig
from v2serve.server.options import Options, StartError
from v2serve.server.transport.connections import Connection
from v2serve.server.transport.grpc_calls import Call, GrpcError, Method
from v2serve.server.transport.http_messages import HttpRequest

from .origins import Origins

logger = logging.getLogger("v2serve")

_UNAUTHENTICATED = 16
_AUTHORIZATION = b"authorization"
# These are TorchServe's words, which its clients may look for.
_TOKEN_REFUSED = "Token Authorization failed. Token either incorrect, expired, or not provided correctly"
RENEWAL_REFUSED = _TOKEN_REFUSED.replace("Authorization", "Authentication")
_PRINT_TOKEN = """python3 -c 'import json,sys; print(json.load(sys.stdin)["inference"]["key"])'"""


class Access(Enum):
    """What a call does, which decides the key that it needs."""

    PROBE = auto()
    PING = auto()
    """A probe that needs a token where TorchServe's tokens are on."""
    USE = auto()
    INSPECT = auto()
    """The call shows what TorchServe shows only on its management API."""
    CHANGE = auto()
    RENEW = auto()
    UNKNOWN = auto()
    """There is no such route. Any valid key is told so."""


_TOKEN_FOR = {
    Access.PING: INFERENCE,
    Access.USE: INFERENCE,
    Access.INSPECT: MANAGEMENT,
    Access.CHANGE: MANAGEMENT,
    Access.RENEW: API,
}


class Unauthenticated(GrpcError, StatusError):
    status = 401

    def __init__(self, message: str) -> None:
        super().__init__(_UNAUTHENTICATED, message)


class InvalidToken(StatusError):
    """PERMISSION_DENIED over gRPC, and a 400 over HTTP, as on TorchServe."""

    status = 400

    def __init__(self, access: Access) -> None:
        super().__init__(Kind.FORBIDDEN, RENEWAL_REFUSED if access is Access.RENEW else _TOKEN_REFUSED)
        needed = _TOKEN_FOR.get(access, INFERENCE)
        self.cure = f"send the header Authorization: Bearer KEY, with the {needed} key from the server's {KEY_FILE}"


class Gate:
    def __init__(self, keys: Keys | None, admin_keys: Keys | None, tokens: Tokens | None) -> None:
        self.origins = Origins(())
        self.tokens = tokens
        self.has_keys = bool(keys or admin_keys or tokens)
        self.is_closed = bool(keys or tokens)
        """Whether inference needs a key."""
        self._keys = keys
        self._admin_keys = admin_keys

    @property
    def key_hint(self) -> str:
        """What the banner's curl lines put after "Bearer". Empty if inference needs no key."""
        if self.tokens:
            return f"$({_PRINT_TOKEN} < {shlex.quote(str(self.tokens.path))})"
        return "$V2SERVE_API_KEY" if self._keys else ""

    def configure(self, options: Options, config: ServerConfig) -> None:
        """Called again if the store, with its config.properties, appears after the start."""
        try:
            self.origins = Origins(
                options.cors_origins or [config.cors_origin],
                config.cors_methods,
                config.cors_headers,
                everywhere=options.refuses_web_pages,
            )
        except ValueError as error:
            setting = "--cors-origin" if options.cors_origins else "config.properties: cors_allowed_origin"
            raise StartError(f"{setting}: {error}") from None

    def start(self) -> None:
        """Called once the ports are bound, so that a server that cannot start leaves a running one's tokens alone."""
        for keys in filter(None, (self._keys, self._admin_keys)):
            keys.watch()
        if not self.tokens:
            return
        try:
            self.tokens.issue(MANAGEMENT, INFERENCE, API)
        except OSError as error:
            raise StartError(
                f"cannot write TorchServe's tokens to {self.tokens.path}: {error.strerror}. "
                "Start the server in a folder that it may write to, or give --disable-token-auth"
            ) from None
        logger.info("calls need TorchServe's tokens, which are in %s (--disable-token-auth)", self.tokens.path)

    def check(self, request: HttpRequest, access: Access) -> None:
        try:
            self._check(request.headers, request.connection, access)
        except Unauthenticated:
            request.more_headers += b"WWW-Authenticate: Bearer\r\n"
            raise
        if self._may_hold_a_key(request.headers):
            request.caller_key = self._caller_key(request.headers)
            request.fields = [field for field in request.fields if field[0].lower() != _AUTHORIZATION]

    def is_stranger(self, request: HttpRequest) -> bool:
        return self.is_closed and not self.knows(request.headers)

    def knows(self, headers: Mapping[bytes, bytes]) -> bool:
        """Whether the headers hold a valid key, of any kind."""
        key = _key(headers)
        if self.tokens and self.tokens.name_of(key):
            return True
        return _accepts(self._keys, key) or _accepts(self._admin_keys, key)

    def guarded(self, method: Method, access: Access) -> Method:
        def guard(call: Call) -> Coroutine[Any, Any, bytes | None]:
            if self.has_keys or b"origin" in call.headers:
                call.check = partial(self._check, call.headers, call.connection, access)
                call.check()
                if self._may_hold_a_key(call.headers):
                    call.caller_key = self._caller_key(call.headers)
                    call.headers = {name: value for name, value in call.headers.items() if name != _AUTHORIZATION}
            return method(call)

        return guard

    def _caller_key(self, headers: Mapping[bytes, bytes]) -> bytes:
        """A token counts by its name, so that its sessions outlast its renewal."""
        key = _key(headers)
        name = self.tokens and self.tokens.name_of(key)
        return f"token {name}".encode() if name else key

    def _may_hold_a_key(self, headers: Mapping[bytes, bytes]) -> bool:
        """Such a header is taken out, as a stock handler is given the headers, and may log them."""
        return self.is_closed or _accepts(self._admin_keys, _key(headers))

    def _check(self, headers: Mapping[bytes, bytes], connection: Connection, access: Access) -> None:
        if access is Access.CHANGE:
            self.origins.check_change(headers)
        if not self._needs_a_key(access):
            if b"origin" in headers and not self.knows(headers):
                self.origins.check_keyless(headers, connection.local_host)
        elif self.tokens:
            self._check_token(self.tokens, _key(headers), access)
        else:
            self._check_key(_key(headers), access)

    def _needs_a_key(self, access: Access) -> bool:
        if access is Access.CHANGE:
            return self.has_keys
        if access is Access.PING:
            return self.tokens is not None
        return self.is_closed and access is not Access.PROBE

    def _check_token(self, tokens: Tokens, key: bytes, access: Access) -> None:
        """The key files add to the tokens. The management token is an admin's key, so no API key changes models."""
        name = tokens.name_of(key)
        if name and (access is Access.UNKNOWN or name == _TOKEN_FOR[access]):
            return
        if access is Access.RENEW or not (_accepts(self._keys, key) or _accepts(self._admin_keys, key)):
            raise InvalidToken(access)
        if access is Access.CHANGE and not _accepts(self._admin_keys, key):
            problem = "this key may not change models: that needs the management token, or a key from --admin-key-file"
            raise V2Error(Kind.FORBIDDEN, problem)

    def _check_key(self, key: bytes, access: Access) -> None:
        """An admin's key is good for every call. With no file of admins' keys, so is any key."""
        if not key:
            raise Unauthenticated("this call needs a key: send the header Authorization: Bearer KEY")
        needed = (self._admin_keys or self._keys) if access is Access.CHANGE else self._keys
        if _accepts(needed, key) or _accepts(self._admin_keys, key):
            return
        if _accepts(self._keys, key):
            raise V2Error(Kind.FORBIDDEN, "this key may not change models: that needs one from --admin-key-file")
        raise Unauthenticated("the key is not valid")


def gate_for(options: Options, config: ServerConfig) -> Gate:
    keys = Keys(options.api_key_file) if options.api_key_file else None
    admin_keys = Keys(options.admin_key_file) if options.admin_key_file else None
    gate = Gate(keys, admin_keys, Tokens(Path.cwd(), config.token_minutes) if config.wants_tokens else None)
    gate.configure(options, config)
    return gate


def _accepts(keys: Keys | None, key: bytes) -> bool:
    return keys is not None and keys.accepts(key)


def _key(headers: Mapping[bytes, bytes]) -> bytes:
    scheme, _, key = headers.get(_AUTHORIZATION, b"").strip().partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""
