"""Text files, as editors on any system save them."""

import codecs
from pathlib import Path

from .errors import ArchiveError


def read_text(path: Path, fallback_encoding: str | None = None) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ArchiveError(f"{path}: {error.strerror}") from None
    encoding = "utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        if fallback_encoding:
            return raw.decode(fallback_encoding)
        line = raw.count(b"\n", 0, error.start) + 1
        raise ArchiveError(f"{path.name}, line {line}: not UTF-8; save the file as UTF-8") from None
