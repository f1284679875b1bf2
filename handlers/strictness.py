"""A model that a ready-made handler follows only in part is refused, unless an earlier release already packed it."""

import logging
from pathlib import Path

logger = logging.getLogger("v2serve")

_stored: set[Path] = set()


def note_as_stored(model_dir: Path) -> None:
    _stored.add(model_dir)


def refuse_unless_stored(path: Path, error: ValueError) -> None:
    """`path` is in the model's folder. An upgrade must not stop what serves, as its vectors may be in an index."""
    if _stored.isdisjoint([path, *path.parents]):
        raise error
    logger.warning("its answers may differ from its library's, and `pack` would refuse it, as %s", error)
