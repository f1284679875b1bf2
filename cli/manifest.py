"""`v2serve manifest`."""

from enum import StrEnum
from typing import Annotated

import yaml
from typer import Argument, BadParameter, Option

from .inference_service import Service, render


class Protocol(StrEnum):
    rest = "rest"
    grpc = "grpc"
    both = "both"


class Mode(StrEnum):
    standard = "standard"
    knative = "knative"


class ScaleOn(StrEnum):
    cpu = "cpu"
    concurrency = "concurrency"
    rps = "rps"
    queue = "queue"


def manifest(
    name: Annotated[str, Argument(help="The service's name.")],
    storage_uri: Annotated[str, Option(help="Where the models are, like s3://bucket/path or pvc://claim/path.")],
    namespace: Annotated[str | None, Option()] = None,
    gpus: Annotated[int, Option(min=0, help="GPUs for each replica.")] = 0,
    cpu: Annotated[str | None, Option(help="Cores for each replica, like 4 or 500m.")] = None,
    memory: Annotated[str | None, Option(help="Memory for each replica, like 8Gi.")] = None,
    min_replicas: Annotated[int, Option(min=0)] = 1,
    max_replicas: Annotated[int | None, Option(min=1)] = None,
    protocol: Annotated[Protocol, Option(help="Knative allows one of the two.")] = Protocol.rest,
    mode: Annotated[Mode | None, Option(help="[default: what the other options need, else the cluster's]")] = None,
    scale_on: Annotated[ScaleOn | None, Option(help="queue needs KEDA and --prometheus-url.")] = None,
    scale_target: Annotated[
        int | None, Option(min=1, help="The value of that metric to hold for each replica.")
    ] = None,
    prometheus_url: Annotated[str | None, Option()] = None,
    canary_percent: Annotated[int | None, Option(min=0, max=100, help="Traffic for this revision (Knative).")] = None,
    image: Annotated[str | None, Option(help="In place of the runtime's image.")] = None,
    service_account: Annotated[str | None, Option(help="One that can read the storage.")] = None,
) -> None:
    """Print a KServe InferenceService."""
    service = Service(
        name=name,
        storage_uri=storage_uri,
        namespace=namespace,
        gpus=gpus,
        cpu=cpu,
        memory=memory,
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        protocol=protocol.value,
        mode=mode.value if mode else None,
        scale_on=scale_on.value if scale_on else None,
        scale_target=scale_target,
        prometheus_url=prometheus_url,
        canary_percent=canary_percent,
        image=image,
        service_account=service_account,
    )
    try:
        print(yaml.safe_dump(render(service), sort_keys=False, width=1000), end="")
    except ValueError as error:
        raise BadParameter(str(error)) from None
