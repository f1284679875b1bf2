"""Helps a handler's author: tracebacks name their own files, and a debugger gets the server's terminal."""

import io
import logging
import os
import socket
import sys
from collections.abc import Mapping
from importlib import machinery
from pathlib import Path
from types import CodeType

from v2serve.common.worker_config import WorkerConfig

logger = logging.getLogger("v2serve")

_origins: dict[str, str] = {}


class CopyLoader(machinery.SourceFileLoader):
    """Runs the worker's copy of a file under the name of the original, which is the one to edit."""

    def __init__(self, name: str, path: str, origins: Mapping[str, str] = _origins) -> None:
        super().__init__(name, path)
        self._origin = origins.get(path)

    def get_code(self, fullname: str) -> CodeType | None:
        if self._origin:
            return compile(self.get_data(self.path), self._origin, "exec", dont_inherit=True)
        return super().get_code(fullname)


def set_up(config: WorkerConfig, model_dir: Path) -> None:
    if config.origins:
        _origins.update({os.fspath(model_dir / name): origin for name, origin in config.origins.items()})
        loaders = (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (CopyLoader, machinery.SOURCE_SUFFIXES)
        for folder in {os.fspath(model_dir), *map(os.path.dirname, _origins)}:
            sys.path_importer_cache[folder] = machinery.FileFinder(folder, *loaders)
    if config.terminal:
        sys.stdin = _Terminal(config.terminal)
    elif "PYTHONBREAKPOINT" not in os.environ:  # pdb would find no input, and fail the request
        sys.breakpointhook = _ignore_breakpoint


def from_users_code_on(error: BaseException, config: WorkerConfig) -> BaseException:
    """Returns the error without the frames that led to the user's code."""
    files, frames = set(config.origins.values()), error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename not in files:
        frames = frames.tb_next
    return error.with_traceback(frames) if frames or getattr(error, "filename", None) in files else error


def _ignore_breakpoint(*arguments: object, **options: object) -> None:
    logger.warning("breakpoint() is ignored: to stop there, use `v2serve serve --debug`")
    sys.breakpointhook = lambda *arguments, **options: None


class _Terminal(io.TextIOBase):
    """A worker may not read the terminal, as it is not in the foreground. So it asks the front for each line."""

    encoding = "utf-8"

    def __init__(self, address: str) -> None:
        self._address = address

    def readable(self) -> bool:
        return True

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        with socket.socket(socket.AF_UNIX) as front:
            front.connect(self._address)
            with front.makefile(encoding=self.encoding, errors="replace") as lines:
                return lines.readline()
