"""The parameters of a load: what its `config`, which is Triton's model configuration, may change."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import json_format

from v2serve.common.settings import truth, whole_number
from v2serve.envelopes.codecs.descriptors import message_class
from v2serve.envelopes.errors import InvalidRequest, show

from .model_config import ALWAYS

MAX_WORKERS = 128
_APPLIED = "version_policy, max_batch_size, instance_group and dynamic_batching"
# A client may send back the configuration that it has read, so these are taken if they are as they were.
_DESCRIBING = ("platform", "backend", "input", "output", "model_transaction_policy")
_POLICIES = '{"latest": {"num_versions": 1}}, {"specific": {"versions": [1]}} or {"all": {}}'
_DEVICE_TYPES = {1: "gpu", 2: "cpu"}


@dataclass(frozen=True)
class LoadConfig:
    policy: dict[str, Any] | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    """The keys are those of the model's YAML, and `max_rows` and `workers_each`."""
    is_given: bool = False

    @property
    def is_scheduling(self) -> bool:
        return bool(self.overrides.get("priorityLevels") or self.overrides.get("allowTimeoutOverride"))


def read_load_config(name: str, parameters: Mapping[str, Any], known: dict[str, Any] | None, gpus: int) -> LoadConfig:
    """`known` is the model's configuration, if it has ever been loaded."""
    for parameter in parameters.keys() - {"config"}:
        why = "models are loaded only from the store" if parameter.startswith("file:") else 'a load takes only "config"'
        raise InvalidRequest(f"the parameter {show(parameter)} is not supported: {why}")
    given = parameters.get("config")
    if given is None or given == "":
        return LoadConfig()
    try:
        fields = _in_snake_case(json.loads(given) if isinstance(given, str | bytes) else given)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"config is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest(f"config: expected a JSON object, got {show(fields)}")
    policy = read_policy(fields.pop("version_policy", None))
    config = _as_message(fields)
    if config.name not in ("", name):
        raise InvalidRequest(f"config: its name is {show(config.name)}, but the model is {name!r}")
    now = _as_message(known or ALWAYS)
    for key in _DESCRIBING:
        if fields.get(key) and getattr(config, key) != getattr(now, key):
            raise InvalidRequest(f"config: {key} is the archive's own: leave it out. A load applies {_APPLIED}")
    is_as_it_was = now.HasField("sequence_batching") and config.sequence_batching == now.sequence_batching
    if config.HasField("sequence_batching") and not is_as_it_was:
        raise InvalidRequest("config: sequence_batching is set by the model's handler and YAML: leave it out")
    overrides = _instances(config.instance_group, gpus) | _queueing(config.dynamic_batching, fields)
    if fields.get("max_batch_size") is not None:
        if config.max_batch_size < 0 or (known and bool(config.max_batch_size) != bool(now.max_batch_size)):
            expected = "0, as the model has no axis of rows" if known and not now.max_batch_size else "at least 1"
            raise InvalidRequest(f"config: max_batch_size: expected {expected}, got {config.max_batch_size}")
        if config.max_batch_size:
            overrides["batchSize"] = overrides["max_rows"] = config.max_batch_size
    return LoadConfig(policy, overrides, is_given=True)


def check_unload(parameters: Mapping[str, Any]) -> None:
    """No model has dependents, so either value of `unload_dependents` is met."""
    for name, value in parameters.items():
        if name != "unload_dependents" or truth(value) is None:
            raise InvalidRequest(f"an unload takes only unload_dependents, true or false, got {show({name: value})}")


def _in_snake_case(value: Any) -> Any:
    """Protobuf's JSON may spell a field either way."""
    if isinstance(value, dict):
        return {re.sub(r"(?<=[a-z])[A-Z]", r"_\g<0>", key).lower(): _in_snake_case(item) for key, item in value.items()}
    return list(map(_in_snake_case, value)) if isinstance(value, list) else value


def _as_message(fields: dict[str, Any]) -> Any:
    """Our descriptor has only the fields that mean something here."""
    try:
        return json_format.ParseDict(fields, message_class("ModelConfig")())
    except (json_format.ParseError, TypeError, ValueError, OverflowError) as error:
        unknown = re.search(r'no field named "(.*?)" at', str(error), re.DOTALL)
        if unknown:
            raise InvalidRequest(f"config: {show(unknown[1])} is not supported; a load applies {_APPLIED}") from None
        raise InvalidRequest(f"config: {error}") from None


def read_policy(given: Any) -> dict[str, Any] | None:
    match given:
        case None:
            return None
        case {"all": {**rest}, **others} if not (rest or others):
            return {"all": {}}
        case {"latest": {**rest}, **others} if not (others or rest.keys() - {"num_versions"}):
            count = whole_number(rest.get("num_versions", 1)) or 0
            if 0 < count < 1 << 32:
                return {"latest": {"num_versions": count}}
        case {"specific": {"versions": [_, *_] as versions, **rest}, **others} if not (rest or others):
            return {"specific": {"versions": list(dict.fromkeys(map(str, versions)))}}
    raise InvalidRequest(f"config: version_policy: expected {_POLICIES}, got {show(given)}")


def _instances(groups: Any, gpus: int) -> dict[str, Any]:
    """As in Triton, the count is for each GPU."""
    if not groups:
        return {}
    first, count = groups[0], sum(group.count or 1 for group in groups)
    if any((group.kind, group.gpus) != (first.kind, first.gpus) for group in groups):
        raise InvalidRequest("config: instance_group: groups that differ in kind or gpus are not supported")
    if not all(group.count >= 0 for group in groups) or count > MAX_WORKERS:
        raise InvalidRequest(f"config: instance_group: expected a count from 1 to {MAX_WORKERS}")
    if first.kind not in (0, *_DEVICE_TYPES):
        raise InvalidRequest("config: instance_group: KIND_MODEL is not supported")
    device_type = _DEVICE_TYPES.get(first.kind)
    if (device_type == "gpu" and not gpus) or set(first.gpus) - set(range(0 if device_type == "cpu" else gpus)):
        raise InvalidRequest(f"config: instance_group asks for a GPU that the model cannot have; the server has {gpus}")
    chosen = {"workers_each": count, "deviceType": device_type, "deviceIds": list(first.gpus)}
    return {key: value for key, value in chosen.items() if value}


def _queueing(batching: Any, fields: dict[str, Any]) -> dict[str, Any]:
    given = fields.get("dynamic_batching") or {}
    given, policy = given | (given.get("default_queue_policy") or {}), batching.default_queue_policy
    if batching.default_priority_level > batching.priority_levels:
        raise InvalidRequest("config: dynamic_batching: default_priority_level is above priority_levels")
    settings = {
        "max_queue_delay_microseconds": ("maxBatchDelay", -(-batching.max_queue_delay_microseconds // 1000)),
        "priority_levels": ("priorityLevels", batching.priority_levels),
        "default_priority_level": ("defaultPriorityLevel", batching.default_priority_level),
        "allow_timeout_override": ("allowTimeoutOverride", policy.allow_timeout_override),
        "max_queue_size": ("jobQueueSize", policy.max_queue_size),
    }
    return dict(setting for name, setting in settings.items() if name in given)
