"""Finds the models in whatever was mounted. It only ever reads."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import is_model, peek
from v2serve.archives.server_config import NamedModel
from v2serve.archives.upload import CONFIG_PATH, MODELS_FOLDER


@dataclass(frozen=True)
class Source:
    name: str
    version: str
    path: Path
    is_default: bool = False
    overrides: dict[str, Any] = field(default_factory=dict)
    version_policy: dict[str, Any] | None = field(default_factory=lambda: {"all": {}})
    """That chose it, if Triton's form can say so."""
    workers: int | None = None
    """It outranks every other setting."""
    is_registered: bool = False
    initial_workers: int | None = None
    """Of a registered one, unless its archive says. As in TorchServe it has none if nothing says."""


def version_order(version: str) -> list[tuple[int, str]]:
    """So that 1.10 follows 1.9."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.findall(r"\d+|[^\d.]+", version)]


class Store:
    """A `.mar`, a model folder, a folder of those, or TorchServe's layout as KServe mounts it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def config_file(self) -> Path | None:
        top = self.path.parent if self.path.name == MODELS_FOLDER else self.path
        return top / CONFIG_PATH if (top / CONFIG_PATH).is_file() else None

    def fingerprint(self) -> list[tuple[Path, int]]:
        """Changes while files are still arriving."""
        try:
            tops = [self.path, *(source.path for source in self.scan())]
            return [(file, file.stat().st_size) for top in tops for file in (top, *top.rglob("*")) if file.is_file()]
        except OSError:
            return []

    def scan(self) -> list[Source]:
        root = self._root()
        if is_model(root):
            return [_source(root)]
        sources = []
        for entry in _entries(root):
            if is_model(entry):
                # A folder is named by whoever put it there, as KServe's agent does; a file, by its manifest.
                sources.append(_source(entry, entry.name if entry.is_dir() else None))
            elif entry.is_dir():
                inside = [path for path in _entries(Store(entry)._root()) if is_model(path)]
                own = [path for path in inside if _source(path).name == entry.name]
                sources += [_source(path, entry.name) for path in own or inside]
        # A copy of an archive repeats its name and version: it goes by its file's name.
        claimed = [(source.name, source.version) for source in sources]
        return [replace(s, name=s.path.stem) if claimed.count((s.name, s.version)) > 1 else s for s in sources]

    def skipped(self, sources: list[Source]) -> list[str]:
        """What `scan` passed over, each with the reason."""
        root, used = self._root(), {path for source in sources for path in (source.path, *source.path.parents)}
        used |= {self.config_file.parent} if self.config_file else set()
        entries = [] if root in {source.path for source in sources} else _entries(root) if root.is_dir() else [root]
        entries += [
            inner
            for own in entries
            if own in used and own.is_dir() and not is_model(own) and own.name != Path(CONFIG_PATH).parts[0]
            for inner in _entries(own)
        ]
        return [
            f"{own.relative_to(root.parent)} ({_why_skipped(own)})"
            for own in entries
            if own not in used and own.name != "lost+found"
        ]

    def at(self, url: str, name: str) -> Source | None:
        """`url` is a path inside the store."""
        root = self._root()
        try:
            if "\0" in url or not (path := (root.parent if is_model(root) else root) / url).exists():
                return None
        except OSError:  # too long for a name
            return None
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
        """Those that still exist, with the versions that they have now."""
        return [replace(source, version=peek(source.path)[1]) for source in sources if source.path.exists()]

    def _root(self) -> Path:
        return self.path / MODELS_FOLDER if (self.path / MODELS_FOLDER).is_dir() else self.path


def _why_skipped(path: Path) -> str:
    if path.suffix == ".war":
        return "workflows are not served"
    return "it has no MAR-INF/MANIFEST.json" if path.is_dir() else "not a .mar or a .tar.gz"


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except PermissionError:
        if folder.name == "lost+found":  # at the top of every ext4 volume
            return []
        raise


def _source(path: Path, name: str | None = None) -> Source:
    own_name, version = peek(path)
    return Source(name or own_name or re.sub(r"\.(mar|tar\.gz|tgz)$", "", path.name), version, path)
