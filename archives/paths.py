"""Resolves symlinks where that is safe. Use this, and not `Path.resolve`, for any path of a user's."""

from contextlib import suppress
from pathlib import Path


def real_path(path: Path) -> Path:
    """Returns an absolute path to the same file, with no link in it but those that lead into another container.

    With oci://, KServe makes /mnt/models a link into /proc/PID/root of a sidecar. That reads as a link to "/", so the
    resolved path would name a file of this container, or none. The PID also changes whenever the sidecar restarts.
    """
    path = path.absolute()
    with suppress(OSError, RuntimeError):  # Python 3.11 raises RuntimeError for a loop of links.
        resolved = path.resolve()
        # A link may lead to a store that has yet to appear. It cannot be compared then, so its text decides.
        if path.is_symlink() and not path.exists() and not path.readlink().is_relative_to("/proc"):
            return resolved
        if resolved.samefile(path):
            return resolved
    return real_path(path.parent) / path.name
