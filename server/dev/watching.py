"""Notices when the files that a model was made from have changed."""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from pathlib import Path

import watchfiles

from v2serve.archives.kinds import WEIGHTS
from v2serve.archives.sources import walk_files

Stamps = dict[Path, tuple[int, int, int] | None]
"""None for a file that is missing."""

# Some mounts send no events, and none is heard during a load.
_LOOK_ANYWAY_MS = 1000


def stamp(paths: Iterable[Path]) -> Stamps:
    """A folder stands for its files, but for logs: one of ours would make each load ask for the next."""
    stamps: Stamps = {}
    for path in paths:
        stamps[path] = None
        with suppress(OSError):
            for file in [own for own in walk_files(path) if not _is_log(own)] if path.is_dir() else [path]:
                with suppress(OSError):
                    status = file.stat()
                    stamps[file] = status.st_mtime_ns, status.st_size, status.st_ino
    return stamps


def named_beside(code: Path, with_data: bool) -> list[Path]:
    """The files beside some code that it names, such as a module that it could not yet import."""
    try:
        text, neighbours = code.read_text(errors="replace"), list(code.parent.iterdir())
    except OSError:
        return []
    words = set(re.findall(r"\w+", text))

    def is_named(path: Path) -> bool:
        if path.suffix == ".py" or os.path.isfile(path / "__init__.py"):
            return path.stem in words
        is_quoted = any(f"{path.name}{quote}" in text for quote in "'\"")
        return with_data and (path.suffix in WEIGHTS or (is_quoted and path.is_file() and not _is_log(path)))

    return [*filter(is_named, neighbours), *(_quoted_below(code.parent, text) if with_data else ())]


def _quoted_below(home: Path, text: str) -> list[Path]:
    """Files in subfolders, written as "data/a.txt" or as "data" / "a.txt". No folder is listed: it may be huge."""
    names = {name.lstrip("/") for name in re.findall(r"[\w./ -]+(?=['\"])", text) if ".." not in name}
    folders = {home, *filter(os.path.isdir, (home / name for name in names))}
    return [path for own in folders for name in names if os.path.isfile(path := own / name) and not _is_log(path)]


async def next_change(before: Stamps, look: Callable[[], Stamps]) -> list[Path]:
    """Returns what has changed. The events of one save come together."""
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    # Folders, as editors save by replacing a file. Not all that is in them, which may be a virtual environment.
    folders = {path.parent for path in before if path.parent.is_dir()} or {Path(tempfile.gettempdir())}
    events = watchfiles.awatch(
        *folders, recursive=False, rust_timeout=_LOOK_ANYWAY_MS, yield_on_timeout=True, ignore_permission_denied=True
    )
    async with aclosing(events):
        while True:
            await anext(events)
            now = look()
            if changed := [path for path in {**before, **now} if before.get(path) != now.get(path)]:
                return changed


def _is_log(file: Path) -> bool:
    with suppress(OSError):
        return file.suffix == ".log" or any(os.path.samestat(file.stat(), os.fstat(own)) for own in (1, 2))
    return False
