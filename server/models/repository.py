"""The catalogue as the routes see it, with V2's calls that describe, load and unload models."""

import asyncio
import json
import logging
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version as package_version
from typing import Any

from msgspec.structs import replace

from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import check_name
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error
from v2serve.server.limits import SizeLimits
from v2serve.server.observe.metrics import Metrics
from v2serve.server.options import Options, StartError

from .catalogue import Catalogue
from .choices import NOTHING_CHOSEN, Choice, Edit
from .load_config import LoadConfig, check_unload, read_load_config
from .loader import Loader
from .loading import AT_THE_START, Loading
from .model import Model
from .model_config import config_of
from .state_file import Pins
from .store import Source, Store
from .versions import Versions

logger = logging.getLogger("v2serve")

_SIZES_FILE = "model-sizes"
_EXTENSIONS = (
    "binary_tensor_data",
    "model_repository",
    "model_configuration",
    "statistics",
    "classification",
    "sequence",
)


class Repository(Catalogue):
    def __init__(self, store: Store, metrics: Metrics, limits: SizeLimits, options: Options) -> None:
        super().__init__(metrics)
        self.limits = limits
        self.extensions = list(_EXTENSIONS)
        self.model_control = options.model_control
        self.loading = Loading(self, metrics)
        self.pins = Pins(options)
        self.names_at_start: list[str] = []
        self._store = store
        self._named_at_start: dict[str, list[Source]] = {}
        self._is_whole_store = True

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "v2serve", "version": package_version("v2serve"), "extensions": self.extensions}

    async def known(self, name: str, version: str) -> Model:
        """Finds a model. One that has never loaded is loaded first, as only its workers know its signature."""
        model = self.find(name, version)
        if model.is_unknown:
            await model.learn()
        return model

    async def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        info = (await self.known(name, version)).loaded().pool.info
        signature: dict[str, Any] = {"inputs": info.inputs, "outputs": info.outputs}
        if info.equal_to_the_bit is not None:
            signature["properties"] = {"equal_to_the_bit": "true" if info.equal_to_the_bit else "false"}
        return {"name": name, "versions": list(self._models[name]), "platform": "pytorch", **signature}

    async def index(self, only_ready: bool) -> list[dict[str, str]]:
        rows = {(s.name, s.version): ("UNAVAILABLE", "it is not loaded") for s in await asyncio.to_thread(self._scan)}
        for model in self.models:
            state = "LOADING" if model.loading else "UNAVAILABLE"
            if model.ready:
                state = "READY"
            rows[model.name, model.version] = (state, model.reason)
        return [
            {"name": name, "version": version, "state": state, "reason": reason}
            for (name, version), (state, reason) in sorted(rows.items())
            if state == "READY" or not only_ready
        ]

    @property
    def memory(self) -> dict[str, dict[str, int]]:
        """The budget of each device, and how much of it is used."""
        return self._metrics.memory()

    def pinned(self) -> dict[str, Any]:
        """What the banner and `status` show of operators' choices."""
        pins = []
        for name, choice in self.pins.choices.items():
            pin = {"name": name, "pins": choice.describe(), **self.pins.notes(name)}
            listed = [model.version for model in self.versions(name)]
            left_out = [s.version for s in self._named_at_start.get(name, []) if s.version not in listed]
            if not (listed or choice.is_unloaded):
                pin["note"] = "nothing of it serves: the store no longer holds it, or the start does not name it"
            elif left_out and choice.version_policy:
                pin["note"] = f"this keeps out version {' and '.join(left_out)}"
            pins.append(pin)
        file = str(self.pins.file.path) if self.pins.file else None
        return {"file": file, "model_control": self.model_control, "models": pins}

    async def open(self, loader: Loader, sources: list[Source], is_whole_store: bool = True) -> None:
        """Loads the start's models, as operators left them. One that fails is reported, and the others serve."""
        self.pins.open(self._store.path)
        self._is_whole_store = is_whole_store
        for source in sources:
            self._named_at_start.setdefault(source.name, []).append(source)
        chosen = dict(self._named_at_start)
        try:
            for name, choice in self.pins.choices.items():
                chosen[name] = (await self.stored(name)).chosen(choice)
        except V2Error as error:
            raise StartError(error.message) from None
        self.names_at_start = [name for name in chosen if chosen[name]]
        for name in self.names_at_start:
            self.set_versions(name, chosen[name])
        self._required = set(self.names_at_start)
        self.loading.open(loader, self.pins.file.path.with_name(_SIZES_FILE) if self.pins.file else None)
        await asyncio.gather(*(self._replace(name, chosen[name], AT_THE_START) for name in self.names_at_start))
        assert self.loading.residency is not None
        await self.loading.residency.settle()  # The banner must show the models that stay.

    async def load(self, name: str, parameters: Mapping[str, Any]) -> dict[str, str]:
        """Returns the fields that the reply gains, as `unload` and `release` do."""
        self.allow_control(name)
        return await self.loading.detached(self._load(name, parameters))

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> dict[str, str]:
        self.allow_control(name)
        check_unload(parameters)
        self.find(name)
        return await self.loading.detached(self._unload(name))

    async def release(self, name: str) -> dict[str, str]:
        """Drops the model's pins, and leaves it as a start without them would."""
        self.require_open()
        if name not in self.pins.choices:
            raise V2Error(
                Kind.NOT_FOUND, f"nothing of that model is pinned; these have pins: {list(self.pins.choices)}"
            )
        return await self.loading.detached(self._release(name))

    async def reload(self, source: Source, cause: str) -> list[str]:
        """Returns the failures, after which what was loaded goes on serving."""
        return await self.loading.detached(self._replace(source.name, [source], cause))

    async def close(self) -> None:
        await self.loading.close()

    def allow_control(self, name: str) -> None:
        if not self.model_control:
            raise V2Error(Kind.FORBIDDEN, "loading and unloading are off: start the server with --model-control")
        try:
            check_name(name)
        except ArchiveError as error:
            raise InvalidRequest(str(error)) from None
        self.require_open()

    def require_open(self) -> None:
        if self.loading.loader is None or self.draining:
            raise V2Error(Kind.UNAVAILABLE, "the server is starting or stopping")

    async def stored(self, name: str) -> Versions:
        def find() -> Versions:
            named, scanned = self._named_at_start.get(name, []), self._store.scan()
            if self._is_whole_store:
                at_start = [source for source in self._store.at_start(scanned) if source.name == name]
            else:
                at_start = self._store.again(named) or named
            return Versions.find(self._store, name, scanned, named, at_start)

        try:
            return await asyncio.to_thread(find)
        except FileNotFoundError:  # The whole store has been deleted.
            return Versions(self._store, name, self._named_at_start.get(name, []), [], [])
        except OSError as error:
            raise V2Error(Kind.UNAVAILABLE, f"cannot read the model store: {error.strerror}") from None

    def _scan(self) -> list[Source]:
        try:
            return self._store.scan()
        except OSError:  # The store is not mounted yet.
            return []

    async def _replace(self, name: str, sources: list[Source], cause: str) -> list[str]:
        async with self.loading.changing(name):
            return await self.loading.replace(name, sources, cause)

    async def _load(self, name: str, parameters: Mapping[str, Any]) -> dict[str, str]:
        assert self.loading.loader is not None
        async with self.loading.changing(name):
            default = self.default_of(name)
            running = sorted((m for m in self.versions(name) if m.instance), key=lambda model: model is not default)
            known = config_of(running[0]) if running and running[0].info else self.loading.last_configs.get(name)
            config = read_load_config(name, parameters, known, self.loading.loader.gpus)
            if config.is_scheduling and "schedule_policy" not in self.extensions:
                raise InvalidRequest("config: priority_levels and allow_timeout_override need the embedded engine")
            stored, before = await self.stored(name), self.pins.of(name)
            is_tuning = config.is_given and not config.policy and default is not None
            edit = partial(_tuned, config) if is_tuning else partial(_loaded_afresh, config, stored)
            if is_tuning and default and running:  # Tuning must neither undo a rollback nor add a version.
                others = [m for m in self.versions(name) if m is not default and (m.instance or m.is_parked)]
                sources = stored.as_now(edit(before), [model.source for model in (default, *others)])
            else:
                sources = stored.chosen(edit(before))
            stored.require(sources)
            policy = f", with the version_policy {json.dumps(config.policy)}" if config.policy else ""
            notes = await self._switch(name, sources, f"as a client asked{policy}", edit)
            was_pinned = before not in (self.pins.of(name), NOTHING_CHOSEN, Choice(is_unloaded=True))
            if was_pinned and not (is_tuning or config.policy):
                notes |= _released(name, before)
            return notes

    async def _switch(self, name: str, sources: list[Source], cause: str, edit: Edit) -> dict[str, str]:
        async def keep() -> None:
            pinned = edit(self.pins.of(name)).default_version  # A client may have set it during the load.
            for model in self.versions(name):
                if model.version == pinned:
                    self.set_default(model)
            await self.pins.keep(name, edit)

        failures = await self.loading.replace(name, sources, cause, keep)
        if failures:
            raise V2Error(Kind.INTERNAL, f"model {name!r} did not load: {failures[0]}")
        return self.pins.notes(name)

    async def _unload(self, name: str) -> dict[str, str]:
        async with self.loading.changing(name):
            return await self.unload_all(name, "it was unloaded")

    async def unload_all(self, name: str, reason: str) -> dict[str, str]:
        """The caller is inside `loading.changing(name)`."""
        try:
            # KServe's agent deletes a model before it unloads it. That leaves nothing to keep out, and so no pin.
            would_return = bool((await self.stored(name)).at_start)
        except V2Error:
            would_return = True
        return await self._remove_all(name, reason, Choice(is_unloaded=would_return))

    async def _remove_all(self, name: str, reason: str, choice: Choice) -> dict[str, str]:
        for model in list(self.versions(name)):
            self.remove(model)
            self.loading.stop(model, reason)
        await self.pins.keep(name, lambda _: choice)
        return self.pins.notes(name)

    async def _release(self, name: str) -> dict[str, str]:
        async with self.loading.changing(name):
            before, sources = self.pins.of(name), (await self.stored(name)).at_start
            if sources:
                notes = await self._switch(name, sources, "as a client released it", lambda _: NOTHING_CHOSEN)
            else:
                notes = await self._remove_all(name, "it was released", NOTHING_CHOSEN)
            return notes | _released(name, before)


def _loaded_afresh(config: LoadConfig, stored: Versions, before: Choice) -> Choice:
    policy = config.policy
    if policy and "specific" in policy:  # A policy that says "1" is saved with the "1.0" that it matched.
        versions = [stored.one(version).version for version in policy["specific"]["versions"]]
        policy = {"specific": {"versions": list(dict.fromkeys(versions))}}
    is_as_at_start = {source.version for source in stored.on_load} == {source.version for source in stored.at_start}
    is_loaded = not stored.at_start or not (policy or is_as_at_start)
    return Choice(is_loaded=is_loaded, version_policy=policy, settings=config.overrides)


def _tuned(config: LoadConfig, before: Choice) -> Choice:
    registered = {version: replace(entry, is_tuned=True) for version, entry in before.registered.items()}
    scaled = {} if "workers_each" in config.overrides else before.scaled
    return replace(before, settings=config.overrides, registered=registered, scaled=scaled)


def _released(name: str, choice: Choice) -> dict[str, str]:
    logger.info("model %s: no longer pinned: %s", name, choice.describe())
    return {"released": choice.describe()}
