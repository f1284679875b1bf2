"""Which versions of one model serve, given the store, the start's list and an operator's choice."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import version_order
from v2serve.common.settings import whole_number
from v2serve.envelopes.errors import Kind, V2Error, show

from .choices import Choice, Registration
from .store import Source, Store


@dataclass(frozen=True)
class Versions:
    """What the store holds under one name."""

    store: Store
    name: str
    at_start: list[Source]
    """What a start would load, if nothing were pinned."""
    on_load: list[Source]
    """What a load with no `config` serves."""
    every: list[Source]
    """All versions, even those that config.properties leaves out."""

    @classmethod
    def find(
        cls, store: Store, name: str, scanned: list[Source], named: list[Source], at_start: list[Source]
    ) -> "Versions":
        """`named` are the sources that this server started with."""
        found = stored = [source for source in scanned if source.name == name]
        if any(source.overrides for source in named) or not found:  # Then config.properties says what the name means.
            found = store.again(named)
        found = found or [Source(name, s.version, s.path) for s in scanned if s.path.name == f"{name}.mar"]
        return cls(store, name, at_start, found, list((_by_version(stored) | _by_version(found)).values()))

    def chosen(self, choice: Choice) -> list[Source]:
        """A version that the choice names is among them even if it has gone, so that no other takes its place."""
        if choice.is_unloaded or not (self.at_start or choice.is_loaded):
            found = []
        elif choice.version_policy:
            found = self._by_policy(choice.version_policy)
        else:
            found = self.on_load if choice.is_loaded else self.at_start
        versions = {source.version: source for source in found if source.version not in choice.unregistered}
        versions |= {version: self._registered(version, entry) for version, entry in choice.registered.items()}
        default = choice.default
        if default and versions:
            versions.setdefault(default, self.one(default))
            versions = {version: replace(source, is_default=version == default) for version, source in versions.items()}
        return [_configured(source, choice) for source in versions.values()]

    def as_now(self, choice: Choice, serving: list[Source]) -> list[Source]:
        """Returns the versions that serve, with new settings. The first of `serving` is the default."""
        sources = []
        for now in serving:
            entry = choice.registered.get(now.version)
            source = self._registered(now.version, entry) if entry else self.one(now.version)
            source = replace(source, is_default=now is serving[0], version_policy=now.version_policy)
            sources.append(_configured(source, choice))
        return sources

    def one(self, version: str) -> Source:
        every = _by_version(self.every)
        return every.get(version) or every.get(f"{version}.0") or self._gone(version, self.name)

    def require(self, sources: list[Source]) -> None:
        if not self.every and all(source.is_gone for source in sources):
            raise V2Error(Kind.NOT_FOUND, f"the model store holds no model named {self.name!r}")
        for source in sources:
            if source.is_gone:
                stored = list(_by_version(self.every))
                raise V2Error(
                    Kind.NOT_FOUND, f"version {show(source.version)} is to serve, but the store has only {stored}"
                )

    def _by_policy(self, policy: dict[str, Any]) -> list[Source]:
        chosen = sorted(self.every, key=lambda source: version_order(source.version))
        ((kind, settings),) = policy.items()
        if kind == "latest":
            chosen = chosen[-settings["num_versions"] :]
        elif kind == "specific":
            chosen = [self.one(version) for version in settings["versions"]]
            numbers = [whole_number(source.version) for source in chosen]
            settings = None if None in numbers else {"versions": numbers}  # Triton's form has only whole numbers.
        return [replace(source, version_policy=None if settings is None else {kind: settings}) for source in chosen]

    def _registered(self, version: str, entry: Registration) -> Source:
        source = None
        with suppress(ArchiveError):
            source = self.store.at(entry.url, self.name)
        if source is None or source.version != version:  # The file may now hold another version.
            source = self._gone(version, entry.url)
        return registered(source, entry)

    def _gone(self, version: str, url: str) -> Source:
        return Source(self.name, version, self.store.path / url, is_gone=True)


def registered(source: Source, entry: Registration) -> Source:
    return replace(source, overrides=entry.settings, is_registered=True, initial_workers=entry.initial_workers)


def _configured(source: Source, choice: Choice) -> Source:
    entry = choice.registered.get(source.version)
    if entry is None or entry.is_tuned:
        source = replace(source, overrides=source.overrides | choice.settings)
    scale = choice.scaled.get(source.version)
    if scale:
        return replace(source, workers=scale.min_workers, max_workers=scale.max_workers)
    return source


def _by_version(sources: list[Source]) -> dict[str, Source]:
    return {source.version: source for source in sources}
