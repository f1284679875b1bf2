"""Sets up the front's process: its signals, and the environment and limits that its workers inherit."""

import asyncio
import logging
import os
import pwd
import re
import resource
import signal
from contextlib import suppress
from pathlib import Path

_WANTED_FILES = 65536
_MAX_RESERVED_FILES = 4096


def suit_any_user(scratch: Path) -> None:
    """A container's UID may have no name and no home, and torch and pip ask for both."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        os.environ.setdefault("USER", "v2serve")
    if not os.access(os.environ.get("HOME", ""), os.W_OK):
        os.environ["HOME"] = str(scratch)


def stop_signal(parent_socket: int | None) -> asyncio.Future[int]:
    """Returns a future of the first SIGTERM or SIGINT. The closing of the parent's socket counts as SIGTERM."""
    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[int] = loop.create_future()

    def on_signal(number: int) -> None:
        if not signalled.done():
            signalled.set_result(number)
        elif number == signal.SIGINT:  # A second Ctrl-C exits at once, and the reaper process ends the workers.
            os._exit(128 + number)

    def on_parent_gone(descriptor: int) -> None:
        loop.remove_reader(descriptor)
        on_signal(signal.SIGTERM)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal, number)
    if parent_socket is not None:
        os.set_inheritable(parent_socket, False)
        loop.add_reader(parent_socket, on_parent_gone, parent_socket)
    return signalled


def hide_variables(pattern: re.Pattern[str] | None) -> None:
    """Keeps `blacklist_env_vars` from every process that is started from now on."""
    for name in list(os.environ):
        # BaseHandler reads TS_IPEX_*, which TorchServe sets from its file whatever the environment says.
        if name.startswith("TS_IPEX_") or (pattern and pattern.fullmatch(name)):
            del os.environ[name]


def allow_connections(wanted: int | None) -> int:
    """Raises the limit on open files. Returns how many may be connections: the rest start workers and load models."""
    soft, hard = (limit if limit >= 0 else 1 << 20 for limit in resource.getrlimit(resource.RLIMIT_NOFILE))
    raised = min(hard, max(soft, _WANTED_FILES, (wanted or 0) + _MAX_RESERVED_FILES))
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        soft = raised
    allowed = soft - min(soft // 4, _MAX_RESERVED_FILES)
    if wanted and wanted > allowed:
        logging.getLogger("v2serve").warning("the limit of %d open files leaves room for %d connections", soft, allowed)
    return min(wanted or min(allowed, _WANTED_FILES), allowed)
