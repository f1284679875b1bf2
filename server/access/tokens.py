"""TorchServe's tokens, and the key_file.json that hands them out."""

import hmac
import json
import os
import secrets
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

KEY_FILE = "key_file.json"
# These are the tokens' names in that file. The API token never expires, and only renews the others.
MANAGEMENT, INFERENCE, API = "management", "inference", "API"
_RANDOM_BYTES = 6
_CENTURY_MINUTES = 100 * 365 * 24 * 60


class _Token(NamedTuple):
    key: str
    expires_at: float | None


class Tokens:
    """No token is valid until `issue` has written it to the file."""

    def __init__(self, folder: Path, minutes: float) -> None:
        self.path = folder / KEY_FILE
        self._seconds = int(60 * max(0, min(minutes, _CENTURY_MINUTES)))
        self._tokens: dict[str, _Token] = {}

    def issue(self, *names: str) -> None:
        """Replaces these tokens. If the file cannot be written, it raises OSError and the old ones stay."""
        tokens = dict(self._tokens)
        for name in names:
            expires_at = None if name == API else time.time() + self._seconds
            tokens[name] = _Token(secrets.token_urlsafe(_RANDOM_BYTES), expires_at)
        self._write({name: _as_saved(token) for name, token in tokens.items()})
        self._tokens = tokens

    def name_of(self, key: bytes) -> str | None:
        """Returns None if the key is not a token, or has expired."""
        for name, token in self._tokens.items():
            if hmac.compare_digest(token.key.encode(), key):
                return name if token.expires_at is None or time.time() < token.expires_at else None
        return None

    def _write(self, document: dict[str, dict[str, str]]) -> None:
        """The file has mode 600 from its first byte, and a reader never sees half of it."""
        descriptor, draft = tempfile.mkstemp(dir=self.path.parent, prefix=f".{KEY_FILE}.")
        try:
            with open(descriptor, "w") as file:
                json.dump(document, file, indent=2)
            os.replace(draft, self.path)
        finally:
            Path(draft).unlink(missing_ok=True)


def read_tokens(path: Path) -> dict[str, str] | None:
    """Returns the inference and management tokens by name, or None if the file is not a key_file.json."""
    try:
        saved = json.loads(path.read_bytes())
        return {name: str(saved[name]["key"]) for name in (INFERENCE, MANAGEMENT)}
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _as_saved(token: _Token) -> dict[str, str]:
    if token.expires_at is None:
        return {"key": token.key}
    return {"key": token.key, "expiration time": f"{datetime.fromtimestamp(token.expires_at, UTC):%FT%T.%f}Z"}
