"""The options of `v2serve manifest`, and the checks that every kind of manifest needs."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

_SCHEMES = ("s3", "gs", "pvc", "hf", "oci", "oci+native", "oci+fetch", "https", "http", "hdfs", "webhdfs", "file")
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_QUANTITY = r"(\d+(\.\d+)?|\.\d+)(m|[kMGT]|[KMGT]i)?"
_IMAGE = r"\w[\w./:@-]*"
MAX_LABEL = 63

Kind = StrEnum("Kind", ["inferenceservice", "deployment"])
Protocol = StrEnum("Protocol", ["rest", "grpc", "both"])
Mode = StrEnum("Mode", ["standard", "knative"])
ScaleOn = StrEnum("ScaleOn", ["cpu", "concurrency", "rps", "queue"])


@dataclass(frozen=True)
class Service:
    """The options of `v2serve manifest`."""

    name: Annotated[str, Argument(help="The service's name.")]
    storage_uri: Annotated[str, Option(help="Where the models are, like s3://bucket/path or pvc://claim/path.")]
    kind: Annotated[
        Kind,
        Option(case_sensitive=False, help="KServe's InferenceService, or a plain Deployment, Service and autoscaler."),
    ] = Kind.inferenceservice
    namespace: Annotated[str | None, Option(help="The Kubernetes namespace of the service.")] = None
    gpus: Annotated[int, Option(min=0, help="GPUs for each replica. With any, the CUDA image is used.")] = 0
    cpu: Annotated[str | None, Option(help="Cores for each replica, like 4 or 500m.  [default: 1; 6 with a GPU]")] = (
        None
    )
    memory: Annotated[
        str | None, Option(help="Memory for each replica, like 8Gi.  [default: 2Gi; 14Gi with a GPU]")
    ] = None
    min_replicas: Annotated[int, Option(min=0, help="The fewest replicas. 0 needs Knative.")] = 1
    max_replicas: Annotated[int | None, Option(min=1, help="The most replicas.")] = None
    protocol: Annotated[Protocol, Option(help="Which APIs to expose. Knative allows only one.")] = Protocol.rest
    mode: Annotated[
        Mode | None, Option(help="KServe's deployment mode.  [default: what other options need, or the cluster's]")
    ] = None
    scale_on: Annotated[
        ScaleOn | None, Option(help="What adds replicas. queue counts all unanswered requests, and needs KEDA.")
    ] = None
    scale_target: Annotated[int | None, Option(min=1, help="The value of that metric to hold in each replica.")] = None
    prometheus_url: Annotated[str | None, Option(help="The Prometheus that KEDA asks, for --scale-on queue.")] = None
    canary_percent: Annotated[
        int | None, Option(min=0, max=100, help="The share of traffic that this revision gets. It needs Knative.")
    ] = None
    image: Annotated[str | None, Option(help="A container image to use in place of the runtime's.")] = None
    service_account: Annotated[str | None, Option(help="A service account that can read the storage.")] = None
    storage_secret: Annotated[
        str | None, Option(help="For a Deployment, a Secret of variables for the download, like HF_TOKEN.")
    ] = None
    kserve_version: Annotated[
        str | None, Option(help="The cluster's KServe, like 0.16.  [default: write what all from 0.15 on can read]")
    ] = None
    api_key_secret: Annotated[
        str | None, Option(help="The Secret with clients' keys, as SECRET or SECRET:ENTRY.  [default entry: api-keys]")
    ] = None
    admin_key_secret: Annotated[
        str | None, Option(help="The Secret with the keys that may change models.  [default entry: admin-keys]")
    ] = None


def check(service: Service) -> None:
    """Raises ValueError for what Kubernetes would refuse later."""
    _check_names(service)
    _check_storage(service.storage_uri)
    _check_scaling(service)
    _check_resources(service)


def is_object_name(name: str) -> bool:
    return bool(re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name)) and len(name) <= 253


def _check_names(service: Service) -> None:
    if not re.fullmatch(_LABEL, service.name) or not service.name[0].isalpha():
        raise ValueError(
            f"name {service.name!r}: expected lower-case letters, digits and dashes, from a letter to no dash"
        )
    namespace = service.namespace
    if namespace is not None and not (re.fullmatch(_LABEL, namespace) and len(namespace) <= MAX_LABEL):
        raise ValueError(f"namespace {namespace!r}: expected up to 63 lower-case letters, digits and inner dashes")
    if len(service.name) > MAX_LABEL:
        raise ValueError(f"name {service.name!r} is too long: 63 characters is the limit")
    account = service.service_account
    if account is not None and not is_object_name(account):
        raise ValueError(f"service account {account!r}: expected lower-case letters, digits, dashes and dots")
    if service.image is not None and not re.fullmatch(_IMAGE, service.image, re.ASCII):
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
    if scheme == "pvc" and not is_object_name(place):
        raise ValueError(f"storage URI {uri!r}: {place!r} cannot be the name of a PersistentVolumeClaim")
    if scheme == "pvc" and ".." in rest.split("/"):
        raise ValueError(f"storage URI {uri!r}: the path cannot hold '..'")
    if scheme == "hf" and not re.fullmatch(r"[\w.-]+/[\w.-]+(:\S+)?", rest, re.ASCII):
        raise ValueError(f"storage URI {uri!r}: expected hf://OWNER/MODEL or hf://OWNER/MODEL:REVISION")
    if scheme.startswith("oci") and not re.fullmatch(_IMAGE, rest, re.ASCII):
        raise ValueError(f"storage URI {uri!r}: expected an image after {scheme}://, like registry.example.com/model:1")
    if "blob.core.windows.net" in uri and not re.match(r"https://.+?\.blob\.core\.windows\.net/.+", uri):
        raise ValueError(f"storage URI {uri!r}: expected https://ACCOUNT.blob.core.windows.net/CONTAINER/PATH")


def _check_scaling(service: Service) -> None:
    most = service.max_replicas
    if most is not None and not service.min_replicas <= most < 1 << 31:
        raise ValueError(
            f"--max-replicas {most}: expected at least --min-replicas, {service.min_replicas}, and below 2**31"
        )
    if max(service.min_replicas, service.scale_target or 0) >= 1 << 31:
        raise ValueError("expected --min-replicas and --scale-target below 2**31")
    if service.prometheus_url and service.scale_on != "queue":
        raise ValueError("--prometheus-url is only for --scale-on queue")
    if service.scale_target and service.scale_on is None:
        raise ValueError("--scale-target needs --scale-on")
    if service.scale_on in ("cpu", "queue") and most is None:
        raise ValueError(f"--scale-on {service.scale_on} needs --max-replicas")
    if service.scale_on == "cpu" and (service.scale_target or 0) > 100:
        raise ValueError(f"--scale-target {service.scale_target}: expected a percentage of the CPU, up to 100")
    if service.scale_on == "queue" and not re.fullmatch(r"https?://\S+", service.prometheus_url or ""):
        raise ValueError("--scale-on queue needs --prometheus-url, like http://prometheus.monitoring:9090")


def _check_resources(service: Service) -> None:
    for option, value in (("--cpu", service.cpu), ("--memory", service.memory)):
        if value is not None and not re.fullmatch(_QUANTITY, value, re.ASCII):
            raise ValueError(f"{option} {value!r}: expected a Kubernetes quantity, like 2, 500m or 8Gi")
        if value is not None and not re.search("[1-9]", value):
            raise ValueError(f"{option} {value!r}: expected more than none")
    if service.cpu and not re.fullmatch(r"[\d.]+m?", service.cpu):
        raise ValueError(f"--cpu {service.cpu!r}: expected cores, like 2 or 500m")
    if service.memory and not service.memory.endswith(("M", "G", "T", "Mi", "Gi", "Ti")) and len(service.memory) < 9:
        raise ValueError(
            f"--memory {service.memory!r} is less than the server needs: did you mean a unit like Mi or Gi?"
        )
