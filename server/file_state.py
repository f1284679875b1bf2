"""Tells when a file has changed."""

import os
from pathlib import Path


def stamp(path: Path) -> tuple[int, int, int] | None:
    """It follows links, which is how Kubernetes replaces a Secret's files. None if there is no such file."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns, found.st_size
