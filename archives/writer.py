"""Writes a standard `.mar`, with torch-model-archiver's manifest."""

import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from model_archiver.model_archiver_config import ModelArchiverConfig
from model_archiver.model_packaging_utils import ModelExportUtils

from v2serve.common.archive_info import BATCH_CHECK_FILE, INFO_FILE, READY_MADE, ArchiveInfo
from v2serve.common.settings import closest
from v2serve.envelopes.labels import LABEL_FILES, read_labels

from .entry_module import ENTRY_FILE, write_entry
from .errors import ArchiveError
from .finding_yaml import choose_yaml, is_yaml_name, yaml_beside
from .kinds import guess_kind, is_pretrained, refuse_pointers
from .model_yaml import CONFIG_FILE, TORCHSERVE_DEFAULTS, read_checked_yaml
from .origin import with_origin
from .paths import real_path
from .reader import MANIFEST, check_name, peek, refuse_workflow, version_order
from .sources import Staging

HANDLER_FILE = re.compile(r"(.*\.py)(:\w+)?", re.DOTALL)
_MOST_NAMES_SHOWN = 10

# Nothing imports this file. It stays, so that the load refuses the model and does not generate in another way.
_CUSTOM_GENERATE = "custom_generate/generate.py"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    handler: str | None = None
    """With None, the model's files decide the handler."""
    model: str | None = None
    model_file: Path | None = None
    config: Path | None = None
    version: str = "1.0"
    extra_files: Sequence[Path] = ()
    requirements: Path | None = None
    bundle: bool = False
    batch_multi_input: bool = False
    trust_remote_code: bool = False

    @property
    def handler_file(self) -> Path | None:
        parts = HANDLER_FILE.fullmatch(self.handler or "")
        return Path(os.path.expanduser(parts[1])) if parts else None

    def nearby_yaml(self) -> list[Path]:
        """Returns the files that may be the model's YAML, beside the handler, the module or a lone file of weights."""
        model = Path(os.path.expanduser(self.model)) if self.model else None
        return yaml_beside(file for file in (self.handler_file, self.model_file, model) if file and file.is_file())


def pack(
    recipe: Recipe, store: Path, check: Callable[[Path], None], force: bool = False, say: Callable[[str], None] = print
) -> Path:
    """`check` is given the staged folder, and raises ArchiveError if it would not serve."""
    check_name(recipe.name)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", recipe.version):
        raise ArchiveError(
            f"version {recipe.version!r}: expected letters, digits, dots, dashes or underscores, like 1.0"
        )
    target = _target(recipe, store, force)
    try:
        with tempfile.TemporaryDirectory(prefix="v2serve-pack-") as scratch:
            folder = Path(scratch).resolve() / "model"
            staging = Staging(folder)
            manifest = stage(recipe, staging, say)
            _name_what_is_left_out(recipe, staging, say)
            _try_out(folder, manifest, check)
            store.mkdir(parents=True, exist_ok=True)
            # The draft lies beside the target, so the move is atomic. It is hidden, so no server lists it.
            with tempfile.TemporaryDirectory(prefix=".pack-", dir=store) as partial:
                _write_zip(folder, manifest, Path(partial, f"{recipe.name}.mar"))
                target = _target(recipe, store, force)  # Another version may have been packed meanwhile.
                os.replace(Path(partial, f"{recipe.name}.mar"), target)
    except OSError as error:
        raise ArchiveError(f"{error.filename or target}: {error.strerror}") from None
    higher = _higher_version(recipe, store)
    if higher:
        say(f"note: {higher.name} has a higher version, and a store's highest is its default")
    return target


