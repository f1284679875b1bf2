"""Java's properties syntax."""

import re
from pathlib import Path

from .errors import ArchiveError
from .text import read_text

_BLANKS = " \t\f"
_ENTRY = re.compile(r"((?:\\.|[^\\=: \t\f])*)[ \t\f]*[=:]?[ \t\f]*(.*)", re.DOTALL)
_ESCAPE = re.compile(r"\\(u.{0,4}|.)", re.DOTALL)
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


def read_properties(path: Path) -> dict[str, str]:
    properties = {}
    pending = ""
    lines = re.split(r"\r\n|\r|\n", read_text(path, fallback_encoding="latin-1"))
    for number, line in enumerate([*lines, ""], 1):
        line = line.lstrip(_BLANKS)
        if not pending and line[:1] in ("", "#", "!"):
            continue
        if (len(line) - len(line.rstrip("\\"))) % 2:
            pending += line[:-1]
            continue
        entry = _ENTRY.fullmatch(pending + line)
        assert entry is not None
        pending = ""
        try:
            properties[_unescape(entry[1])] = _unescape(entry[2])
        except ValueError:
            raise ArchiveError(f"{path.name}, line {number}: \\u must be followed by four hexadecimal digits") from None
    return properties


def format_properties(properties: dict[str, str]) -> str:
    return "".join(f"{_escape(key, ' =:#!')}={_escape(value)}\n" for key, value in properties.items())


def _unescape(text: str) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[1][0] != "u":
            return _CONTROLS.get(match[1], match[1])
        if not re.fullmatch("u[0-9a-fA-F]{4}", match[1]):
            raise ValueError
        return chr(int(match[1][1:], 16))

    # Java spells a character beyond U+FFFF as two escapes.
    return _ESCAPE.sub(replace, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _escape(text: str, special: str = "") -> str:
    def spell(position: int, character: str) -> str:
        if " " <= character <= "~" and character not in "\\" + special and (position or character != " "):
            return character
        units = character.encode("utf-16-be").hex()
        return "".join(f"\\u{units[start : start + 4]}" for start in range(0, len(units), 4))

    return "".join(spell(position, character) for position, character in enumerate(text))
