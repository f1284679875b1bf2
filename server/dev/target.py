"""One model of `v2serve serve`: how it is opened from where it lies, and which files it was made from."""

from dataclasses import replace
from pathlib import Path

from v2serve.archives.in_place import open_in_place
from v2serve.archives.reader import UnpackedModel, peek, unpack
from v2serve.archives.sources import Staging
from v2serve.archives.writer import Recipe
from v2serve.common.worker_config import WorkerConfig
from v2serve.server.models.store import Source

from .watching import Snapshot, named_beside, snapshot


class Target:
    def __init__(self, name: str, path: Path, recipe: Recipe | None, is_watched: bool, trusts: bool = False) -> None:
        """`path` is an archive, unless there is a recipe. `trusts` gives an archive `--trust-remote-code`."""
        self.name, self.path, self.is_watched = name, path, is_watched
        self.worker = WorkerConfig()
        self.last_seen: Snapshot = {}
        self._recipe, self._trusts = recipe, trusts
        self._imported: set[Path] = set()

    def source(self) -> Source:
        version = self._recipe.version if self._recipe else peek(self.path)[1]
        return Source(self.name, version, self.path, opener=self._open)

    def _open(self, folder: Path) -> UnpackedModel:
        # The snapshot comes before the files are read, so that an edit during the load is noticed after it.
        self.last_seen = self.snapshot()
        if self._recipe is None:
            model = unpack(self.path, folder, links=True)
            if self._trusts:
                model = replace(model, info=replace(model.info, trust_remote_code=True))
        else:
            staging = Staging(folder, links=True)
            try:
                model = open_in_place(self._recipe, staging)
            finally:
                self._imported = {path for name, path in staging.origins.items() if name.endswith(".py")}
                self.last_seen = {path: self.last_seen.get(path, now) for path, now in self.snapshot().items()}
        return replace(model, worker=replace(self.worker, origins=model.worker.origins))

    def snapshot(self) -> Snapshot:
        if not self.is_watched:
            return {}
        recipe = self._recipe
        if recipe is None:
            return snapshot([self.path])
        named = [self.path, recipe.model, recipe.config, recipe.model_file, *recipe.extra_files, *self._imported]
        beside = [path for file in self._imported for path in named_beside(file, with_data=not recipe.model)]
        nearby_yaml = [] if recipe.config else recipe.nearby_yaml()
        return snapshot(Path(path).absolute() for path in (*named, *beside, *nearby_yaml) if path)
