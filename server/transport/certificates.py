"""The server's certificate, read again when its files change."""

import logging
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from v2serve.server.file_state import file_state
from v2serve.server.options import StartError

logger = logging.getLogger("v2serve")

# The server prefers the first. gRPC's clients offer only h2; curl offers both, and REST is HTTP/1.1.
_ALPN = ["http/1.1", "h2"]


@dataclass
class Certificates:
    certificate: Path
    key: Path
    client_authority: Path | None = None
    """If this is set, a client must show a certificate that this authority has signed."""

    def __post_init__(self) -> None:
        self._files = [file for file in (self.certificate, self.key, self.client_authority) if file]
        self._states = list(map(file_state, self._files))
        self._context = self._read()

    def context(self) -> ssl.SSLContext:
        states = list(map(file_state, self._files))
        if states != self._states:
            has_new_authority = states[2:] != self._states[2:]
            self._states = states
            try:
                self._context = self._read()
                logger.info("read the certificate %s again", self.certificate)
            except StartError as error:
                if has_new_authority:  # the last one may admit clients that have since been shut out
                    self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # with no certificate, handshakes fail
                    logger.error("refusing new connections until this is corrected: %s", error)
                else:  # the certificate's key may be written a moment later
                    logger.warning("not taking the new certificate yet: %s", error)
        return self._context

    def _read(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(_ALPN)
        expected = f"{self.certificate} as a certificate and {self.key} as its key"
        try:
            for file in self._files:
                file.open().close()  # OpenSSL would not say which is missing
            context.load_cert_chain(self.certificate, self.key, self._refuse_password)
            if self.client_authority:
                expected = f"{self.client_authority} as the certificates that sign clients' own"
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_verify_locations(self.client_authority)
        except ssl.SSLError as error:
            raise StartError(f"TLS: expected {expected}, in PEM: {error.reason or 'not PEM'}") from None
        except OSError as error:
            raise StartError(f"TLS: {error.filename}: {error.strerror}") from None
        return context

    def _refuse_password(self) -> NoReturn:
        raise StartError(f"TLS: {self.key} has a password: remove it with `openssl pkey`")
