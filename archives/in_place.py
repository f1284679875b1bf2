"""Opens a model that was never packed: its code is copied, as it may be edited, and its weights are linked."""

import inspect
import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from v2serve.common.archive_info import ArchiveInfo
from v2serve.common.worker_config import WorkerConfig

from .errors import ArchiveError
from .model_yaml import CONFIG_FILE, DEFAULT_BATCH_SIZE, read_checked_yaml
from .paths import real_path
from .reader import MANIFEST, UnpackedModel, open_folder
from .sources import TOKENS_FILE, Staging
from .writer import Recipe, stage

logger = logging.getLogger("v2serve")

# Names that begin like these are not linked, so that nothing we write goes through a link to the user's files.
_NOT_BESIDE = (".", "__pycache__", "v2serve", CONFIG_FILE, TOKENS_FILE, Path(MANIFEST).parts[0])


def name_for(path: Path) -> str:
    """Makes a model's name from a file or a folder. The hub's cache names a folder after a commit."""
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
        handler = staging.origins.get(model.info.handler.partition(":")[0])
        if handler and not recipe.model:
            _link_neighbours(handler, folder)
    except OSError as error:
        raise ArchiveError(f"{error.filename}: {error.strerror}") from None
    code = {name: os.path.abspath(path) for name, path in staging.origins.items() if name.endswith(".py")}
    return replace(model, worker=WorkerConfig(origins=code))


def open_class(handler: type, recipe: Recipe, staging: Staging) -> UnpackedModel:
    """Makes the model's folder for a handler class that is imported already."""
    if recipe.handler or recipe.model_file:
        raise ArchiveError(f"{handler.__name__} is the handler, so it takes no other handler or model file")
    settings = read_checked_yaml(recipe.config) if recipe.config else {}
    staging.folder.mkdir()
    for path in recipe.extra_files:
        staging.add(path, real_path(path).name)
    model = {"modelName": recipe.name, "modelVersion": recipe.version}
    if not recipe.model:
        file = getattr(inspect.getmodule(handler), "__file__", None)
        _link_neighbours(Path(file or handler.__name__), staging.folder)  # In a notebook, that is the working folder.
    else:
        serialized_file = staging.add_model(recipe.model)
        if serialized_file:
            model["serializedFile"] = serialized_file
    filled_in = [] if "batchSize" in settings else ["batchSize"]
    info = ArchiveInfo(f"{handler.__name__}.py", filled_in, trust_remote_code=recipe.trust_remote_code)
    return UnpackedModel(staging.folder, {"model": model}, info, {"batchSize": DEFAULT_BATCH_SIZE, **settings})


def _link_neighbours(handler: Path, folder: Path) -> None:
    """With no model named, the handler's own folder is its model's. Code is left out, as `pack` would leave it."""
    for path in handler.absolute().parent.iterdir():
        is_code = path.suffix == ".py" or os.path.exists(path / "__init__.py")
        if not (is_code or path.name.startswith(_NOT_BESIDE) or (folder / path.name).exists()):
            (folder / path.name).symlink_to(path)
