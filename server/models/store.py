"""Finds the models in whatever was mounted. It only ever reads."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from v2serve.archives.errors import ArchiveError
from v2serve.archives.in_place import name_for, open_in_place, tidy_name
from v2serve.archives.kinds import is_pretrained
from v2serve.archives.reader import UnpackedModel, is_model, peek, refuse_workflow, unpack
from v2serve.archives.sources import Staging
from v2serve.archives.upload import CONFIG_PATH, MODELS_FOLDER
from v2serve.archives.writer import Recipe
from v2serve.server.config.server_config import NamedModel

_NOTES = ("README", "LICENSE", "NOTICE")


@dataclass(frozen=True)
class Source:
    name: str
    version: str
    path: Path
    is_default: bool = False
    overrides: dict[str, Any] = field(default_factory=dict)
    version_policy: dict[str, Any] | None = None
    """The policy that chose this version, if Triton's form can express it."""
    workers: int | None = None
    """An operator's count of workers, which outranks every other setting."""
    max_workers: int = 0
    """TorchServe's management API only reports it."""
    is_gone: bool = False
    """An operator pinned this version, and the store no longer holds it."""
    is_registered: bool = False
    initial_workers: int | None = None
    """The workers of a registered version whose archive names no count. As in TorchServe, the default is none."""
    opener: Callable[[Path], UnpackedModel] | None = None

    def open(self, folder: Path) -> UnpackedModel:
        """Makes the private folder that its workers load from."""
        if self.opener:
            return self.opener(folder)
        if not is_model(self.path) and is_pretrained(self.path):
            return open_in_place(Recipe(name=self.name, model=str(self.path)), Staging(folder, links=True))
        return unpack(self.path, folder)


class Store:
    """An archive, a model's folder, a folder of those, or TorchServe's layout as KServe mounts it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def folder(self) -> Path:
        """Where archives are looked for by their file's name."""
        root = self._root()
        return root.parent if is_model(root) else root

    @property
    def config_file(self) -> Path | None:
        top = self.path.parent if self.path.name == MODELS_FOLDER else self.path
        return top / CONFIG_PATH if (top / CONFIG_PATH).is_file() else None

    def fingerprint(self) -> list[tuple[Path, int]]:
        """Returns a value that keeps changing while files are still arriving."""
        try:
            tops = [self.path, *(source.path for source in self.scan())]
            return [(file, file.stat().st_size) for top in tops for file in (top, *top.rglob("*")) if file.is_file()]
        except OSError:
            return []

    def scan(self) -> list[Source]:
        root = self._root()
        if is_model(root):
            return [_source(root)]
        if _is_plain_model(root):  # Under KServe the folder is /mnt/models, so the service names the model.
            return [_source(root, tidy_name(os.environ.get("INFERENCE_SERVICE_NAME") or name_for(root)))]
        sources = []
        for entry in _entries(root):
            if _is_plain_model(entry):
                sources.append(_source(entry, tidy_name(entry.name)))
            elif is_model(entry):
                # A folder is named by whoever put it there, as KServe's agent does; a file, by its manifest.
                sources.append(_source(entry, entry.name if entry.is_dir() else None))
            elif entry.is_dir():
                inside = [path for path in _entries(Store(entry)._root()) if is_model(path)]
                namesakes = [path for path in inside if _source(path).name == entry.name]
                sources += [_source(path, entry.name) for path in namesakes or inside]
        packed = {source.name for source in sources if is_model(source.path)}
        sources = [source for source in sources if is_model(source.path) or source.name not in packed]
        # A copy of an archive repeats its name and version: it goes by its file's name.
        claimed = [(source.name, source.version) for source in sources]
        sources = [replace(s, name=_stem(s.path)) if claimed.count((s.name, s.version)) > 1 else s for s in sources]
        chosen = {(s.name, s.version): s for s in sorted(sources, key=lambda s: s.path.suffix == ".mar")}
        return [source for source in sources if chosen[source.name, source.version] is source]

    def at_start(self, scanned: list[Source] | None = None) -> list[Source]:
        """A plain folder beside archives may be only what one was packed from, so it waits to be asked for."""
        sources = self.scan() if scanned is None else scanned
        return [source for source in sources if is_model(source.path)] or sources

    def skipped(self, sources: list[Source]) -> list[str]:
        """Lists the files that `at_start` left out, each with the reason."""
        used = {source.path for source in sources} | ({self.config_file.parent} if self.config_file else set())
        entered = {self.path, self._root(), *(parent for source in sources for parent in source.path.parents)}

        def visit(path: Path) -> list[Path]:
            if path in used or path.name == "lost+found" or (path != self.path and _is_note(path)):
                return []
            is_entered = path in entered and path.is_dir()
            return [found for entry in _entries(path) for found in visit(entry)] if is_entered else [path]

        return [f"{path.relative_to(self.path.parent)} ({_why_skipped(path, sources)})" for path in visit(self.path)]

    def at(self, url: str, name: str) -> Source | None:
        """`url` is a path inside the store."""
        root = self._root()
        path = self.folder / url
        if not os.path.exists(path):  # Unlike Path.exists, this accepts a name that is too long.
            return None
        refuse_workflow(path)
        if (is_model(root) and path != root) or not is_model(path) or peek(path)[0] is None:
            raise ArchiveError(f"{url} is not a model archive, or its manifest is damaged")
        return _source(path, name)

    def named(self, models: list[NamedModel]) -> list[Source]:
        root = self._root()
        folder = root.parent if root.is_file() else root
        sources = []
        for model in models:
            path = folder / model.file
            if not path.exists() and (folder / f"{model.file}.mar").exists():
                path = folder / f"{model.file}.mar"
            sources.append(replace(_source(path, model.name), is_default=model.is_default, overrides=model.overrides))
        return sources

    def again(self, sources: list[Source]) -> list[Source]:
        """Returns the sources that still exist, with the versions that they have now."""
        return [replace(source, version=peek(source.path)[1]) for source in sources if source.path.exists()]

    def _root(self) -> Path:
        return self.path / MODELS_FOLDER if (self.path / MODELS_FOLDER).is_dir() else self.path


