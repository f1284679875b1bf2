"""Reads TorchServe's `config.properties`, as the table in `torchserve_settings.py` says."""

import json
import math
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from v2serve.archives.errors import ArchiveError
from v2serve.archives.properties import read_properties
from v2serve.archives.torchserve_settings import SETTINGS, VARIABLES, Place, Verdict, check_refused, counts
from v2serve.common.settings import closest, whole_number, word
from v2serve.common.worker_config import SEQUENCE_HEADERS

from .metrics_config import MetricsConfig, choose_metrics

_KEYS = SETTINGS[Place.PROPERTIES]
_ADDRESSES = {"inference_address": "http", "management_address": "management", "metrics_address": "metrics"}
# TorchServe's ports for an address that names none.
_DEFAULT_PORTS = {
    "http": {"http": 80, "management": 8081, "metrics": 8082},
    "https": {"http": 443, "management": 8444, "metrics": 8445},
}
_ENVELOPES = ("kservev2", "kserve", "json", "body")
_VARIABLE = re.compile(r"\$\$([^$]{2,})\$\$")
_NEAR_MISS = 0.8


@dataclass(frozen=True)
class NamedModel:
    """A model that the file asks for."""

    file: str
    name: str | None = None
    is_default: bool = False
    overrides: dict[str, Any] = field(default_factory=dict)
    """A snapshot's settings, which outrank the model's YAML."""


@dataclass(frozen=True)
class Counts:
    """The file's whole numbers, under TorchServe's names. A count of 0 is one that is not set."""

    max_request_size: int = 0
    max_response_size: int = 0
    job_queue_size: int = 0
    number_of_gpu: int | None = None
    default_workers_per_model: int = 0
    default_response_timeout: int = 0
    default_startup_timeout: int = 0


@dataclass(frozen=True)
class ServerConfig:
    is_named: bool = False
    """Whether --ts-config or TS_CONFIG_FILE named the file. TorchServe's defaults then decide who may call."""
    counts: Counts = Counts()
    named: list[NamedModel] | None = None
    """The models to load. None means all that the store holds."""
    model_defaults: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """The key `models`: settings by name and version, which the model's YAML outranks."""
    install_requirements: bool = False
    hidden_variables: re.Pattern[str] | None = None
    model_store: Path | None = None
    workflow_store: Path | None = None
    hosts: dict[str, str] = field(default_factory=dict)
    ports: dict[str, int] = field(default_factory=dict)
    address_problems: dict[str, str] = field(default_factory=dict)
    """The keys of these three are roles. An address that cannot be used matters only if no flag replaces it."""
    secured: set[str] = field(default_factory=set)
    """The roles that are to have TLS."""
    certificate_file: Path | None = None
    private_key_file: Path | None = None
    has_keystore: bool = False
    cors_origin: str = ""
    cors_methods: str = ""
    cors_headers: str = ""
    sequence_headers: tuple[str, ...] = SEQUENCE_HEADERS
    """The headers of a session's id, start and end."""
    envelope: str = ""
    decodes_bodies: bool = True
    model_api: bool = False
    metrics_api: bool = True
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    wants_tokens: bool = False
    """Whether TorchServe, started with this file and these flags, would ask for its tokens."""
    token_minutes: float = 60
    asks_for_tokens: bool = False
    asks_for_tls: bool = False
    """These two are true if the file says so outright, even where it is one that cannot turn them on."""
    ignored: dict[str, str] = field(default_factory=dict)
    """Why each ignored key is ignored."""
    warnings: list[str] = field(default_factory=list)


def read_server_config(
    path: Path | None, in_store: bool = False, flags: Mapping[str, str] | None = None
) -> ServerConfig:
    """`flags` are TorchServe's flags, as the keys that they set.

    A file that lies `in_store` has addresses and a store path that are wrong here, so those are ignored.
    """
    try:
        return _read(path, in_store, flags or {})
    except ValueError as error:
        raise ArchiveError(f"{path.name}: {error}" if path else str(error)) from None


