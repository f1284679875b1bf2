"""What both kinds of manifest say of a replica: its flags, keys and resources, and how its load is measured."""

import math
import re
from importlib.metadata import version
from typing import Any

from .options import Service, is_object_name

Document = dict[str, Any]

PORTS = {
    "rest": {"name": "http1", "containerPort": 8080, "protocol": "TCP"},
    "grpc": {"name": "h2c", "containerPort": 8081, "protocol": "TCP"},
}
_SECRETS = "/var/run/secrets/v2serve"
# These are the needs of the torch in constraints.txt, which deploy/Dockerfile installs.
GPU_NEEDS = "CUDA 13.0, so its nodes need NVIDIA's driver 580 or later, and a Turing or newer GPU"
_DEFAULT_TARGETS = {"cpu": 70, "concurrency": 32, "rps": 100, "queue": 32}
_QUEUE_TARGET_FOR_EACH_GPU = 128
_FEEDERS_FOR_EACH_GPU = 4
# Kubernetes cuts the start of a pod's name to this length, and then adds five characters.
_MAX_POD_PREFIX = 58
_MAX_HASH_WITH_DASHES = 12


def image_tag(service: Service) -> str:
    return version("v2serve") + ("-cuda" if service.gpus else "")


def without_none(values: Document) -> Document:
    return {key: value for key, value in values.items() if value is not None}


def additions(service: Service) -> tuple[list[str], list[Document], list[Document]]:
    """Returns flags, mounts and volumes. A Secret is mounted as a folder, as Kubernetes never updates a lone file."""
    arguments = [f"--require-gpus={service.gpus}"] if service.gpus else []
    mounts, volumes = [], []
    for role, given in (("api", service.api_key_secret), ("admin", service.admin_key_secret)):
        if given is None:
            continue
        secret, colon, entry = given.partition(":")
        entry = entry if colon else f"{role}-keys"
        if not is_object_name(secret):
            raise ValueError(
                f"--{role}-key-secret: expected a Secret's name, of lower-case letters, digits, dashes and dots"
            )
        if not re.fullmatch(r"(?!\.$|\.\.)[\w.-]{1,253}", entry, re.ASCII):
            raise ValueError(
                f"--{role}-key-secret: expected NAME:ENTRY, with letters, digits, dashes, dots or _ in ENTRY"
            )
        name = f"v2serve-{role}-keys"
        arguments.append(f"--{role}-key-file={_SECRETS}/{role}/keys")
        mounts.append({"name": name, "mountPath": f"{_SECRETS}/{role}", "readOnly": True})
        volumes.append({"name": name, "secret": {"secretName": secret, "items": [{"key": entry, "path": "keys"}]}})
    return arguments, mounts, volumes


def resources(service: Service) -> Document:
    """Returns the amounts that differ from the runtime's."""
    if not service.gpus:
        return without_none({"cpu": service.cpu, "memory": service.memory})
    # The front takes a core, and so do each GPU's worker and each of its feeders.
    cpu = service.cpu or str(1 + service.gpus * (1 + _FEEDERS_FOR_EACH_GPU))
    cores = math.ceil(float(cpu.replace("m", "e-3")))
    # A worker holds CUDA's libraries, its pinned buffers and weights on their way to the GPU. Each process needs more.
    memory = service.memory or f"{2 + 6 * service.gpus + cores}Gi"
    return {"cpu": cpu, "memory": memory, "nvidia.com/gpu": str(service.gpus)}


def scale_target(service: Service) -> int:
    """The default for unanswered requests is one full batch."""
    if service.scale_on == "queue" and service.gpus:
        return service.scale_target or _QUEUE_TARGET_FOR_EACH_GPU * service.gpus
    return service.scale_target or _DEFAULT_TARGETS[service.scale_on or "cpu"]


def unanswered_query(deployment: str, namespace: str | None) -> str:
    """Counts the unanswered requests of a Deployment's pods, and not those of one whose name only starts the same."""
    pods = f"{deployment}-[a-z0-9]+-[a-z0-9]{{5}}"
    if len(deployment) + _MAX_HASH_WITH_DASHES > _MAX_POD_PREFIX:  # The last dash may be cut off.
        pods = f"{deployment}-"[:_MAX_POD_PREFIX] + "[a-z0-9]+(-[a-z0-9]{5})?"
    selector = f'pod=~"{pods}"'
    if namespace:
        selector += f',namespace="{namespace}"'
    return f"sum(v2serve_requests_in_flight{{{selector}}})"
