"""What v2serve takes from TorchServe's `config.properties`."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .errors import ArchiveError
from .properties import read_properties

_COUNTS = (
    *("job_queue_size", "max_request_size", "max_response_size", "number_of_gpu"),
    *("default_workers_per_model", "default_response_timeout", "default_startup_timeout"),
)
_MODELS = ("model_snapshot", "models", "load_models", "install_py_dep_per_model", "enable_envvars_config")
_PLACES = ("model_store", "inference_address", "metrics_address", "grpc_inference_port")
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
    host: str | None = None
    ports: dict[str, int] = field(default_factory=dict)
    ignored: dict[str, str] = field(default_factory=dict)


def read_server_config(path: Path, with_places: bool = True) -> ServerConfig:
    """Without `with_places`, the file's addresses and store path are ignored: under KServe they are wrong."""
    properties = {key: value.strip() for key, value in read_properties(path).items()}
    used = (*_COUNTS, *_MODELS, *(_PLACES if with_places else ()))
    try:
        if _flag(properties, "enable_envvars_config"):
            properties |= {key: os.environ[f"TS_{key.upper()}"] for key in used if f"TS_{key.upper()}" in os.environ}
        taken = {key: value for key, value in properties.items() if key in used and value}
        host, ports = _addresses(taken)
        return ServerConfig(
            counts={key: _count(key, taken[key]) for key in _COUNTS if key in taken},
            named=_named(taken),
            model_defaults=_versions("models", _json("models", taken.get("models", "{}"))),
            install_requirements=_flag(taken, "install_py_dep_per_model"),
            model_store=Path(taken["model_store"]) if "model_store" in taken else None,
            host=host,
            ports=ports,
            ignored={key: value for key, value in properties.items() if key not in used},
        )
    except ValueError as error:
        raise ArchiveError(f"{path.name}: {error}") from None


def _flag(properties: dict[str, str], key: str) -> bool:
    value = properties.get(key, "").lower()
    if value not in ("true", "false", ""):
        raise ValueError(f"{key}: expected true or false, got {properties[key]!r}")
    return value == "true"


def _count(key: str, value: object) -> int:
    if not re.fullmatch(r"\d{1,18}", str(value)):
        raise ValueError(f"{key}: expected a whole number, got {value!r}")
    return int(str(value))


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
                {key: entry[key] for key in _MODEL_COUNTS if key in entry},
            )
            for name, versions in models.items()
            for entry in versions.values()
        ]
    listed = properties.get("load_models", "all")
    if listed.lower() == "all":
        return None
    entries = [] if listed.lower() == "standalone" else [entry.strip() for entry in listed.split(",") if entry.strip()]
    return [NamedModel(file.strip(), name.strip() or None) for name, _, file in (e.rpartition("=") for e in entries)]


def _addresses(properties: dict[str, str]) -> tuple[str | None, dict[str, int]]:
    host = None
    ports = {}
    for key, role in (("metrics_address", "metrics"), ("inference_address", "http")):
        if key in properties:
            address = urlsplit(properties[key])
            if address.scheme != "http" or not address.hostname or not re.search(r":\d{1,5}$", address.netloc):
                raise ValueError(f"{key}: expected http://HOST:PORT (v2serve has no TLS), got {properties[key]!r}")
            ports[role] = address.port or 0
            host = address.hostname if role == "http" else None
    if "grpc_inference_port" in properties:
        ports["grpc"] = _count("grpc_inference_port", properties["grpc_inference_port"])
    return host, ports
