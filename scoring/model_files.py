"""The model of a run: a private folder that workers load, and that says whether the model has changed."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from v2serve.archives.in_place import open_in_place
from v2serve.archives.kinds import WEIGHTS, is_pretrained
from v2serve.archives.model_yaml import check_servable
from v2serve.archives.paths import real_path
from v2serve.archives.reader import MANIFEST, UnpackedModel, unpack
from v2serve.archives.sources import Staging, walk_files
from v2serve.archives.targets import resolve_target
from v2serve.archives.writer import Recipe
from v2serve.common.settings import whole_number
from v2serve.stored_models import default_store

from .errors import ScoreError
from .parts import RECORD_FILE
from .source import hash_file
from .used_models import link_used_models

_PRETRAINED_SUFFIXES = (".json", ".txt", ".model", ".jinja")


def open_model(
    target: str, given: Recipe, folder: Path, store: Path | None, not_model: Collection[Path] = ()
) -> UnpackedModel:
    """`store` has a pipeline's models. `not_model` names the input and output, which may lie beside a handler."""
    name, path, recipe = resolve_target(target, given)
    if recipe:
        staging = Staging(folder, links=True)
        model = open_in_place(replace(recipe, name=name), staging)
        _drop_bystanders(staging, {real_path(path) for path in not_model})
    else:
        model = unpack(path, folder, links=True)
        if given.trust_remote_code:
            model = replace(model, info=replace(model.info, trust_remote_code=True))
    try:
        check_servable(model.settings)
    except ValueError as error:
        raise ScoreError(f"{target}: in its YAML, {error}") from None
    model = replace(model, worker=replace(model.worker, name=name))
    model.tell_worker(model.worker)
    link_used_models(model, store.expanduser() if store else default_store(target))
    return model


def _drop_bystanders(staging: Staging, not_model: set[Path]) -> None:
    """A handler with no --model is given all that lies beside it. Only weights, and what its code names, stay.

    The rest would be sent to a cluster, and a log that grows there would look like a change to the model.
    """
    folder = staging.folder
    texts = [file for file in folder.iterdir() if file.suffix == ".yaml" and not file.is_symlink()]
    texts += [file for name, file in staging.origins.items() if name.endswith(".py")]
    code = "\n".join(file.read_text(errors="replace") for file in texts)
    suffixes = (*WEIGHTS, *_PRETRAINED_SUFFIXES) if is_pretrained(folder) else WEIGHTS
    for link in list(folder.iterdir()):
        if link.is_symlink() and link.name not in staging.origins:
            is_named = re.search(rf"""(?:['"]|}}/|: ){re.escape(link.name)}['"/\n]""", code)
            is_data = real_path(link) in not_model or (link / RECORD_FILE).exists()
            if is_data or not (is_named or link.suffix in suffixes):
                link.unlink()


def model_files(model: UnpackedModel) -> dict[str, Path]:
    return {str(file.relative_to(model.folder)): file for file in walk_files(model.folder, hidden=True)}


def fingerprint(model: UnpackedModel) -> dict[str, str]:
    """Each file's hash. Files that hold only a time, a path or the version of v2serve are left out."""
    files = {name: file for name, file in model_files(model).items() if not name.startswith(("v2serve", MANIFEST))}
    named = [model.manifest["model"].get(key) for key in ("serializedFile", "modelFile")]
    hashes = {name: hash_file(file) for name, file in files.items()}
    return hashes | {"its handler": f"{model.info.handler} {named}", "its YAML": repr(model.settings)}


def written_count(model: UnpackedModel, key: str) -> int | None:
    """A number from the model's YAML, unless `pack` only filled it in."""
    return None if key in model.info.filled_in else whole_number(model.settings.get(key))