def _name_what_is_left_out(recipe: Recipe, staging: Staging, say: Callable[[str], None]) -> None:
    names = list(dict.fromkeys(staging.left_out))
    if names:
        shown = ", ".join(names[:_MOST_NAMES_SHOWN])
        if len(names) > _MOST_NAMES_SHOWN:
            shown += f" and {len(names) - _MOST_NAMES_SHOWN} more"
        say(f"leaving out {shown}: hidden files, archives, tokens and earlier checks are not taken from a folder")
    handler = recipe.handler_file
    if handler:
        code = handler.read_text(errors="replace")
        for path in sorted(handler.parent.iterdir()):
            is_wanted = path.name in LABEL_FILES or re.search(rf"""['"/]{re.escape(path.name)}['"]""", code)
            if is_wanted and path.is_file() and not (is_yaml_name(path.name) or path.name in staging.origins):
                say(f"leaving out {path}, which lies beside the handler; --extra-files adds it")


def _write_zip(folder: Path, manifest: str, target: Path) -> None:
    """torch-model-archiver would drop some files without a word, such as any MANIFEST.json or .pyc."""
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        for file in sorted(folder.rglob("*")):
            if file.is_file():
                archive.write(file, file.relative_to(folder))
        archive.writestr(MANIFEST, manifest)


def _higher_version(recipe: Recipe, store: Path) -> Path | None:
    found = {file: peek(file) for file in store.glob(f"{recipe.name}*.mar")}
    versions = {file: version_order(version) for file, (name, version) in found.items() if name == recipe.name}
    highest = max(versions, key=versions.__getitem__, default=None)
    return highest if highest and versions[highest] > version_order(recipe.version) else None


def _target(recipe: Recipe, store: Path, force: bool) -> Path:
    """Returns NAME.mar, or NAME-VERSION.mar if another version has the first name."""
    first, later = store / f"{recipe.name}.mar", store / f"{recipe.name}-{recipe.version}.mar"
    name, version = peek(first)
    is_later = peek(later) == (recipe.name, recipe.version) or (name == recipe.name and version != recipe.version)
    target = later if is_later else first
    name, version = peek(target)
    if name not in (None, recipe.name) and (is_later or target.stem == f"{name}-{version}"):
        raise ArchiveError(f"{target} holds version {version} of the model {name}: rename that file first")
    if os.path.lexists(target) and not force:
        raise ArchiveError(f"{target} exists: add --force to replace it, or give another --version to keep both")
    return target


def stage(recipe: Recipe, staging: Staging, say: Callable[[str], None]) -> str:
    """Fills the staging folder, and returns the manifest."""
    settings = read_checked_yaml(recipe.config) if recipe.config else {}  # A mistake shows before a download.
    folder = staging.folder
    folder.mkdir()
    handler = _stage_handler(recipe, staging)
    if recipe.model_file:
        staging.add_code(recipe.model_file)
    for path in recipe.extra_files:
        staging.add(path, real_path(path).name if path.name in ("", "..") else path.name)
        if path.suffix == ".py" or (path / "__init__.py").is_file():
            staging.add_imports_of(path)
    if recipe.requirements:
        staging.add(recipe.requirements, "requirements.txt")
    given_files = set(staging.origins)
    serialized_file = staging.add_model(recipe.model) if recipe.model else None
    for reserved in (ENTRY_FILE, INFO_FILE, MANIFEST):
        if (folder / reserved).exists():
            raise ArchiveError(f"{reserved} is among the files, but pack writes its own: leave it out")
    staged_yaml = [path for name, path in staging.origins.items() if is_yaml_name(name)]
    config_file = choose_yaml(recipe.config, [*recipe.nearby_yaml(), *staged_yaml], say)
    if config_file:
        settings = read_checked_yaml(config_file)
    if handler is None or handler in READY_MADE:
        refuse_pointers(staging.origins.values())
    if handler is None:
        is_part = serialized_file in ("model.safetensors", "pytorch_model.bin", "config.json") and not given_files
        home = staging.origins[str(serialized_file)].parent if is_part else None
        if home and is_pretrained(home):
            raise ArchiveError(f"{serialized_file} is only one of the model's files: give its folder, {home}")
        handler, evidence = guess_kind(folder, serialized_file)
        if handler in ("embedding", "detection") and {"task", "defaults"} & set(settings.get("handler") or ()):
            handler, evidence = "pipeline", "its YAML has a pipeline's settings"
        say(f"using the {handler} handler, as {evidence}; --handler chooses another")
    if handler in ("embedding", "rerank"):
        staging.add_adapter_bases()
    # The folder is first on the worker's path, so a hub model's `transformers.py` would be run.
    wants_no_code = handler in READY_MADE and recipe.handler != "module" and not (recipe.model_file or serialized_file)
    if recipe.trust_remote_code and handler != "module":
        wants_no_code = False
    code = staging.remove_code(staging.origins.keys() - given_files - {_CUSTOM_GENERATE}) if wants_no_code else []
    if code:
        if handler == "module" and "model.py" in code:
            raise ArchiveError("the model has code of its own, model.py: to have it run, give --handler module")
        say(f"leaving out {', '.join(code)}, as a ready-made handler runs none of a model's code unless trusted")
    if handler == "module":
        try:
            read_labels(folder)
        except ValueError as error:
            raise ArchiveError(str(error)) from None
    if recipe.bundle:
        staging.add_v2serve()

    if handler == "generation":
        settings.setdefault("precision", "auto")
    return _write_metadata(recipe, folder, handler, settings, serialized_file)


