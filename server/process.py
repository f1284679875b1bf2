"""Settings of the whole process, for the front and the embedded workers alike."""

import ctypes
import logging
import os
import platform
import pwd
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("v2serve").setLevel(logging.INFO)


def suit_any_user(scratch: Path) -> None:
    """A container's UID may have no name and no home, and torch and pip ask for both."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        os.environ.setdefault("USER", "v2serve")
    if not os.access(os.environ.get("HOME", ""), os.W_OK):
        os.environ["HOME"] = str(scratch)


def keep_freed_memory() -> None:
    """glibc hands each large freed block back to the kernel, so the next tensor would fault in every page anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
