"""Spares a process that imports torch two costs of the interpreter: collections while it starts, and finalization."""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import psutil


@contextmanager
def no_full_collections() -> Iterator[None]:
    """A full collection would walk all the objects that imports have made. Young garbage is still freed."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0], usual[1], 1 << 30)
    ours = gc.get_threshold()
    try:
        yield
    finally:
        if gc.get_threshold() == ours:  # a handler may set its own
            gc.set_threshold(*usual)


def exit_quickly(status: int) -> NoReturn:
    """Python's own exit takes torch apart, which is slow and copies shared pages. Only threads and files need it."""
    if threading.active_count() > 1 or any(file.fd > 2 for file in psutil.Process().open_files()):
        sys.exit(status)
    try:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
