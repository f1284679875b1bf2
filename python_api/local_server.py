"""`v2serve.serve`: a real server for one model, on free loopback ports, for a notebook or a test."""

import inspect
import json
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Container, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

from v2serve.archives.errors import ArchiveError
from v2serve.archives.model_yaml import as_file
from v2serve.archives.reader import check_name

AnyPath = str | PathLike[str]

_ON_FREE_PORTS = ["--host=127.0.0.1", "--http-port=0", "--grpc-port=0", "--metrics-port=0", "--drain-delay=0"]
# The server gives open requests 24 s.
_STOP_SECONDS = 30


def serve(
    target: AnyPath | type,
    *,
    model: AnyPath | None = None,
    config: AnyPath | Mapping[str, Any] | None = None,
    name: str | None = None,
    handler: str | None = None,
    flags: Sequence[str] = (),
    models: Mapping[str, AnyPath | type] | None = None,
) -> "Server":
    """Runs `v2serve serve` in a child process, and returns once the model answers. `flags` are further flags of it.

    `config` is the model's YAML, as a path or a dict. Use the result in a `with` block, or call its `close`.
    `models` are further targets by name, such as those that a pipeline uses.
    """
    if name is not None:
        check_name(name)
    scratch = tempfile.TemporaryDirectory(prefix="v2serve-")
    options = {"model": model, "config": as_file(config, Path(scratch.name)), "handler": handler}
    arguments = [f"--{option}={fspath(value)}" for option, value in options.items() if value is not None]
    others = [f"{other}={_as_argument(each)}" for other, each in (models or {}).items()]
    first = _as_argument(target) if name is None else f"{name}={_as_argument(target)}"
    return Server([*arguments, *flags, "--", first, *others], scratch, others=models or ())


class Server:
    """It ends with its `with` block, or with this process."""

    name: str
    """The model's name."""
    url: str
    """For REST, as in http://127.0.0.1:41234."""
    grpc_address: str
    """As in 127.0.0.1:41235."""
    metrics_url: str

    def __init__(
        self, arguments: list[str], scratch: "tempfile.TemporaryDirectory[str]", others: Container[str]
    ) -> None:
        self._log = Path(scratch.name, "log")
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "v2serve.cli", "serve", f"--parent-socket={theirs.fileno()}"]
        with theirs, self._log.open("wb") as log:
            # In a session of its own, as interrupting a notebook's cell would otherwise stop it.
            process = subprocess.Popen(
                [*command, *_ON_FREE_PORTS, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = process.pid
        self._stop = weakref.finalize(self, _stop, process, ours, scratch)
        try:
            with ours.makefile("rb") as lines:
                announcement = lines.readline()
            if not announcement:
                process.wait()
                raise RuntimeError(f"the server did not start:\n{self.log.rstrip()[-4000:]}")
        except BaseException:
            self.close()
            raise
        places = json.loads(announcement)
        self.name, self.url = next(name for name in places["models"] if name not in others), places["http"]
        self.grpc_address, self.metrics_url = places["grpc"], f"{places['metrics']}/metrics"

    @property
    def log(self) -> str:
        """All that the server has printed so far."""
        return self._log.read_text(errors="replace")

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _stop(process: "subprocess.Popen[bytes]", link: socket.socket, scratch: "tempfile.TemporaryDirectory[str]") -> None:
    process.terminate()
    link.close()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    scratch.cleanup()


def _as_argument(target: AnyPath | type) -> str:
    if not isinstance(target, type):
        return fspath(target)
    file = getattr(inspect.getmodule(target), "__file__", None)
    if not file or target.__module__ == "__main__" or target.__qualname__ != target.__name__:
        raise ArchiveError(
            f"a server cannot import {target.__qualname__}: define it at the top level of a module of its own, "
            "or use v2serve.load, which takes any class"
        )
    return f"{file}:{target.__name__}"
