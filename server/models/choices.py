"""What operators chose for one model, beyond what the store and the start's flags say."""

import json
from collections.abc import Callable
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta, Struct

from v2serve.envelopes.errors import InvalidRequest

from .load_config import MAX_WORKERS, read_policy

Count = Annotated[int, Meta(ge=0)]
Workers = Annotated[int, Meta(ge=0, le=MAX_WORKERS)]


class _Settings(TypedDict, total=False):
    """The settings that a load or a registration can give."""

    batchSize: Count
    max_rows: Count
    maxBatchDelay: Count
    jobQueueSize: Count
    responseTimeout: Count
    startupTimeout: Count
    priorityLevels: Count
    defaultPriorityLevel: Count
    allowTimeoutOverride: bool
    workers_each: Workers
    deviceType: str
    deviceIds: list[Count]


def _check_settings(settings: dict[str, Any]) -> None:
    unknown = settings.keys() - msgspec.convert(settings, _Settings).keys()
    if unknown:
        raise ValueError(f"unknown settings {sorted(unknown)}")


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A part of the state file. A change to the fields of any of these needs a new format number."""


class Registration(Record, frozen=True):
    url: str
    settings: dict[str, Any] = {}
    initial_workers: Workers | None = None
    default_version: str | None = None
    """The default when it was registered. That stays the default, where a start would take the highest version."""
    is_tuned: bool = False
    """A load came after it, so that load's settings apply to it too."""

    def __post_init__(self) -> None:
        _check_settings(self.settings)


class Scale(Record, frozen=True):
    min_workers: Workers
    max_workers: Count


class Choice(Record, frozen=True):
    is_unloaded: bool = False
    """No version serves but those that were registered since."""
    is_loaded: bool = False
    """A load brought in versions that the start does not name."""
    version_policy: dict[str, Any] | None = None
    settings: dict[str, Any] = {}
    """The settings that the last load gave."""
    default_version: str | None = None
    unregistered: list[str] = []
    registered: dict[str, Registration] = {}
    scaled: dict[str, Scale] = {}

    def __post_init__(self) -> None:
        _check_settings(self.settings)
        try:
            is_valid = read_policy(self.version_policy) == self.version_policy
        except InvalidRequest:
            is_valid = False
        if not is_valid:
            raise ValueError("version_policy is not one that a load can give")

    @property
    def default(self) -> str | None:
        return self.default_version or next((entry.default_version for entry in self.registered.values()), None)

    def describe(self) -> str:
        parts = []
        if self.is_unloaded and not self.registered:
            parts.append("unloaded")
        elif self.is_unloaded:
            parts.append("only registered versions serve")
        match self.version_policy:
            case {"specific": {"versions": versions}}:
                parts.append(f"serves only version {' and '.join(versions)}")
            case {"latest": {"num_versions": count}}:
                parts.append(f"serves only the latest {count} of its versions")
            case {"all": _}:
                parts.append("serves all its versions")
            case None if self.is_loaded:
                parts.append("loaded by a client")
        if self.settings:
            parts.append(f"loaded with {json.dumps(self.settings)}")
        for version, registration in self.registered.items():
            settings = f" with {json.dumps(registration.settings)}" if registration.settings else ""
            parts.append(f"version {version} is registered from {registration.url}{settings}")
        parts += [f"version {gone} is unregistered" for gone in self.unregistered if gone not in self.registered]
        if self.default:
            parts.append(f"version {self.default} is the default")
        parts += [f"version {version} is scaled to {scale.min_workers}" for version, scale in self.scaled.items()]
        return "; ".join(parts)


NOTHING_CHOSEN = Choice()
Edit = Callable[[Choice], Choice]
