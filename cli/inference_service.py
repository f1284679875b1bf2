"""Builds an InferenceService for the v2serve runtime. What Kubernetes or KServe would refuse later is refused here."""

import re
from dataclasses import dataclass
from enum import StrEnum
from importlib.metadata import version
from typing import Annotated, Any

from typer import Argument, Option

_SCHEMES = ("s3", "gs", "pvc", "hf", "oci", "oci+native", "oci+fetch", "https", "http", "hdfs", "webhdfs", "file")
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_QUANTITY = r"(\d+(\.\d+)?|\.\d+)(m|[kMGT]|[KMGT]i)?"
_MAX_LABEL = 63
_PREDICTOR = "-predictor"
_PORTS = {
    "rest": {"name": "http1", "containerPort": 8080, "protocol": "TCP"},
    "grpc": {"name": "h2c", "containerPort": 8081, "protocol": "TCP"},
}
_DEFAULT_TARGETS = {"cpu": 70, "concurrency": 32, "rps": 100, "queue": 16}
MODE = "serving.kserve.io/deploymentMode"
# KServe reads a name that it does not know as the cluster's default mode. 0.15 knows only these.
_OLD_MODES = {"standard": "RawDeployment", "knative": "Serverless"}
_OLDEST_KSERVE, _RENAMED_IN = (0, 15), (0, 16)
_SECRETS = "/var/run/secrets/v2serve"
# These are the needs of the torch in constraints.txt, which deploy/Dockerfile installs.
GPU_NEEDS = "CUDA 13.0, so its nodes need NVIDIA's driver 580 or later, and a Turing or newer GPU"


Protocol = StrEnum("Protocol", ["rest", "grpc", "both"])
Mode = StrEnum("Mode", ["standard", "knative"])
ScaleOn = StrEnum("ScaleOn", ["cpu", "concurrency", "rps", "queue"])


@dataclass(frozen=True)
class Service:
    """The options of `v2serve manifest`."""

    name: Annotated[str, Argument(help="The service's name.")]
    storage_uri: Annotated[str, Option(help="Where the models are, like s3://bucket/path or pvc://claim/path.")]
    namespace: Annotated[str | None, Option(help="The Kubernetes namespace of the service.")] = None
    gpus: Annotated[int, Option(min=0, help="GPUs for each replica. With any, the CUDA image is used.")] = 0
    cpu: Annotated[str | None, Option(help="Cores for each replica, like 4 or 500m.")] = None
    memory: Annotated[str | None, Option(help="Memory for each replica, like 8Gi.")] = None
    min_replicas: Annotated[int, Option(min=0, help="The fewest replicas. 0 needs Knative.")] = 1
    max_replicas: Annotated[int | None, Option(min=1, help="The most replicas.")] = None
    protocol: Annotated[Protocol, Option(help="Which APIs to expose. Knative allows only one.")] = Protocol.rest
    mode: Annotated[
        Mode | None, Option(help="KServe's deployment mode.  [default: what other options need, or the cluster's]")
    ] = None
    scale_on: Annotated[
        ScaleOn | None, Option(help="The metric that adds replicas. queue needs KEDA and --prometheus-url.")
    ] = None
    scale_target: Annotated[int | None, Option(min=1, help="The value of that metric to hold in each replica.")] = None
    prometheus_url: Annotated[str | None, Option(help="The Prometheus that KEDA asks for the queue's length.")] = None
    canary_percent: Annotated[
        int | None, Option(min=0, max=100, help="The share of traffic that this revision gets. It needs Knative.")
    ] = None
    image: Annotated[str | None, Option(help="A container image to use in place of the runtime's.")] = None
    service_account: Annotated[str | None, Option(help="A service account that can read the storage.")] = None
    kserve_version: Annotated[
        str | None, Option(help="The cluster's KServe, like 0.16.  [default: write what all from 0.15 on can read]")
    ] = None
    api_key_secret: Annotated[
        str | None, Option(help="The Secret with clients' keys, as SECRET or SECRET:ENTRY.  [default entry: api-keys]")
    ] = None
    admin_key_secret: Annotated[
        str | None, Option(help="The Secret with the keys that may change models.  [default entry: admin-keys]")
    ] = None


