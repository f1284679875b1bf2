"""Fetches a model from Hugging Face into the hub's own cache. The hub's client shows the progress."""

import glob
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from .errors import ArchiveError
from .hub_files import needed_files
from .kinds import WEIGHTS

_SCHEME = "hf://"
_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?")
_MODEL_SUFFIXES = (*WEIGHTS, ".py", ".gguf", ".mar", ".tar.gz", ".tgz")


def is_hub_id(model: str) -> bool:
    model = model.removeprefix(_SCHEME)
    return bool(_HUB_ID.fullmatch(model)) and not model.startswith(".") and not model.endswith(_MODEL_SUFFIXES)


def download(model_id: str, revision: str | None = None) -> tuple[Path, list[str]]:
    """Returns the model's folder in the cache, and the names of the files that PyTorch needs."""
    model_id = model_id.removeprefix(_SCHEME)
    try:
        import huggingface_hub
    except ImportError:
        raise ArchiveError(
            f"{model_id}: no such file or folder. To download it from Hugging Face, "
            "install v2serve's 'transformers' extra (pip install 'transformers>=5')"
        ) from None
    try:
        return _fetch(huggingface_hub, model_id, revision)
    except Exception as error:  # Each version of the client raises different errors.
        reason = str(error).strip().partition("\n")[0]
    cached = _cached(huggingface_hub, model_id, revision)
    if not cached:
        raise ArchiveError(f"{model_id}: no such file or folder, and Hugging Face did not serve it: {reason}")
    print(f"using the cached {model_id}, as Hugging Face did not serve it: {reason}", file=sys.stderr)
    return cached


def _fetch(hub: ModuleType, model_id: str, revision: str | None) -> tuple[Path, list[str]]:
    def fetch(name: str) -> Path:
        return Path(hub.hf_hub_download(model_id, name, revision=revision))

    listed = hub.list_repo_files(model_id, revision=revision)
    names = needed_files(listed, lambda name: json.loads(fetch(name).read_bytes()))
    if not names:
        raise ValueError("it has no files for PyTorch")
    missing = sorted(set(names) - set(listed))
    if missing:
        raise ValueError(f"its settings name the weights {missing[0]}, which it does not hold")
    used_folders, spare = {name.partition("/")[0] for name in names}, set(listed) - set(names)
    tops = {name: name.partition("/")[0] for name in spare if not name.startswith(".")}
    others = sorted({name if top in used_folders else top for name, top in tops.items()})
    if others:
        print(f"leaving out what is not needed of {model_id}: {', '.join(others)}", file=sys.stderr)
    # The commit is that of a file, as in transformers: a mirror's index may name one that it does not hold.
    first = min(names, key=lambda name: (name != "config.json", name.endswith(WEIGHTS)))
    commit = fetch(first).parents[first.count("/")].name
    return Path(hub.snapshot_download(model_id, revision=commit, allow_patterns=list(map(glob.escape, names)))), names


def _cached(hub: ModuleType, model_id: str, revision: str | None) -> tuple[Path, list[str]] | None:
    """Returns None unless the cached folder has all its weights, as a download may have been cut short."""
    with suppress(OSError, ValueError, KeyError):
        # With no pattern, the client would miss the files of other frameworks.
        folder = Path(
            hub.snapshot_download(model_id, revision=revision, local_files_only=True, allow_patterns=["config.json"])
        )
        held = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        names = needed_files(held, lambda name: json.loads((folder / name).read_bytes()))
        if set(names) <= set(held) and any(name.endswith(WEIGHTS) for name in names):
            return folder, names
    return None