def _read(path: Path | None, in_store: bool, flags: Mapping[str, str]) -> ServerConfig:
    written = read_properties(path) if path else {}
    ignored = {key: reason for key in written if (reason := _why_ignored(key, in_store))}
    in_file = {key: _expanded(key, value) for key, value in written.items() if key not in ignored}
    variables = {key: os.environ[name] for key, name in VARIABLES.items() if name in os.environ}
    notes = []
    if word(in_file.get("enable_envvars_config")) != "true":
        notes += [f"{VARIABLES[key]} counts only with enable_envvars_config=true" for key in variables]
        variables = {}
    # As in TorchServe, a flag outranks the file, and a variable outranks both.
    given = in_file | dict(flags) | {key: variables[key] for key in variables if not _why_ignored(key, in_store)}
    if "load_models" in flags:
        given.pop("model_snapshot", None)
    switches = _switches(given, notes)
    values = {key: value.strip() for key, value in given.items() if value.strip()}
    check_refused(values, Place.PROPERTIES)
    is_named, folder = bool(path) and not in_store, path.parent if path else Path()
    hosts, ports, problems = _addresses(values)
    metrics_file = _file(values.get("metrics_config"), folder)
    if metrics_file and not metrics_file.exists():
        if not in_store:
            raise ValueError(f"metrics_config: there is no {metrics_file}: correct the path, or remove the key")
        # A store's file often names a path inside TorchServe's image.
        notes.append(f"metrics_config: there is no {metrics_file}, so TorchServe's default list is used")
        metrics_file = None
        switches.setdefault("model_metrics_auto_detect", False)
    numbers = {key: _count(key, values[key], low) for key, low in counts(Place.PROPERTIES).items() if key in values}
    return ServerConfig(
        is_named=is_named,
        counts=Counts(**numbers),
        named=_named(values),
        model_defaults=_versions("models", _json("models", values.get("models", "{}"))),
        install_requirements=switches.get("install_py_dep_per_model", False),
        hidden_variables=_pattern(values, "blacklist_env_vars"),
        model_store=Path(values["model_store"]) if "model_store" in values else None,
        workflow_store=Path(values["workflow_store"]) if "workflow_store" in values else None,
        hosts=hosts,
        ports=ports,
        address_problems=problems,
        secured=_secured(values),
        certificate_file=_file(values.get("certificate_file"), folder),
        private_key_file=_file(values.get("private_key_file"), folder),
        has_keystore="keystore" in values,
        cors_origin=values.get("cors_allowed_origin", ""),
        cors_methods=_header_words(values, "cors_allowed_methods"),
        cors_headers=_header_words(values, "cors_allowed_headers"),
        sequence_headers=tuple(
            values.get(name.replace("ts_request", "ts_header_key"), name) for name in SEQUENCE_HEADERS
        ),
        envelope=_envelope(values.get("service_envelope", "")),
        decodes_bodies=switches.get("decode_input_request", True),
        model_api=switches.get("enable_model_api", False),
        metrics_api=switches.get("enable_metrics_api", True),
        metrics=choose_metrics(
            metrics_file, switches.get("model_metrics_auto_detect"), not switches.get("disable_system_metrics")
        ),
        wants_tokens=is_named and not switches.get("disable_token_authorization"),
        token_minutes=_minutes(values.get("token_expiration_min", "60")),
        asks_for_tokens=switches.get("disable_token_authorization") is False,
        asks_for_tls=bool(_secured(written | variables)),
        ignored=ignored,
        warnings=notes,
    )


def _why_ignored(key: str, in_store: bool) -> str:
    """Returns "" for a key that counts. A misspelling of such a key is refused, though TorchServe would ignore it."""
    if key in _KEYS:
        setting = _KEYS[key]
        if setting.is_deployment and in_store:
            return "in a store's own file, as the server's flags decide it"
        return setting.note if setting.verdict is Verdict.IGNORED else ""
    meant = closest(key, _KEYS, _NEAR_MISS)
    if meant and _KEYS[meant].verdict is not Verdict.IGNORED:
        raise ValueError(f"unknown key {key!r}; did you mean {meant!r}? Correct it, or remove it")
    return "TorchServe has no such key"


def _expanded(key: str, value: str) -> str:
    for name in _VARIABLE.findall(value):
        if name not in os.environ:
            raise ValueError(f"{key}: the environment variable {name} is not set")
    return _VARIABLE.sub(lambda found: os.environ[found[1]], value)


def _switches(given: dict[str, str], notes: list[str]) -> dict[str, bool]:
    """As in Java, any value but "true" is false."""
    texts = {key: value for key, value in given.items() if _KEYS[key].form == "switch"}
    for key, text in texts.items():
        is_padded_true = word(text) == "true" and text != text.strip()
        if key in ("disable_token_authorization", "enable_model_api") and is_padded_true:
            raise ValueError(
                f"{key} is {text!r}, which TorchServe takes as false because of the space: remove that, or write false"
            )
        if word(text) not in ("true", "false"):
            notes.append(f"{key} is {text!r}, which is taken as false, as TorchServe takes all but true")
    return {key: word(text) == "true" for key, text in texts.items()}


def _file(name: str | None, folder: Path) -> Path | None:
    """A relative path starts at the working folder, as in TorchServe, or else at the folder of config.properties."""
    if name is None:
        return None
    return Path(name) if os.path.exists(name) else folder / name


def _count(key: str, value: object, least: int = 0) -> int:
    number = whole_number(value)
    if number is None or not least <= number < 10**18:
        raise ValueError(f"{key}: expected a whole number of at least {least}, got {value!r}")
    return number


def _minutes(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"token_expiration_min: expected a number of minutes above 0, got {text!r}")


