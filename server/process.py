"""Settings of the whole process, for the front and the embedded workers alike."""

import logging
import os
import pwd
from pathlib import Path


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
