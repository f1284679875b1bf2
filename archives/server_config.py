"""What v2serve takes from TorchServe's `config.properties`."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from v2serve.common.settings import whole_number, word

from .errors import ArchiveError
from .metrics_config import MetricsConfig, read_metrics_config
from .properties import read_properties

_COUNTS = (
    *("job_queue_size", "max_request_size", "max_response_size", "number_of_gpu"),
    *("default_workers_per_model", "default_response_timeout", "default_startup_timeout"),
)
_MODELS = ("model_snapshot", "models", "load_models", "install_py_dep_per_model", "enable_envvars_config")
_BEHAVIOUR = (
    "service_envelope",
    "decode_input_request",
    "disable_token_authorization",
    "token_expiration_min",
    "metrics_config",
    "model_metrics_auto_detect",
    "workflow_store",
    "cors_allowed_origin",
)
_ADDRESSES = {"inference_address": "http", "management_address": "management", "metrics_address": "metrics"}
_TLS = ("certificate_file", "private_key_file", "enable_grpc_ssl")
_PLACES = ("model_store", *_ADDRESSES, "grpc_inference_port", "grpc_inference_address", "enable_model_api", *_TLS)
_SWITCHES = (
    "decode_input_request",
    "enable_model_api",
    "disable_token_authorization",
    "enable_grpc_ssl",
    "model_metrics_auto_detect",
)
_ENVELOPES = ("kservev2", "kserve", "json", "body")
_VARIABLE = re.compile(r"\$\$([^$]{2,})\$\$")
_MODEL_COUNTS = ("minWorkers", "maxWorkers", "batchSize", "maxBatchDelay", "responseTimeout", "startupTimeout")


@dataclass(frozen=True)
class NamedModel:
    """A model that the file asks for."""

    file: str
    name: str | None = None
    is_default: bool = False
    overrides: dict[str, int] = field(default_factory=dict)
    """A snapshot's settings, which outrank the model's YAML."""


@dataclass(frozen=True)
class ServerConfig:
    counts: dict[str, int] = field(default_factory=dict)
    named: list[NamedModel] | None = None
    """None means all that the store holds."""
    model_defaults: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """`models`: settings by name and version, which the model's YAML outranks."""
    install_requirements: bool = False
    model_store: Path | None = None
    hosts: dict[str, str] = field(default_factory=dict)
    ports: dict[str, int] = field(default_factory=dict)
    address_problems: dict[str, str] = field(default_factory=dict)
    """All three are by role. An address that cannot be used matters only if no flag replaces it."""
    secured: set[str] = field(default_factory=set)
    """The roles that are to have TLS."""
    certificate_file: Path | None = None
    private_key_file: Path | None = None
    cors_origin: str = ""
    envelope: str = ""
    decodes_bodies: bool = True
    model_api: bool = False
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    ignored: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """Of what the file asks for, and v2serve does not do."""
    wants_tokens: bool = False
    """Whether TorchServe, started with this file and these flags, would ask for its tokens."""
    token_minutes: float = 60


def read_server_config(path: Path, with_places: bool = True, disable_token_auth: bool = False) -> ServerConfig:
    """Without `with_places`, the file's addresses and store path are ignored: under KServe they are wrong."""
    properties = {key: value.strip() for key, value in read_properties(path).items()}
    if disable_token_auth:  # as in TorchServe, the flag outranks the file, and the variable outranks the flag
        properties["disable_token_authorization"] = "true"
    used = (*_COUNTS, *_MODELS, *_BEHAVIOUR, *(_PLACES if with_places else ()))
    try:
        switch = "enable_envvars_config"
        if _flag({switch: _expanded(properties.get(switch, ""))}, switch):
            properties |= {key: os.environ[f"TS_{key.upper()}"] for key in used if f"TS_{key.upper()}" in os.environ}
        taken = {key: _expanded(value) for key, value in properties.items() if key in used and value}
        hosts, ports, problems = _addresses(taken)
        warnings = [
            f"workflow_store is {taken[key]}, but workflows are not served" for key in taken.keys() & {"workflow_store"}
        ]
        unset = [(key, name) for key in taken for name in _VARIABLE.findall(properties[key]) if name not in os.environ]
        warnings += [f"{key}: the environment variable {name} is not set" for key, name in unset]
        if (envelope := taken.get("service_envelope", "")) not in ("", *_ENVELOPES):
            warnings.append(f"service_envelope is {envelope}, but only {', '.join(_ENVELOPES)} are applied")
        warnings += [
            f"{key} is {taken[key]!r}, which is taken as false, as TorchServe takes all but true"
            for key in _SWITCHES
            if word(taken.get(key, "true")) not in ("true", "false")
        ]
        return ServerConfig(
            counts={key: _count(key, taken[key]) for key in _COUNTS if key in taken},
            named=_named(taken),
            model_defaults=_versions("models", _json("models", taken.get("models", "{}"))),
            install_requirements=_flag(taken, "install_py_dep_per_model"),
            model_store=Path(taken["model_store"]) if "model_store" in taken else None,
            hosts=hosts,
            ports=ports,
            address_problems={role: f"{path.name}: {problem}" for role, problem in problems.items()},
            secured=_secured(taken),
            certificate_file=_file(taken.get("certificate_file"), path.parent),
            private_key_file=_file(taken.get("private_key_file"), path.parent),
            cors_origin=taken.get("cors_allowed_origin", ""),
            envelope=envelope,
            decodes_bodies=word(taken.get("decode_input_request", "true")) == "true",
            model_api=word(taken.get("enable_model_api")) == "true",
            metrics=_metrics(taken, path.parent, warnings),
            warnings=warnings,
            wants_tokens=with_places and word(taken.get("disable_token_authorization")) != "true",
            token_minutes=float(taken.get("token_expiration_min", 60)),
            ignored={key: value for key, value in properties.items() if key not in used},
        )
    except ValueError as error:
        raise ArchiveError(f"{path.name}: {error}") from None