def render(service: Service) -> dict[str, Any]:
    """Raises ValueError for options that cannot work."""
    _check_names(service)
    _check_storage(service.storage_uri)
    mode = _mode(service)
    has_new_names = _kserve_version(service.kserve_version) >= _RENAMED_IN
    annotations = {}
    if mode:
        annotations[MODE] = mode.capitalize() if has_new_names else _OLD_MODES[mode]
    if service.scale_on == "queue":
        annotations["serving.kserve.io/autoscalerClass"] = "keda"
    elif service.scale_on == "cpu" and mode == "knative":
        annotations["autoscaling.knative.dev/class"] = "hpa.autoscaling.knative.dev"
    arguments, mounts, volumes = _keys(service)
    model = {
        "modelFormat": {"name": "v2serve"},
        "runtime": "v2serve-knative-grpc" if (mode, service.protocol) == ("knative", "grpc") else "v2serve",
        "protocolVersion": "grpc-v2" if service.protocol == "grpc" else "v2",
        "storageUri": service.storage_uri,
        "image": service.image,
        # This replaces the tag of the runtime's image. KServe picks a GPU image only for its built-in runtimes.
        "runtimeVersion": gpu_tag() if service.gpus and not service.image else None,
        "args": arguments or None,
        "volumeMounts": mounts or None,
        "ports": {"grpc": [_PORTS["grpc"]], "both": list(_PORTS.values())}.get(service.protocol),
        "resources": _resources(service),
    }
    predictor = {
        "serviceAccountName": service.service_account,
        **_scaling(service),
        "canaryTrafficPercent": service.canary_percent,
        "model": _without_none(model),
        "volumes": volumes or None,
    }
    metadata = {"name": service.name, "namespace": service.namespace, "annotations": annotations or None}
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": _without_none(metadata),
        "spec": {"predictor": _without_none(predictor)},
    }


def gpu_tag() -> str:
    return f"{version('v2serve')}-cuda"


def _kserve_version(given: str | None) -> tuple[int, int]:
    if given is None:
        return _OLDEST_KSERVE
    found = re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})(\.\d+)?(-rc\d+)?", given.strip(), re.ASCII)
    if not found:
        raise ValueError(f"--kserve-version {given!r}: expected one like 0.16 or v0.16.0")
    numbers = int(found[1]), int(found[2])
    if numbers < _OLDEST_KSERVE:
        raise ValueError(f"--kserve-version {given}: v2serve supports KServe 0.15 and later")
    return numbers


