"""A model's template: an idle copy of its first CPU worker, made just after the warm-up.

The other workers and all replacements are forked from it. So they share its weights, until they write to them.
"""

import logging
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from v2serve.common.allocator import return_freed_memory
from v2serve.common.archive_info import READY_MADE, ArchiveInfo
from v2serve.server.ipc.forking import announce

from . import descendants
from .fork_safety import Resources
from .forking import fork_on_demand
from .kept_state import KeptState
from .threads import start_torch_pool

logger = logging.getLogger("v2serve")

_TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"


class Template:
    """Make it before the load."""

    def __init__(self, control: socket.socket, folder: Path) -> None:
        archive = ArchiveInfo.read(folder)
        assert archive.serving is not None
        self._name = archive.serving.name
        self._control = control
        start_torch_pool(archive.serving.threads)
        self._resources = Resources()
        runs_users_code = archive.handler not in READY_MADE or len(list(folder.glob("*.py"))) > 1
        self._kept_state = KeptState(folder) if runs_users_code else None

    @contextmanager
    def loading(self) -> Iterator[None]:
        """The tokenizers' threads cannot be stopped, so they must not start before the fork."""
        is_unset = _TOKENIZER_THREADS not in os.environ
        if is_unset:
            os.environ[_TOKENIZER_THREADS] = "off"  # a handler that sets it would write "false"
        yield
        if is_unset and os.environ.get(_TOKENIZER_THREADS) == "off":
            del os.environ[_TOKENIZER_THREADS]

    def leave(self, model: object, descriptors: Sequence[int]) -> list[int] | None:
        """Returns None in this worker, and its descriptors in each new one. `descriptors` are this worker's."""
        with self._control:
            obstacle = self._obstacle(model)
            if obstacle:
                logger.info("model %s: each worker loads its own copy, as the load leaves %s", self._name, obstacle)
                self._control.shutdown(socket.SHUT_RDWR)  # the handler's subprocesses may hold it too
                return None
            return_freed_memory()  # the template would keep what the load has freed
            if not _fork_sibling():
                return None
            for descriptor in descriptors:
                os.close(descriptor)
            announce(self._control)
            _, passed = fork_on_demand(self._control)
            self._resources.reopen_files()
            start_torch_pool()
            return passed

    def _obstacle(self, model: object) -> str:
        try:
            if self._kept_state:
                if descendants.has_descendants():
                    return "a subprocess running"
                return self._resources.obstacle() or self._kept_state.obstacle(model)
            return self._resources.obstacle()
        except Exception as error:  # the model works without a template
            return f"something that could not be examined ({error})"


def _fork_sibling() -> bool:
    """Returns True in the new process. The forker adopts it, and spares it at this worker's end for its group."""
    forkers_group = os.getpgid(os.getppid())
    child = os.fork()
    if child:
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        return False
    with suppress(OSError):
        os.setpgid(0, forkers_group)
        if os.fork() == 0:
            return True
    os._exit(0)
