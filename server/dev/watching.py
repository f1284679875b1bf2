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
from v2serve.server.file_state import FileState, file_state

Snapshot = dict[Path, FileState]

# Some mounts send no events, and events during a load are missed, so the files are polled too.
_POLL_MS = 1000


def snapshot(paths: Iterable[Path]) -> Snapshot:
    """A folder stands for its files. Logs are left out, as each load writes to ours and would cause the next."""
    states: Snapshot = {}
    for path in paths:
        states[path] = None
        with suppress(OSError):
            files = [file for file in walk_files(path) if not _is_log(file)] if path.is_dir() else [path]
            states |= {file: file_state(file) for file in files}
    return states


def named_beside(code: Path, with_data: bool) -> list[Path]:
    """Returns the files beside `code` that it names, such as a module that it could not import yet."""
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

    named = [path for path in neighbours if is_named(path)]
    return named + _quoted_below(code.parent, text) if with_data else named


def _quoted_below(home: Path, text: str) -> list[Path]:
    """Finds files written as "data/a.txt" or as "data" / "a.txt". No folder is listed, as one may be huge."""
    names = {name.lstrip("/") for name in re.findall(r"[\w./ -]+(?=['\"])", text) if ".." not in name}
    folders = {home, *filter(os.path.isdir, (home / name for name in names))}
    paths = (folder / name for folder in folders for name in names)
    return [path for path in paths if os.path.isfile(path) and not _is_log(path)]


async def next_change(before: Snapshot, look: Callable[[], Snapshot]) -> list[Path]:
    """Returns what has changed. The events of one save come together."""
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    # Editors save by replacing a file, so folders are watched. Subfolders are not: one may be a virtual environment.
    folders = {path.parent for path in before if path.parent.is_dir()} or {Path(tempfile.gettempdir())}
    events = watchfiles.awatch(
        *folders, recursive=False, rust_timeout=_POLL_MS, yield_on_timeout=True, ignore_permission_denied=True
    )
    async with aclosing(events):
        while True:
            await anext(events)
            now = look()
            changed = [path for path in before | now if before.get(path) != now.get(path)]
            if changed:
                return changed


def _is_log(file: Path) -> bool:
    with suppress(OSError):
        return file.suffix == ".log" or any(os.path.samestat(file.stat(), os.fstat(stream)) for stream in (1, 2))
    return False
