"""A running server, as the commands that call one reach it."""

import http.client
import json
import os
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlsplit

from typer import Option

from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error
from v2serve.server.access.keys import read_keys
from v2serve.server.access.tokens import INFERENCE, KEY_FILE, MANAGEMENT, read_tokens

from .option_groups import option_group

# These paths need the management token, where TorchServe's tokens are on.
_MANAGEMENT_PATHS = ("/v2serve/", "/v2/repository/", "/models")


def model_path(model: str, version: str | None) -> str:
    return f"/v2/models/{quote(model, safe='')}" + (f"/versions/{quote(version, safe='')}" if version else "")


class Remote:
    def __init__(
        self,
        url: Annotated[str, Option(help="The address of the server's REST API.")] = "http://127.0.0.1:8080",
        api_key_file: Annotated[
            Path | None,
            Option(help=f"A file whose first key is sent, or the server's {KEY_FILE}.  [default: $V2SERVE_API_KEY]"),
        ] = None,
        ca_file: Annotated[
            Path | None, Option(help="The certificate that signed the server's.  [default: the system's]")
        ] = None,
        client_cert: Annotated[
            Path | None, Option(help="This client's certificate, for a server that asks for one.")
        ] = None,
        client_key: Annotated[
            Path | None, Option(help="The private key of --client-cert.  [default: the certificate's file]")
        ] = None,
    ) -> None:
        self.url = url
        keys = _keys(api_key_file)
        self.headers, self._management_headers = _bearer(keys[INFERENCE]), _bearer(keys[MANAGEMENT])
        if "://" not in url:
            url = f"https://{url}" if ca_file or client_cert else f"http://{url}"
        try:
            self.address = urlsplit(url)
            self.port = self.address.port or (443 if self.address.scheme == "https" else 80)
            self.tls = ssl.create_default_context(cafile=ca_file) if self.address.scheme == "https" else None
            if self.tls and client_cert:
                self.tls.load_cert_chain(client_cert, client_key)
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"--url, --ca-file, --client-cert or --client-key cannot be used: {error}") from None
        self.prefix = self.address.path.rstrip("/")

    def ask(self, path: str, document: object = None) -> Any:
        with self.reply(path, None if document is None else json.dumps(document).encode()) as reply:
            return json.load(reply)

    @contextmanager
    def reply(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        try:
            if self.tls:
                connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                    self.address.netloc, timeout=600, context=self.tls
                )
            else:
                connection = http.client.HTTPConnection(self.address.netloc, timeout=600)
            with closing(connection):
                key = self._management_headers if path.startswith(_MANAGEMENT_PATHS) else self.headers
                connection.request("GET" if body is None else "POST", self.prefix + path, body, key | (headers or {}))
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise _refusal(response.status, response.read())
                    yield response
        except BrokenPipeError:  # Standard output was closed, as `head` does.
            raise
        except ssl.SSLError as error:
            raise V2Error(
                Kind.UNAVAILABLE, f"no TLS with {self.url} ({error}): see --ca-file and --client-cert"
            ) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise V2Error(
                Kind.UNAVAILABLE, f"no answer from {self.url} ({error}): is `v2serve start` running?"
            ) from None


calls_server = option_group("server", Remote)
"""Gives a command the options for connecting, and passes it the `Remote` as `server`."""


def _keys(file: Path | None) -> dict[str, str]:
    """Returns the keys for inference and for management. They differ only if they are TorchServe's tokens."""
    if file is None:
        return dict.fromkeys((INFERENCE, MANAGEMENT), os.environ.get("V2SERVE_API_KEY", "").strip())
    if tokens := read_tokens(file):
        return tokens
    keys, problem = read_keys(file)
    if problem:
        raise InvalidRequest(problem)
    return dict.fromkeys((INFERENCE, MANAGEMENT), keys[0])


def _bearer(key: str) -> dict[str, str]:
    if not (key.isascii() and key.isprintable()):
        raise InvalidRequest("V2SERVE_API_KEY or --api-key-file: expected one key, in ASCII")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _refusal(status: int, reply: bytes) -> V2Error:
    try:
        message = json.loads(reply)["error"]
    except (ValueError, KeyError, TypeError):
        message = reply[:200].decode(errors="replace")
    message = f"{message} (HTTP {status})"
    if status == 401:
        message += ": give --api-key-file, or set V2SERVE_API_KEY"
    elif b"InvalidKeyException" in reply:
        message += f": give --api-key-file {KEY_FILE}. /token renews a token that has expired"
    return V2Error(Kind.from_http(status), message)
