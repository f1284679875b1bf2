"""Java's properties files."""

import re
from pathlib import Path

import charset_normalizer
import javaproperties

from .errors import ArchiveError

_ENCODINGS = ["utf_8", "utf_16", "latin_1"]


def read_properties(path: Path) -> dict[str, str]:
    try:
        # Only the first character is judged. Judging more would take some UTF-8 for Latin-1, which is what Java reads.
        text = charset_normalizer.from_path(path, steps=1, chunk_size=1, threshold=1e9, cp_isolation=_ENCODINGS).best()
        return javaproperties.loads(str(text))
    except OSError as error:
        raise ArchiveError(f"{path}: {error.strerror}") from None
    except javaproperties.InvalidUEscapeError as error:
        raise ArchiveError(
            f"{path.name}: \\u must be followed by four hexadecimal digits, got {error.escape!r}"
        ) from None


def format_properties(properties: dict[str, str]) -> str:
    """A value's punctuation needs no escape, and TorchServe's launcher would not undo one."""
    escaped = [(javaproperties.escape(k), javaproperties.join_key_value("", v)) for k, v in properties.items()]
    return "".join(key + re.sub(r"\\([:=#!])", r"\1", rest) + "\n" for key, rest in escaped)
