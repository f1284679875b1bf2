"""Who may make a call, on either transport. It is decided from the headers, before any of the body is read."""

from collections.abc import Mapping
from enum import Enum, auto
from functools import partial

from v2serve.archives.server_config import ServerConfig
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.server.keys import Keys
from v2serve.server.options import Options, StartError
from v2serve.server.transport.grpc_calls import Call, GrpcError, Method
from v2serve.server.transport.http_messages import HttpRequest
from v2serve.server.transport.listeners import Address

from .origins import Origins

_UNAUTHENTICATED = 16
_AUTHORIZATION = b"authorization"


class Access(Enum):
    PROBE = auto()
    USE = auto()
    CHANGE = auto()


class Unauthenticated(GrpcError):
    status = 401

    def __init__(self, message: str) -> None:
        super().__init__(_UNAUTHENTICATED, message)


class Gate:
    def __init__(self, keys: Keys | None, admin_keys: Keys | None) -> None:
        """An admin's key is good for every call. With no file of those, so is any key."""
        self.origins = Origins(())
        self.has_keys = bool(keys or admin_keys)
        self._keys = keys
        self._admin_keys = admin_keys

    @property
    def key_hint(self) -> str:
        """What the banner's curl lines put after "Bearer". Empty if inference needs no key."""
        return "$V2SERVE_API_KEY" if self._keys else ""

    def configure(self, options: Options, config: ServerConfig) -> None:
        """Called again if the store, with its config.properties, appears after the start."""
        try:
            self.origins = Origins(options.cors_origins or [config.cors_origin])
        except ValueError as error:
            setting = "--cors-origin" if options.cors_origins else "config.properties: cors_allowed_origin"
            raise StartError(f"{setting}: {error}") from None

    def listen_at(self, addresses: Mapping[str, Address]) -> None:
        self.addresses = addresses

    def check(self, request: HttpRequest, access: Access) -> None:
        try:
            self._check(request.headers, access)
        except Unauthenticated:
            request.more_headers += b"WWW-Authenticate: Bearer\r\n"
            raise
        if self._may_hold_a_key(request.headers):
            request.fields = [field for field in request.fields if field[0].lower() != _AUTHORIZATION]

    def is_stranger(self, request: HttpRequest) -> bool:
        try:
            self._check(request.headers, Access.USE)
        except V2Error:
            return True
        return False

    def guarded(self, method: Method, access: Access) -> Method:
        async def guard(call: Call) -> bytes | None:
            call.check = partial(self._check, call.headers, access)
            call.check()
            if self._may_hold_a_key(call.headers):
                call.headers = {name: value for name, value in call.headers.items() if name != _AUTHORIZATION}
            return await method(call)

        return guard if self.has_keys or access is Access.CHANGE else method

    def _may_hold_a_key(self, headers: Mapping[bytes, bytes]) -> bool:
        """Then it is taken out: a stock handler is given the headers, and may log them."""
        return bool(self._keys or (self._admin_keys and self._admin_keys.accepts(_key(headers))))

    def _check(self, headers: Mapping[bytes, bytes], access: Access) -> None:
        if access is Access.CHANGE:
            self.origins.check_change(headers.get(b"origin"), headers.get(b"host"))
        needed = (self._admin_keys or self._keys) if access is Access.CHANGE else self._keys
        if needed is None or access is Access.PROBE:
            return
        if not (key := _key(headers)):
            raise Unauthenticated("this call needs a key: send the header Authorization: Bearer KEY")
        if needed.accepts(key) or (self._admin_keys and self._admin_keys.accepts(key)):
            return
        if self._keys and self._keys.accepts(key):
            raise V2Error(Kind.FORBIDDEN, "this key may not change models: that needs one from --admin-key-file")
        raise Unauthenticated("the key is not valid")


def gate_for(options: Options, config: ServerConfig) -> Gate:
    gate = Gate(*(Keys(file) if file else None for file in (options.api_key_file, options.admin_key_file)))
    gate.configure(options, config)
    return gate


def _key(headers: Mapping[bytes, bytes]) -> bytes:
    scheme, _, key = headers.get(_AUTHORIZATION, b"").strip().partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""
