"""Tells when a file has changed."""

from pathlib import Path

FileState = tuple[int, int, int] | None


def file_state(path: Path) -> FileState:
    """A value that changes with the file, or None if it is missing. Links are followed, as Kubernetes swaps those."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns, found.st_size
