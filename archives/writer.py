"""Writes a standard `.mar`, through torch-model-archiver."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from model_archiver.model_archiver_config import ModelArchiverConfig
from model_archiver.model_packaging_utils import ModelExportUtils

from v2serve.common.archive_info import INFO_FILE, READY_MADE, ArchiveInfo
from v2serve.common.settings import closest

from .entry_module import ENTRY_FILE, write_entry
from .errors import ArchiveError
from .model_yaml import CONFIG_FILE, TORCHSERVE_DEFAULTS, read_checked_yaml
from .reader import MANIFEST, check_name
from .sources import Staging


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    handler: str
    model: str | None = None
    model_file: Path | None = None
    config: Path | None = None
    version: str = "1.0"
    extra_files: Sequence[Path] = ()
    requirements: Path | None = None
    bundle: bool = False
    batch_multi_input: bool = False


def pack(recipe: Recipe, store: Path, check: Callable[[Path], None], force: bool = False) -> Path:
    """`check` is given the staged folder, and raises ArchiveError if it would not serve."""
    check_name(recipe.name)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", recipe.version):
        raise ArchiveError(
            f"version {recipe.version!r}: expected letters, digits, dots, dashes or underscores, like 1.0"
        )
    target = store / f"{recipe.name}.mar"
    exists = ArchiveError(f"{target} exists: add --force to replace it")
    if os.path.lexists(target) and not force:
        raise exists
    try:
        with tempfile.TemporaryDirectory(prefix="v2serve-pack-") as scratch:
            folder = Path(scratch).resolve() / "model"
            manifest = _stage(recipe, folder)
            _try_out(folder, manifest, check)
            store.mkdir(parents=True, exist_ok=True)
            # Beside the target, so that the move is atomic; hidden, so that a server does not list it.
            with tempfile.TemporaryDirectory(prefix=".pack-", dir=store) as partial:
                ModelExportUtils.archive(partial, recipe.name, str(folder), manifest, "zip-store")
                if os.path.lexists(target) and not force:
                    raise exists
                os.replace(Path(partial, target.name), target)
    except OSError as error:
        raise ArchiveError(f"{error.filename or target}: {error.strerror}") from None
    return target


def _stage(recipe: Recipe, folder: Path) -> str:
    """Fills the folder, and returns the manifest."""
    settings = read_checked_yaml(recipe.config) if recipe.config else {}
    folder.mkdir()
    staging = Staging(folder)
    handler = _stage_handler(recipe, staging)
    if recipe.model_file:
        staging.add_code(recipe.model_file)
    for path in recipe.extra_files:
        staging.add(path, path.resolve().name if path.name in ("", "..") else path.name)
        if path.suffix == ".py" or (path / "__init__.py").is_file():
            staging.add_imports_of(path)
    if recipe.requirements:
        staging.add(recipe.requirements, "requirements.txt")
    serialized_file = staging.add_model(recipe.model) if recipe.model else None
    for reserved in (ENTRY_FILE, INFO_FILE, MANIFEST):
        if (folder / reserved).exists():
            raise ArchiveError(f"{reserved} is among the files, but pack writes its own: leave it out")
    if (folder / CONFIG_FILE).exists() and not recipe.config:
        settings = read_checked_yaml(folder / CONFIG_FILE)
    if recipe.bundle:
        staging.add_v2serve()

    if handler == "generation":
        settings.setdefault("precision", "auto")
    filled_in = _fill_in(settings)
    (folder / CONFIG_FILE).write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    write_entry(folder, ArchiveInfo(handler, filled_in, recipe.batch_multi_input))
    config = ModelArchiverConfig(
        model_name=recipe.name,
        handler=ENTRY_FILE,
        version=recipe.version,
        serialized_file=serialized_file,
        model_file=recipe.model_file and recipe.model_file.name,
        requirements_file=recipe.requirements and "requirements.txt",
        config_file=CONFIG_FILE,
    )
    return str(ModelExportUtils.generate_manifest_json(config))


def _stage_handler(recipe: Recipe, staging: Staging) -> str:
    if recipe.handler in READY_MADE:
        if not recipe.model:
            raise ArchiveError(f"the {recipe.handler} handler needs --model, with a path or a Hugging Face id")
        return recipe.handler
    parts = re.fullmatch(r"(.*\.py)(:\w+)?", recipe.handler, re.DOTALL)
    if not parts:
        close = closest(recipe.handler, READY_MADE)
        raise ArchiveError(
            f"--handler {recipe.handler}: expected FILE.py or one of {', '.join(READY_MADE)}"
            + (f"; did you mean {close}?" if close else "")
        )
    file = Path(parts[1]).expanduser()
    if ":" in file.name:
        raise ArchiveError(f"{file.name}: a handler's file name cannot hold a colon")
    staging.add_code(file)
    return file.name + (parts[2] or "")


def _fill_in(settings: dict[str, Any]) -> list[str]:
    if settings.get("minWorkers") == 0:
        raise ArchiveError("minWorkers: 0 would start no worker; leave it out for the default")
    if settings.get("maxBatchDelay") == 0:  # TorchServe would wait 100 ms; the embedded engine's default is no wait
        del settings["maxBatchDelay"]
    defaults = {**TORCHSERVE_DEFAULTS, "maxWorkers": settings.get("minWorkers", 1)}
    filled_in = [key for key in defaults if key not in settings]
    settings.update({key: defaults[key] for key in filled_in})
    return filled_in


def _try_out(folder: Path, manifest: str, check: Callable[[Path], None]) -> None:
    before = set(folder.rglob("*"))
    (folder / MANIFEST).parent.mkdir()
    (folder / MANIFEST).write_text(manifest, encoding="utf-8")
    check(folder)
    for created in sorted(set(folder.rglob("*")) - before, reverse=True):  # the archiver writes its own manifest
        created.rmdir() if created.is_dir() and not created.is_symlink() else created.unlink()
