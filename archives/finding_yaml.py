"""Chooses a model's YAML among the files that lie with its handler and its weights."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from .errors import ArchiveError
from .model_yaml import CONFIG_FILE
from .paths import real_path

_SPELLINGS = re.compile(r"model[-_. ]?config\.ya?ml(\.txt|\.ya?ml)?", re.IGNORECASE)


def is_yaml_name(name: str) -> bool:
    return bool(_SPELLINGS.fullmatch(name))


def yaml_beside(files: Iterable[Path]) -> list[Path]:
    found: list[Path] = []
    for file in files:
        with suppress(OSError):
            found += sorted(path for path in file.parent.iterdir() if is_yaml_name(path.name))
    return found


def choose_yaml(given: Path | None, found: Sequence[Path], say: Callable[[str], None]) -> Path | None:
    """`given` is `--config`. Copies with the same bytes count as one file."""
    if given:
        for path in dict.fromkeys(found):
            if real_path(path) != real_path(given):
                say(f"not using {path}, as --config outranks it")
        return given
    by_contents: dict[bytes, Path] = {}
    for path in sorted(found, key=lambda path: path.name != CONFIG_FILE):
        by_contents.setdefault(path.read_bytes(), path)
    if not by_contents:
        return None
    chosen, *others = by_contents.values()
    if others:
        raise ArchiveError(f"{chosen} and {others[0]} could each be the model's YAML: name one with --config")
    if chosen.name != CONFIG_FILE:
        raise ArchiveError(
            f"{chosen} may be the model's YAML: if so, rename it {CONFIG_FILE} or name it with --config. "
            "If not, give --config another file, which may be empty"
        )
    say(f"using the settings in {chosen}; --config chooses another")
    return chosen