def _keys(service: Service) -> tuple[list[str], list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns flags, mounts and volumes. A Secret is mounted as a folder, as Kubernetes never updates a lone file."""
    arguments, mounts, volumes = [], [], []
    for role, given in (("api", service.api_key_secret), ("admin", service.admin_key_secret)):
        if given is None:
            continue
        secret, colon, entry = given.partition(":")
        entry = entry if colon else f"{role}-keys"
        if not _is_object_name(secret):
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


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _is_object_name(name: str) -> bool:
    return bool(re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name)) and len(name) <= 253


def _check_names(service: Service) -> None:
    if not re.fullmatch(_LABEL, service.name) or not service.name[0].isalpha():
        raise ValueError(
            f"name {service.name!r}: expected lower-case letters, digits and dashes, from a letter to no dash"
        )
    namespace = service.namespace
    if namespace is not None and not (re.fullmatch(_LABEL, namespace) and len(namespace) <= _MAX_LABEL):
        raise ValueError(f"namespace {namespace!r}: expected up to 63 lower-case letters, digits and inner dashes")
    host = f"{service.name}{_PREDICTOR}-{namespace or 'default'}"
    if len(host) > _MAX_LABEL:
        raise ValueError(
            f"name {service.name!r} is too long: KServe makes the host {host!r} of it, and 63 characters is the limit"
        )
    account = service.service_account
    if account is not None and not _is_object_name(account):
        raise ValueError(f"service account {account!r}: expected lower-case letters, digits, dashes and dots")
    if service.image is not None and not re.fullmatch(r"[\w][\w./:@-]*", service.image, re.ASCII):
        raise ValueError(f"image {service.image!r}: expected one like registry.example.com/v2serve:0.2.0")


def _check_storage(uri: str) -> None:
    scheme, separator, rest = uri.partition("://")
    if not separator or scheme not in _SCHEMES:
        raise ValueError(
            f"storage URI {uri!r}: expected it to start with one of {', '.join(f'{s}://' for s in _SCHEMES)}"
        )
    place = rest.partition("/")[0]
    if not uri.isprintable() or uri != uri.strip() or " " in place or not (place or (scheme == "file" and rest)):
        raise ValueError(
            f"storage URI {uri!r}: expected a bucket, claim or host after {scheme}://, and no stray blanks"
        )
    if scheme == "pvc" and not _is_object_name(place):
        raise ValueError(f"storage URI {uri!r}: {place!r} cannot be the name of a PersistentVolumeClaim")
    if "blob.core.windows.net" in uri and not re.match(r"https://.+?\.blob\.core\.windows\.net/.+", uri):
        raise ValueError(f"storage URI {uri!r}: expected https://ACCOUNT.blob.core.windows.net/CONTAINER/PATH")


def _mode(service: Service) -> str | None:
    """Returns the mode that the options need, if they need one."""
    needs = [
        (service.mode is not None, "--mode", str(service.mode)),
        (service.protocol == "both", "--protocol both", "standard"),
        (service.scale_on == "queue", "--scale-on queue", "standard"),
        (service.scale_on in ("concurrency", "rps"), f"--scale-on {service.scale_on}", "knative"),
        (service.canary_percent is not None, "--canary-percent", "knative"),
        # Our metric comes from the pods, so with none running nothing would wake them.
        (service.min_replicas == 0, "--min-replicas 0", "knative"),
    ]
    needed = {mode: option for is_given, option, mode in needs if is_given}
    if len(needed) > 1:
        raise ValueError(f"{needed['standard']} means Standard mode, but {needed['knative']} means Knative")
    if service.scale_on == "cpu" and service.min_replicas == 0:
        raise ValueError("--scale-on cpu cannot scale to zero")
    # These two are written differently for each mode, so the cluster's default will not do.
    return next(iter(needed), "standard" if service.scale_on == "cpu" or service.protocol == "grpc" else None)


def _scaling(service: Service) -> dict[str, Any]:
    most = service.max_replicas
    if most is not None and not service.min_replicas <= most < 1 << 31:
        raise ValueError(
            f"--max-replicas {most}: expected at least --min-replicas, {service.min_replicas}, and below 2**31"
        )
    if max(service.min_replicas, service.scale_target or 0) >= 1 << 31:
        raise ValueError("expected --min-replicas and --scale-target below 2**31")
    if service.prometheus_url and service.scale_on != "queue":
        raise ValueError("--prometheus-url is only for --scale-on queue")
    replicas = {"minReplicas": service.min_replicas, "maxReplicas": most}
    if service.scale_on is None:
        if service.scale_target:
            raise ValueError("--scale-target needs --scale-on")
        return replicas
    target = service.scale_target or _DEFAULT_TARGETS[service.scale_on]
    if service.scale_on in ("cpu", "queue") and most is None:
        raise ValueError(f"--scale-on {service.scale_on} needs --max-replicas")
    if service.scale_on == "cpu" and target > 100:
        raise ValueError(f"--scale-target {target}: expected a percentage of the CPU, up to 100")
    if service.scale_on != "queue":
        return {**replicas, "scaleMetric": service.scale_on.value, "scaleTarget": target}
    if not re.fullmatch(r"https?://\S+", service.prometheus_url or ""):
        raise ValueError("--scale-on queue needs --prometheus-url, like http://prometheus.monitoring:9090")
    selector = f'pod=~"{service.name}{_PREDICTOR}-.*"'
    if service.namespace:
        selector += f',namespace="{service.namespace}"'
    metric = {
        "backend": "prometheus",
        "serverAddress": service.prometheus_url,
        "query": f"sum(v2serve_queue_depth{{{selector}}})",
    }
    external = {"metric": metric, "target": {"type": "Value", "value": str(target)}}
    return {**replicas, "autoScaling": {"metrics": [{"type": "External", "external": external}]}}


def _resources(service: Service) -> dict[str, Any] | None:
    for option, value in (("--cpu", service.cpu), ("--memory", service.memory)):
        if value is not None and not re.fullmatch(_QUANTITY, value, re.ASCII):
            raise ValueError(f"{option} {value!r}: expected a Kubernetes quantity, like 2, 500m or 8Gi")
    if service.memory and not service.memory.endswith(("M", "G", "T", "Mi", "Gi", "Ti")) and len(service.memory) < 9:
        raise ValueError(
            f"--memory {service.memory!r} is less than the server needs: did you mean a unit like Mi or Gi?"
        )
    amounts = _without_none({"cpu": service.cpu, "memory": service.memory})
    if service.gpus:
        amounts["nvidia.com/gpu"] = str(service.gpus)
    return {"requests": amounts, "limits": dict(amounts)} if amounts else None