def _envelope(name: str) -> str:
    if name and name not in _ENVELOPES:
        raise ValueError(f"service_envelope: expected one of {', '.join(_ENVELOPES)}, got {name!r}")
    return name


def _header_words(values: dict[str, str], key: str) -> str:
    text = values.get(key, "")
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~, -]*", text, re.ASCII):
        raise ValueError(f"{key}: expected names with commas between them, got {text!r}")
    return text


def _pattern(values: dict[str, str], key: str) -> re.Pattern[str] | None:
    try:
        # Python only warns of Java's nested character classes, and would match other names.
        with warnings.catch_warnings(action="error"):
            return re.compile(values[key]) if key in values else None
    except (re.error, Warning) as error:
        raise ValueError(f"{key}: expected a regular expression that Python reads as Java does: {error}") from None


def _json(key: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{key}: not valid JSON ({error}); a value of several lines needs a \\ at each line's end"
        ) from None


def _versions(key: str, models: Any) -> dict[str, dict[str, dict[str, Any]]]:
    try:
        return {
            name: {version: _entry(f"{key}: {name}", entry) for version, entry in versions.items()}
            for name, versions in models.items()
        }
    except (AttributeError, TypeError):
        raise ValueError(f'{key}: expected models like {{"NAME": {{"1.0": {{"marName": "NAME.mar"}}}}}}') from None


def _entry(label: str, entry: dict[str, Any]) -> dict[str, Any]:
    for key in entry.keys() - SETTINGS[Place.ENTRY].keys():
        meant = closest(key, ("marName", "defaultVersion"), _NEAR_MISS)  # These two choose the model that answers.
        if meant:
            raise ValueError(f"{label}: unknown key {key!r}; did you mean {meant!r}?")
    return entry | {key: _count(f"{label}: {key}", entry[key]) for key in counts(Place.ENTRY) if key in entry}


def _named(values: dict[str, str]) -> list[NamedModel] | None:
    if "model_snapshot" not in values:
        return listed_models(values.get("load_models", "all"))
    snapshot = _json("model_snapshot", values["model_snapshot"])
    models = _versions("model_snapshot", snapshot.get("models") if isinstance(snapshot, dict) else None)
    return [
        NamedModel(
            str(entry.get("marName") or f"{name}.mar"),
            name,
            word(entry.get("defaultVersion")) == "true",
            {key: value for key, value in entry.items() if _is_override(key)},
        )
        for name, versions in models.items()
        for entry in versions.values()
    ]


def _is_override(key: str) -> bool:
    """A key that is refused is passed on too, so that only its model fails to load."""
    known = SETTINGS[Place.MODEL] | SETTINGS[Place.ENTRY]
    meant = closest(key, known, _NEAR_MISS)
    return key in ("json_output", *counts(Place.ENTRY)) or bool(meant and known[meant].verdict is Verdict.REFUSED)


def listed_models(listed: str) -> list[NamedModel] | None:
    if listed.lower() == "all":
        return None
    if "://" in listed:
        raise ValueError("load_models, --models: no URL is fetched. Put the archive in the store, and name its file")
    if listed.lower() == "standalone":
        return []
    entries = [entry.rpartition("=") for entry in listed.split(",") if entry.strip()]
    return [NamedModel(file.strip(), name.strip() or None) for name, _, file in entries]


def _secured(values: dict[str, str]) -> set[str]:
    """Returns the roles that get TLS. gRPC and management follow inference, unless the file says otherwise."""
    said = {role: word(values[key]).startswith("https:") for key, role in _ADDRESSES.items() if key in values}
    if "enable_grpc_ssl" in values:
        said["grpc"] = word(values["enable_grpc_ssl"]) == "true"
    said = dict.fromkeys(("grpc", "management"), said.get("http", False)) | said
    return {role for role, is_secured in said.items() if is_secured}


def _addresses(values: dict[str, str]) -> tuple[dict[str, str], dict[str, int], dict[str, str]]:
    """Returns the hosts, the ports and the problems, each by role."""
    hosts = {"grpc": values["grpc_inference_address"]} if "grpc_inference_address" in values else {}
    ports, problems = {}, {}
    if "grpc_inference_port" in values:
        text = values["grpc_inference_port"]
        if text.isdecimal() and int(text) < 1 << 16:
            ports["grpc"] = int(text)
        else:
            problems["grpc"] = f"grpc_inference_port: expected a port, got {text!r}"
    for key, role in _ADDRESSES.items():
        if key not in values:
            continue
        with suppress(ValueError):
            url = urlsplit(values[key])
            if url.scheme in _DEFAULT_PORTS and url.hostname:
                ports[role] = _DEFAULT_PORTS[url.scheme][role] if url.port is None else url.port
                hosts[role] = url.hostname
        if role not in ports:
            problems[role] = f"{key}: expected http://HOST:PORT or https://HOST:PORT, got {values[key]!r}"
    return hosts, ports, problems
