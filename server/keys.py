"""A file of API keys, read again when it changes."""

import hashlib
import hmac
import json
import logging
import re
import secrets
import time
from pathlib import Path

from .options import StartError
from .stamps import stamp

logger = logging.getLogger("v2serve")

_IS_KEY = re.compile(r"""(?!["'].*["']$)[!-~]+""").fullmatch
# A file that is being saved is empty, or gone, for a moment.
_SAVING_SECONDS = 1
_SALT = secrets.token_bytes(16)


def read_keys(path: Path) -> tuple[list[str], str]:
    """The keys, and what is wrong with the file. That never quotes it."""
    try:
        saved = path.read_bytes()
    except OSError as error:
        return [], f"{path}: {error.strerror}"
    lines = enumerate(map(str.strip, saved.decode(json.detect_encoding(saved), "replace").splitlines()), 1)
    keys = {number: line for number, line in lines if line and not line.startswith("#")}
    if bad := [number for number, key in keys.items() if not _IS_KEY(key)]:
        problem = f"{path}, line {bad[0]}: expected one key alone, in ASCII, with no space in it or quotes around it"
        return list(filter(_IS_KEY, keys.values())), problem
    return list(keys.values()), "" if keys else f"{path} holds no key: write one on each line"


class Keys:
    def __init__(self, path: Path) -> None:
        self._path, self._stamp = path, stamp(path)
        self._empty_since: float | None = None
        keys, problem = read_keys(path)
        if problem:
            raise StartError(problem)
        self._take(keys)

    def accepts(self, key: bytes) -> bool:
        """Only salted digests are looked up and compared, so the time that this takes tells nothing of a key."""
        if (now := stamp(self._path)) != self._stamp:
            self._read_again(now)
        digest = _digest(key)
        return hmac.compare_digest(self._digests.get(digest[:8], b""), digest)

    def _read_again(self, now: tuple[int, int, int] | None) -> None:
        keys, problem = read_keys(self._path)
        if not keys:
            self._empty_since = self._empty_since or time.monotonic()
            is_old = now is not None and time.time() - now[1] / 1e9 > _SAVING_SECONDS
            if not is_old and time.monotonic() - self._empty_since < _SAVING_SECONDS:
                return
        self._stamp, self._empty_since = now, None
        self._take(keys)
        logger.info("read %s again: it has %d keys", self._path, len(keys))
        if problem:
            logger.error("%s", problem)

    def _take(self, keys: list[str]) -> None:
        self._digests = {digest[:8]: digest for digest in (_digest(key.encode()) for key in keys)}


def _digest(key: bytes) -> bytes:
    return hashlib.blake2b(key, salt=_SALT).digest()