def _expanded(value: str) -> str:
    """A variable that is not set stays as typed: a flag may replace the value, and otherwise the error shows it."""
    return _VARIABLE.sub(lambda found: os.environ.get(found[1], found[0]), value)


def _file(name: str | None, folder: Path) -> Path | None:
    """From the working folder, as in TorchServe, or else from the file's."""
    return None if name is None else Path(name) if os.path.exists(name) else folder / name


def _secured(properties: dict[str, str]) -> set[str]:
    """Each port speaks every API, so those that the file says nothing of follow inference."""
    said = {role: properties[key].lower().startswith("https:") for key, role in _ADDRESSES.items() if key in properties}
    said |= {"grpc": word(properties["enable_grpc_ssl"]) == "true"} if "enable_grpc_ssl" in properties else {}
    said = dict.fromkeys(("grpc", "management"), said.get("http", False)) | said
    return {role for role, is_secured in said.items() if is_secured}


def _metrics(properties: dict[str, str], folder: Path, warnings: list[str]) -> MetricsConfig:
    """The path is often one inside TorchServe's image, and metrics are no reason not to serve."""
    if (path := _file(properties.get("metrics_config"), folder)) is None:
        return MetricsConfig()
    try:
        return read_metrics_config(path, word(properties.get("model_metrics_auto_detect")) == "true")
    except ArchiveError as error:
        warnings.append(f"metrics_config cannot be used, so all metrics are exported: {error}")
        return MetricsConfig()


def _flag(properties: dict[str, str], key: str) -> bool:
    value = properties.get(key, "").lower()
    if value not in ("true", "false", ""):
        raise ValueError(f"{key}: expected true or false, got {properties[key]!r}")
    return value == "true"


def _count(key: str, value: object) -> int:
    if (number := whole_number(value)) is None or not 0 <= number < 10**18:
        raise ValueError(f"{key}: expected a whole number, got {value!r}")
    return number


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
            name: {
                version: {**entry, **{k: _count(f"{key}: {name}: {k}", entry[k]) for k in _MODEL_COUNTS if k in entry}}
                for version, entry in versions.items()
            }
            for name, versions in models.items()
        }
    except (AttributeError, TypeError):
        raise ValueError(f'{key}: expected models like {{"NAME": {{"1.0": {{"marName": "NAME.mar"}}}}}}') from None


def _named(properties: dict[str, str]) -> list[NamedModel] | None:
    if "model_snapshot" in properties:
        snapshot = _json("model_snapshot", properties["model_snapshot"])
        models = _versions("model_snapshot", snapshot.get("models") if isinstance(snapshot, dict) else None)
        return [
            NamedModel(
                str(entry.get("marName") or f"{name}.mar"),
                name,
                str(entry.get("defaultVersion")).lower() == "true",
                {key: entry[key] for key in (*_MODEL_COUNTS, "json_output") if key in entry},
            )
            for name, versions in models.items()
            for entry in versions.values()
        ]
    return listed_models(properties.get("load_models", "all"))


def listed_models(listed: str) -> list[NamedModel] | None:
    if listed.lower() == "all":
        return None
    entries = [] if listed.lower() == "standalone" else [entry.strip() for entry in listed.split(",") if entry.strip()]
    return [NamedModel(file.strip(), name.strip() or None) for name, _, file in (e.rpartition("=") for e in entries)]


def _addresses(properties: dict[str, str]) -> tuple[dict[str, str], dict[str, int], dict[str, str]]:
    hosts = {"grpc": properties["grpc_inference_address"]} if "grpc_inference_address" in properties else {}
    ports, problems = {}, {}
    for key, role in (_ADDRESSES | {"grpc_inference_port": "grpc"}).items():
        if (value := properties.get(key)) is None:
            continue
        try:
            address = urlsplit(f"http://:{value}" if role == "grpc" else value)
            if (
                address.scheme not in ("http", "https")
                or address.port is None
                or not (address.hostname or role == "grpc")
            ):
                raise ValueError
        except ValueError:
            expected = "a port" if role == "grpc" else "http://HOST:PORT or https://HOST:PORT"
            problems[role] = f"{key}: expected {expected}, got {value!r}"
        else:
            ports[role] = address.port
            hosts |= {role: address.hostname} if address.hostname else {}
    return hosts, ports, problems
