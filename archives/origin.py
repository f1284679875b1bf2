"""The Hugging Face id that a model came from. OpenAI's clients often send it as the model's name."""

import json
import os
import zipfile
from contextlib import suppress
from pathlib import Path

from .hub import is_hub_id
from .reader import MANIFEST

_CACHE_PREFIX = "models--"


def with_origin(manifest: str, model: str | None) -> str:
    """Notes the id in a new archive's manifest. `model` is what `pack` was given."""
    if not model:
        return manifest
    path = Path(os.path.expanduser(model))
    hub_id = model.removeprefix("hf://") if not os.path.exists(path) and is_hub_id(model) else _id_in_cache(path)
    if not hub_id:
        return manifest
    document = json.loads(manifest)
    document["model"]["hubId"] = hub_id
    return json.dumps(document, indent=2)


def origin_of(path: Path) -> str | None:
    """`path` is an archive, packed or not, or a model's folder."""
    with suppress(OSError, ValueError, KeyError, TypeError, RuntimeError, zipfile.BadZipFile):
        if path.is_dir():
            return _id_in_cache(path) or str(json.loads((path / MANIFEST).read_bytes())["model"]["hubId"])
        with zipfile.ZipFile(path) as archive, archive.open(MANIFEST) as file:
            return str(json.loads(file.read(1 << 20))["model"]["hubId"])
    return None


def _id_in_cache(folder: Path) -> str | None:
    """The hub's cache keeps a model in models--ORGANISATION--NAME/snapshots/COMMIT."""
    snapshots = folder.absolute().parent
    if snapshots.name != "snapshots" or not snapshots.parent.name.startswith(_CACHE_PREFIX):
        return None
    return snapshots.parent.name.removeprefix(_CACHE_PREFIX).replace("--", "/")