def _write_metadata(
    recipe: Recipe, folder: Path, handler: str, settings: dict[str, Any], serialized_file: str | None
) -> str:
    """Writes the YAML and the entry module, and returns the manifest."""
    filled_in = _fill_in(settings)
    (folder / CONFIG_FILE).write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    info = ArchiveInfo(handler, filled_in, recipe.batch_multi_input, trust_remote_code=recipe.trust_remote_code)
    write_entry(folder, info)
    config = ModelArchiverConfig(
        model_name=recipe.name,
        handler=ENTRY_FILE,
        version=recipe.version,
        serialized_file=serialized_file,
        model_file=recipe.model_file and recipe.model_file.name,
        requirements_file=recipe.requirements and "requirements.txt",
        config_file=CONFIG_FILE,
    )
    return with_origin(str(ModelExportUtils.generate_manifest_json(config)), recipe.model)


def _stage_handler(recipe: Recipe, staging: Staging) -> str | None:
    refuse_workflow(recipe.handler or recipe.model or recipe.name)
    if recipe.handler is None:
        if not recipe.model:
            raise ArchiveError("give --model, with a path or a Hugging Face id, or --handler, with your FILE.py")
        return None
    if recipe.handler in READY_MADE:
        if not recipe.model:
            raise ArchiveError(f"the {recipe.handler} handler needs --model, with a path or a Hugging Face id")
        return recipe.handler
    file = recipe.handler_file
    if not file:
        close = closest(recipe.handler, READY_MADE)
        hint = f"; did you mean {close}?" if close else ""
        raise ArchiveError(f"--handler {recipe.handler}: expected FILE.py or one of {', '.join(READY_MADE)}{hint}")
    if ":" in file.name:
        raise ArchiveError(f"{file.name}: a handler's file name cannot hold a colon")
    staging.add_code(file)
    return file.name + recipe.handler.rpartition(".py")[2]


def _fill_in(settings: dict[str, Any]) -> list[str]:
    """Adds the keys that TorchServe needs, and returns their names."""
    if settings.get("minWorkers") == 0:
        raise ArchiveError("minWorkers: 0 would start no worker; leave it out for the default")
    if settings.get("maxBatchDelay") == 0:  # TorchServe would wait 100 ms; our default is no wait.
        del settings["maxBatchDelay"]
    defaults = {**TORCHSERVE_DEFAULTS, "maxWorkers": settings.get("minWorkers", 1)}
    filled_in = [key for key in defaults if key not in settings]
    settings.update({key: defaults[key] for key in filled_in})
    return filled_in


def _try_out(folder: Path, manifest: str, check: Callable[[Path], None]) -> None:
    kept = {*folder.rglob("*"), folder / BATCH_CHECK_FILE}
    (folder / MANIFEST).parent.mkdir()
    (folder / MANIFEST).write_text(manifest, encoding="utf-8")
    check(folder)
    for created in sorted(set(folder.rglob("*")) - kept, reverse=True):
        if created.is_dir() and not created.is_symlink():
            created.rmdir()
        else:
            created.unlink()
