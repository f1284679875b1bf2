"""The models that the server lists, their versions, and which of those is the default."""

from contextlib import suppress

from v2serve.archives.reader import version_order
from v2serve.envelopes.errors import Kind, V2Error, show
from v2serve.server.observe.metrics import Metrics

from .instance import Instance
from .model import Model, name_and_version
from .sessions import ModelSessions
from .store import Source


class Catalogue:
    def __init__(self, metrics: Metrics) -> None:
        self.draining = False
        self._metrics = metrics
        self._models: dict[str, dict[str, Model]] = {}
        self._defaults: dict[str, Model] = {}
        self._sessions: dict[str, ModelSessions] = {}
        """They outlast an unload, so that a session's caller is still told what became of it."""
        self._required: set[str] | None = None
        """The names that readiness waits for. It is None until the store has been read."""

    @property
    def ready(self) -> bool:
        if self.draining or self._required is None:
            return False
        return all(
            self._is_up(model) or model.is_parked
            for name in self._required
            for model in self._models[name].values()
            if not (model.source.is_registered or model.source.is_gone)
        )

    @property
    def is_healthy(self) -> bool:
        """Whether the server is ready, and no model that was loaded later has lost its workers."""
        return self.ready and all(self._is_up(model) for model in self._defaults.values() if model.instance)

    @property
    def models(self) -> list[Model]:
        return [model for name in sorted(self._models) for model in self._models[name].values()]

    def default_of(self, name: str) -> Model | None:
        return self._defaults.get(name)

    def versions(self, name: str) -> list[Model]:
        return list(self._models.get(name, {}).values())

    def find(self, name: str, version: str = "") -> Model:
        if name not in self._models:
            if self._required is None:
                raise V2Error(Kind.UNAVAILABLE, "the server has not read its model store yet")
            raise V2Error(Kind.NOT_FOUND, f"no model named {show(name)}; the server has {show(sorted(self._models))}")
        if not version:
            return self._defaults[name]
        versions = self._models[name]
        # Triton's clients count versions 1, 2, 3, and TorchServe's archives say 1.0.
        model = versions.get(version) or versions.get(f"{version}.0")
        if model:
            return model
        raise V2Error(Kind.NOT_FOUND, f"model {name!r} has no version {show(version)}; it has {list(versions)}")

    def used_by(self, pipeline: Instance) -> list[Instance]:
        """Returns the instances that a pipeline calls, directly or through others."""
        found = [pipeline]
        for instance in found:
            for name in instance.pool.info.uses:
                with suppress(V2Error):
                    used = self.find(*name_and_version(name)).loaded()
                    if used not in found:
                        found.append(used)
        return found[1:]

    def forget_unlisted(self, name: str) -> None:
        """Drops the metrics of the name's versions that are no longer listed."""
        self._metrics.keep_only(name, list(self._models.get(name, {})))
        if name in self._sessions and name not in self._models and not self._sessions[name].is_used:
            del self._sessions[name]

    def sessions_of(self, name: str) -> ModelSessions:
        return self._sessions.setdefault(name, ModelSessions(name))

    def set_default(self, model: Model) -> None:
        self._defaults[model.name] = model

    def add(self, source: Source) -> Model:
        """Lists a version beside the others, or in the place of one whose archive has gone. The default stays."""
        default = self._defaults.get(source.name)
        versions = {**self._models.get(source.name, {}), source.version: self._new(source)}
        self._models[source.name] = {version: versions[version] for version in sorted(versions, key=version_order)}
        self._defaults[source.name] = versions[default.version if default else source.version]
        return versions[source.version]

    def remove(self, model: Model) -> None:
        name = model.name
        if model not in self.versions(name):
            return
        del self._models[name][model.version]
        if not self._models[name]:
            del self._models[name], self._defaults[name]
            if self._required:
                self._required.discard(name)
        elif self._defaults[name] is model:
            self._defaults[name] = self.versions(name)[-1]

    def set_versions(self, name: str, sources: list[Source]) -> None:
        """A Model that stays is kept, as requests that are being read already hold it."""
        known, ordered = self._models.get(name, {}), sorted(sources, key=lambda source: version_order(source.version))
        self._models[name] = {source.version: known.get(source.version) or self._new(source) for source in ordered}
        default = next((source for source in sources if source.is_default), ordered[-1])
        self._defaults[name] = self._models[name][default.version]

    def _is_up(self, model: Model) -> bool:
        """A failed load on demand must not take the server out of service, as only a request would try it again."""
        if model.ready or model.instance is None:
            return model.ready
        return any(instance.problem for instance in (model.instance, *self.used_by(model.instance)))

    def _new(self, source: Source) -> Model:
        sessions, metrics = self.sessions_of(source.name), self._metrics.of(source.name, source.version)
        model = Model(source.name, source.version, metrics, source, sessions, self.find)
        metrics.memory = lambda: model.instance.memory if model.instance else {}
        metrics.sessions = lambda: sessions.table if sessions.is_used else None
        model.metrics.queued = lambda: self._waiting_for(model)
        model.metrics.processes = lambda: model.processes
        return model

    def _waiting_for(self, model: Model) -> int:
        """Requests that wait for their session's turn count for the default version."""
        if not (model.instance and model in self.versions(model.name)):
            return 0
        waiting = model.instance.pool.waiting + len(model.instance.waiters)
        return waiting + (model.sessions.waiting if model is self.default_of(model.name) else 0)
