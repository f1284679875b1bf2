"""Which of the store's versions of a model a client's load is about."""

from dataclasses import replace
from typing import Any

from v2serve.archives.reader import version_order
from v2serve.common.settings import whole_number
from v2serve.envelopes.errors import Kind, V2Error, show

from .store import Source, Store


def find_versions(store: Store, name: str, scanned: list[Source], named: list[Source], wants_all: bool) -> list[Source]:
    """`named` are those of the start. With `wants_all`, it also finds those that config.properties leaves out."""
    found = own = [source for source in scanned if source.name == name]
    if any(source.overrides for source in named) or not found:  # config.properties says what the name means
        found = store.again(named)
    found = found or [Source(name, s.version, s.path) for s in scanned if s.path.name == f"{name}.mar"]
    if not found:
        raise V2Error(Kind.NOT_FOUND, f"the model store holds no model named {name!r}")
    versions = {source.version for source in found}
    return found + [source for source in own if wants_all and source.version not in versions]


def by_policy(found: list[Source], policy: dict[str, Any]) -> list[Source]:
    chosen, ((kind, settings),) = sorted(found, key=lambda own: version_order(own.version)), policy.items()
    if kind == "latest":
        chosen = chosen[-settings["num_versions"] :]
    elif kind == "specific":
        chosen = [_of_version(found, version) for version in settings["versions"]]
        numbers = [whole_number(own.version) for own in chosen]
        settings = None if None in numbers else {"versions": numbers}  # Triton's form has only whole numbers
    return [replace(own, version_policy=None if settings is None else {kind: settings}) for own in chosen]


def as_now(found: list[Source], serving: list[Source]) -> list[Source]:
    """The first of `serving` is the default."""
    return [
        replace(_of_version(found, own.version), is_default=own is serving[0], version_policy=own.version_policy)
        for own in serving
    ]


def _of_version(sources: list[Source], version: str) -> Source:
    by_version = {own.version: own for own in sources}
    if source := by_version.get(version) or by_version.get(f"{version}.0"):
        return source
    raise V2Error(Kind.NOT_FOUND, f"version {show(version)} is to serve, but the store has only {list(by_version)}")
