"""The model's YAML: TorchServe's keys, and ours."""

from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from v2serve.common.settings import (
    PRECISIONS,
    BatchLimits,
    Unloading,
    closest,
    refuse_unknown_keys,
    truth,
    whole_number,
    whole_numbers,
    word,
)

from .errors import ArchiveError
from .torchserve_settings import SETTINGS, Place, check_refused, counts

CONFIG_FILE = "model-config.yaml"
DEFAULT_BATCH_SIZE = 32
# TorchServe needs all three. Its lone request waits the whole delay, and it reads a delay of 0 as 100 ms.
TORCHSERVE_DEFAULTS = {"batchSize": DEFAULT_BATCH_SIZE, "maxBatchDelay": 1, "minWorkers": 1}

_COUNTS = counts(Place.MODEL) | {"feeders": 0, "priorityLevels": 0, "defaultPriorityLevel": 1}
_CALLING_MODES = ("sequenceBatching", "continuousBatching")
_SWITCHES = ("json_output", "allowTimeoutOverride", "retry", "keepLoaded", "shareWeights", *_CALLING_MODES)
_KNOWN = list(dict.fromkeys((*_COUNTS, *_SWITCHES, "batching", "precision", "idleTimeout", *SETTINGS[Place.MODEL])))


class _NoRepeatsLoader(yaml.SafeLoader):
    """PyYAML lets a repeated key silently replace the first."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return node


def read_yaml(path: Path, strict: bool = False) -> dict[str, Any]:
    try:
        documents = yaml.load_all(path.read_bytes(), _NoRepeatsLoader if strict else yaml.SafeLoader)
        settings, *more = [document for document in documents if document is not None] or [{}]
    except OSError as error:
        raise ArchiveError(f"{path}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        line_number = path.read_bytes().count(b"\n", 0, error.position) + 1
        raise ArchiveError(
            f"{path.name}, line {line_number}: not UTF-8 text ({error.reason}); save the file as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ArchiveError(f"{path.name}{line}: not valid YAML: {error.problem}{_unseen_cause(path)}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ArchiveError(f"{path.name}: not valid YAML: {error}") from None
    if more or not isinstance(settings, dict):
        expected = "expected one document of keys and values, like 'batchSize: 32'"
        raise ArchiveError(f"{path.name}: {expected}{_unseen_cause(path)}")
    return settings


def _unseen_cause(path: Path) -> str:
    """Names a no-break space, which text that is pasted from a web page often has."""
    before, found, _ = path.read_bytes().partition("\N{NO-BREAK SPACE}".encode())
    return f" (line {len((before + found).splitlines())} has a no-break space: type a plain one)" if found else ""


def read_checked_yaml(path: Path) -> dict[str, Any]:
    """Reads the YAML for `pack`: refuses what a server would misread, and puts numbers and switches in plain form."""
    settings = {key: value for key, value in read_yaml(path, strict=True).items() if value is not None}
    try:
        _check(settings)
    except ValueError as error:
        raise ArchiveError(f"{path.name}: {error}") from None
    return settings


def as_file(config: str | PathLike[str] | Mapping[str, Any] | None, scratch: Path) -> Path | None:
    """Settings that were given in Python are written to a file, so that they are read and checked like any other."""
    if not isinstance(config, Mapping):
        return None if config is None else Path(config)
    path = scratch / CONFIG_FILE
    try:
        path.write_text(yaml.safe_dump(dict(config)), encoding="utf-8")
    except yaml.YAMLError as error:
        raise ArchiveError(f"config: expected only what a YAML file can hold ({error})") from None
    return path


def check_servable(settings: dict[str, Any]) -> None:
    """Raises ValueError for a key of TorchServe's that v2serve cannot honour, even if it is misspelt."""
    for key, value in settings.items():
        meant = closest(str(key), _KNOWN, 0.9) or key
        if meant != key and meant in _CALLING_MODES and truth(value):
            raise ValueError(f"{key} is refused: the handler may rely on {meant}, so spell it that way")
        if meant != key and meant in ("keepLoaded", "idleTimeout"):
            raise ValueError(f"{key} is refused: spell it {meant}")
        try:
            check_refused({meant: value}, Place.MODEL)
        except ValueError as error:
            raise ValueError(f"{error}" if meant == key else f"{key!r} looks like {meant}, and {error}") from None


def _check(settings: dict[str, Any]) -> None:
    # A handler made for stock TorchServe may read any other section, so a section is refused only as a near miss.
    suspects = [key for key, value in settings.items() if not isinstance(value, dict) or closest(str(key), _KNOWN, 0.8)]
    refuse_unknown_keys("top level", suspects, _KNOWN)
    for key, least in _COUNTS.items():
        if key in settings:
            number = whole_number(settings[key])
            if number is None or not least <= number < 1 << 31:
                raise ValueError(f"{key}: expected a whole number of at least {least}, got {settings[key]!r}")
            settings[key] = number
    if "maxWorkers" in settings and settings["maxWorkers"] < settings.get("minWorkers", 1):
        raise ValueError("maxWorkers is below minWorkers")
    for key, choices in (("deviceType", ("cpu", "gpu")), ("precision", PRECISIONS)):
        if key in settings:
            if word(settings[key]) not in choices:
                raise ValueError(f"{key}: expected one of {', '.join(choices)}, got {settings[key]!r}")
            settings[key] = word(settings[key])
    if "deviceIds" in settings:
        ids = whole_numbers(settings["deviceIds"])
        if ids is None or min(ids, default=0) < 0:
            raise ValueError(f"deviceIds: expected a list of GPU numbers, like [0, 1], got {settings['deviceIds']!r}")
        settings["deviceIds"] = ids
    if settings.get("defaultPriorityLevel", 0) > settings.get("priorityLevels", 0):
        raise ValueError("defaultPriorityLevel is above priorityLevels")
    for key in settings.keys() & _SWITCHES:
        flag = truth(settings[key])
        if flag is None:
            raise ValueError(f"{key}: expected true or false, got {settings[key]!r}")
        settings[key] = flag
    Unloading.parse(settings)
    if not isinstance(settings.get("handler", {}), dict):
        raise ValueError(f"handler: expected a section of keys and values, got {settings['handler']!r}")
    batching = settings.get("batching", {})
    limits = asdict(BatchLimits.parse(batching))
    batching |= {key: limits[key] for key in batching if isinstance(limits[key], bool)}
