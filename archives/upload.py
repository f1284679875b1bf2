"""The folder that a KServe service mounts, in TorchServe's layout: `config/config.properties` and `model-store/`."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import yaml

from v2serve.common.settings import word
from v2serve.envelopes.compression import DEFAULT_MAX_REQUEST_BYTES

from .errors import ArchiveError
from .model_yaml import CONFIG_FILE
from .properties import format_properties, read_properties
from .reader import peek, version_order

MODELS_FOLDER = "model-store"
CONFIG_PATH = "config/config.properties"

# KServe's stock TorchServe runtime needs these. With them, the same folder serves under either runtime.
_STOCK_RUNTIME = {
    "inference_address": "http://0.0.0.0:8085",
    "management_address": "http://0.0.0.0:8085",
    "metrics_address": "http://0.0.0.0:8082",
    "grpc_inference_port": "7070",
    "grpc_management_port": "7071",
    "enable_envvars_config": "true",
    "model_store": f"/mnt/models/{MODELS_FOLDER}",
    "max_request_size": str(DEFAULT_MAX_REQUEST_BYTES),
    "max_response_size": str(DEFAULT_MAX_REQUEST_BYTES),
}


def list_in_config(folder: Path, archive: Path) -> Path:
    """Adds the archive to the folder's `model_snapshot`, and keeps whatever else the file sets."""
    path = folder / CONFIG_PATH
    properties = read_properties(path) if path.exists() else dict(_STOCK_RUNTIME)
    name, version = peek(archive)
    with zipfile.ZipFile(archive) as opened:
        settings = yaml.safe_load(opened.read(CONFIG_FILE))
    try:
        snapshot = json.loads(properties.get("model_snapshot", '{"name": "startup.cfg", "models": {}}'))
        keys = ("minWorkers", "maxWorkers", "batchSize", "maxBatchDelay", "responseTimeout")
        entry = {"defaultVersion": True, "marName": archive.name, "responseTimeout": 120}
        entry |= {key: settings[key] for key in keys if key in settings}
        snapshot["models"][name] = _with_version(snapshot["models"].get(name, {}), version, entry, archive)
        snapshot["modelCount"] = sum(map(len, snapshot["models"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ArchiveError(
            f"{path}: model_snapshot is damaged, so {archive.name} is not listed in it: {error!r}"
        ) from None
    properties["model_snapshot"] = json.dumps(snapshot, separators=(",", ":"))
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(format_properties(properties), encoding="ascii")
    partial.replace(path)
    return path


def _with_version(listed: dict[str, Any], version: str, entry: dict[str, Any], archive: Path) -> dict[str, Any]:
    """A new highest version becomes the default, as in a store. Otherwise the default stays."""
    versions = {}
    for number, values in listed.items():
        file = archive.with_name(Path(values.get("marName") or archive.name).name)
        if file != archive and file.exists():
            versions[number] = values
    versions[version] = entry
    ordered = sorted(versions, key=version_order)
    default = ordered[-1]
    if version in listed or version != default:
        marked = (number for number, values in listed.items() if word(values.get("defaultVersion")) == "true")
        default = next((number for number in marked if number in versions), default)
    return {number: versions[number] | {"defaultVersion": number == default} for number in ordered}