def _is_plain_model(path: Path) -> bool:
    """A folder that holds archives is a store, whatever else lies in it."""
    return is_pretrained(path) and not any(map(is_model, [path, *_entries(path)]))


def _is_note(path: Path) -> bool:
    """Nobody would expect such a file to be served."""
    return path.is_file() and path.stem.upper() in _NOTES and path.suffix.lower() in ("", ".md", ".rst", ".txt")


def _why_skipped(path: Path, sources: list[Source]) -> str:
    if (path.parent / MODELS_FOLDER).is_dir() and path.name != MODELS_FOLDER:
        return f"only what is in {MODELS_FOLDER}/ beside it is served"
    if path.suffix == ".war":
        return "as on TorchServe, a workflow is served once it is registered, with POST /workflows"
    if not path.exists():
        return "a link to nothing"
    if _is_plain_model(path) and any(is_model(source.path) for source in sources):
        return "beside archives, a plain Hugging Face folder is loaded only by name: pack it, or give --models"
    if is_model(path) or _is_plain_model(path):
        twins = [s.path for s in sources if s.path.parent == path.parent and _stem(s.path) == _stem(path)]
        return f"{twins[0].name} has the same name and version" if twins else "its folder holds another model"
    return "it has no MAR-INF/MANIFEST.json, nor a model's config.json" if path.is_dir() else "not a .mar or a .tar.gz"


def _stem(path: Path) -> str:
    return re.sub(r"\.(mar|tar\.gz|tgz)$", "", path.name)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except PermissionError:
        if folder.name == "lost+found":  # Every ext4 volume has one at its top.
            return []
        raise


def _source(path: Path, name: str | None = None) -> Source:
    packed_name, version = peek(path)
    return Source(name or packed_name or _stem(path), version, path)
