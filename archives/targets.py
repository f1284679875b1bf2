"""Tells what the target of `v2serve serve` or `v2serve.load` is: a handler, a model or an archive."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from .errors import ArchiveError
from .hub import download, is_hub_id
from .in_place import name_for, tidy_name
from .kinds import is_pretrained
from .reader import is_model, peek, refuse_workflow
from .upload import MODELS_FOLDER
from .writer import HANDLER_FILE, Recipe


def resolve_target(target: str, given: Recipe) -> tuple[str, Path, Recipe | None]:
    """Returns the model's name, its path, and its recipe unless it is packed."""
    code = HANDLER_FILE.fullmatch(target)
    if code:
        if given.handler:
            raise ArchiveError(f"{target} is a handler, so --handler cannot name another")
        path = Path(os.path.expanduser(code[1]))
        if not path.is_file():
            raise ArchiveError(f"{path}: no such file")
        return name_for(path), path, replace(given, handler=target, model=given.model and str(_fetch(given.model)))
    if given.model:
        raise ArchiveError(f"{target} is a model, so --model cannot name another")
    refuse_workflow(target)
    path = _fetch(target)
    if is_model(path):
        if not (given.trust_remote_code or os.path.exists(os.path.expanduser(target))):
            raise ArchiveError(f"{target} is an unpacked archive, which runs code of its own: give --trust-remote-code")
        if given != Recipe(name="", extra_files=[], trust_remote_code=given.trust_remote_code):
            raise ArchiveError(f"{target} is packed, with its own handler, files and settings")
        return tidy_name(peek(path)[0] or name_for(path)), path, None
    is_unknown = path.is_dir() and not given.handler and not is_pretrained(path)
    if is_unknown and ((path / MODELS_FOLDER).is_dir() or any(map(is_model, path.iterdir()))):
        raise ArchiveError(f"{target} is a model store: serve it with `v2serve start --model-store {target}`")
    return name_for(path), path, replace(given, model=str(path))


def _fetch(model: str) -> Path:
    """A hub model stays in the hub's cache."""
    if not model:
        raise ArchiveError("expected a path or a Hugging Face id, got an empty word")
    path = Path(os.path.expanduser(model))
    if os.path.exists(path):
        return path
    if not is_hub_id(model):
        raise ArchiveError(f"{model}: no such file or folder, nor is it a Hugging Face id, like ORGANISATION/MODEL")
    print(f"fetching {model} from Hugging Face, unless it is in the cache", file=sys.stderr)
    return download(model)[0]
