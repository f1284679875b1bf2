"""Lends the front's standard input to a worker's debugger, a line for each connection."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from v2serve.server.options import StartError


@contextmanager
def lend_terminal(address: Path) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(os.fspath(address))
        except OSError as error:
            raise StartError(f"--debug cannot make the socket {address} ({error}): set a shorter TMPDIR") from None
        listener.listen()
        threading.Thread(target=_answer, args=[listener], daemon=True).start()
        yield


def _answer(listener: socket.socket) -> None:
    # The file is unbuffered, as Python cannot exit while a thread holds the lock of sys.stdin.
    with suppress(OSError), open(0, "rb", buffering=0, closefd=False) as terminal:
        while True:
            with listener.accept()[0] as worker, suppress(OSError):
                worker.sendall(terminal.readline())
