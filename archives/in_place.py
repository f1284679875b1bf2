"""Opens a model that was never packed: its code is copied, as it may be edited, and its weights are linked."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from .errors import ArchiveError
from .model_yaml import CONFIG_FILE
from .reader import MANIFEST, UnpackedModel, open_folder
from .sources import TOKENS_FILE, Staging
from .writer import Recipe, stage

logger = logging.getLogger("v2serve")

# Beginnings of names. What we write into the folder must not go through a link.
_NOT_BESIDE = (".", "__pycache__", "v2serve", CONFIG_FILE, TOKENS_FILE, Path(MANIFEST).parts[0])


def name_for(path: Path) -> str:
    """A model's name, from a file or a folder. The hub's cache names a folder after a commit."""
    path = Path(os.path.abspath(path))
    name = path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
    return tidy_name(path.stem if path.is_file() else name)


def tidy_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).lstrip("_.-")[:200].rstrip("-") or "model"


def open_in_place(recipe: Recipe, staging: Staging) -> UnpackedModel:
    """Nothing that the recipe names is written to. `staging` is left knowing where each file came from."""
    folder = staging.folder
    try:
        manifest = stage(recipe, staging, lambda news: logger.info("model %s: %s", recipe.name, news))
        (folder / MANIFEST).parent.mkdir(exist_ok=True)
        (folder / MANIFEST).write_text(manifest, encoding="utf-8")
        model = open_folder(folder)
        if not recipe.model and (handler := staging.origins.get(model.info.handler.partition(":")[0])):
            _link_neighbours(handler, folder)
    except OSError as error:
        raise ArchiveError(f"{error.filename}: {error.strerror}") from None
    code = {name: os.path.abspath(path) for name, path in staging.origins.items() if name.endswith(".py")}
    return replace(model, hints={"origins": code})


def _link_neighbours(handler: Path, folder: Path) -> None:
    """With no model named, the handler's own folder is its model's. Code is left out, as `pack` would leave it."""
    for path in handler.absolute().parent.iterdir():
        is_code = path.suffix == ".py" or os.path.exists(path / "__init__.py")
        if not (is_code or path.name.startswith(_NOT_BESIDE) or (folder / path.name).exists()):
            (folder / path.name).symlink_to(path)
