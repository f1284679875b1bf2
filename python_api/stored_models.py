"""Finds the models that a pipeline uses, where no server has them."""

import os
from pathlib import Path

from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import is_model, version_order
from v2serve.server.models.store import Source, Store


def default_store(target: str | type) -> Path:
    """An archive's models lie beside it."""
    path = Path(os.path.expanduser(target)) if isinstance(target, str) else None
    return (path.absolute().parent if path and is_model(path) else Path("model_store")).absolute()


def find_in_store(store: Path, entry: str) -> Source:
    """`entry` is NAME/VERSION, or NAME for the latest version, as on a server."""
    name, _, version = entry.partition("/")
    sources = Store(store).scan() if store.exists() else []
    versions = {source.version: source for source in sources if source.name == name}
    if versions and not version:
        version = max(versions, key=version_order)
    found = versions.get(version) or versions.get(f"{version}.0")
    if found:
        return found
    there = sorted(f"{source.name}/{source.version}" for source in sources)
    raise ArchiveError(
        f"the pipeline uses {entry!r}, but the model store {store} has {there or 'no models'}: "
        "pack that model into it, or name another store (model_store, --model-store)"
    )
