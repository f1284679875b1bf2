"""A file of API keys, read again when it changes."""

import asyncio
import hashlib
import hmac
import logging
import re
import secrets
import time
from pathlib import Path

import charset_normalizer

from v2serve.server.file_state import file_state
from v2serve.server.options import StartError

from .key_strength import weakness

logger = logging.getLogger("v2serve")

_IS_KEY = re.compile(r"""(?!["'].*["']$)[!-~]+""").fullmatch
# A file that is being saved is empty, or gone, for a moment.
_SAVING_SECONDS = 1
_WATCH_SECONDS = 0.1
_SALT = secrets.token_bytes(16)


def read_keys(path: Path) -> tuple[list[str], str]:
    """Returns the keys, and the first problem with the file. The problem never quotes the file."""
    try:
        saved = path.read_bytes()
    except OSError as error:
        return [], f"{path}: {error.strerror}"
    # Random keys look like noise, so the threshold for noise is out of reach.
    text = charset_normalizer.from_bytes(saved, threshold=1e9, cp_isolation=["utf_8", "utf_16", "latin_1"]).best()
    keys, problems = [], []
    for number, line in enumerate(map(str.strip, str(text).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        problem = _problem_with(line)
        if problem:
            problems.append(f"{path}, line {number}: {problem}")
        else:
            keys.append(line)
    if problems:
        return keys, problems[0]
    return keys, "" if keys else f"{path} holds no key: write one on each line"


def _problem_with(line: str) -> str:
    if "\0" in line:
        return "expected text, got a NUL byte: save the file as UTF-8"
    if not _IS_KEY(line):
        return "expected one key alone, in ASCII, with no space in it or quotes around it"
    reason = weakness(line)
    if reason:
        return f"too weak to be a key, as {reason}. Put # before a heading, and make keys with `openssl rand -hex 32`"
    return ""


class Keys:
    def __init__(self, path: Path) -> None:
        self._path, self._state = path, file_state(path)
        keys, problem = read_keys(path)
        if problem:
            raise StartError(problem)
        self._take(keys)
        self._current_at = time.monotonic()
        """When the file was last seen to hold what is in force."""

    def watch(self) -> None:
        """Polls the file, because a deleted file has no time stamp that would say how long it has been gone."""
        self._refresh()
        asyncio.get_running_loop().call_later(_WATCH_SECONDS, self.watch)

    def accepts(self, key: bytes) -> bool:
        """Only salted digests are looked up and compared, so the time that this takes tells nothing of a key."""
        self._refresh()
        digest = _digest(key)
        return hmac.compare_digest(self._digests.get(digest[:8], b""), digest)

    def _refresh(self) -> None:
        state = file_state(self._path)
        if state != self._state:
            keys, problem = read_keys(self._path)
            if not keys and time.monotonic() - self._current_at < _SAVING_SECONDS:
                return
            self._state = state
            self._take(keys)
            logger.info("read %s again: it has %d keys", self._path, len(keys))
            if problem:
                logger.error("%s", problem)
        self._current_at = time.monotonic()

    def _take(self, keys: list[str]) -> None:
        self._digests = {digest[:8]: digest for digest in (_digest(key.encode()) for key in keys)}


def _digest(key: bytes) -> bytes:
    return hashlib.blake2b(key, salt=_SALT).digest()
