"""`v2serve manifest`."""

import sys
from enum import StrEnum
from typing import Annotated

import yaml
from typer import Argument, BadParameter, Option

from .inference_service import GPU_NEEDS, MODE, Service, gpu_tag, render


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
    gpus: Annotated[int, Option(min=0, help="GPUs for each replica. Chooses the CUDA image.")] = 0,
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
    kserve_version: Annotated[
        str | None, Option(help="The cluster's, like 0.16.  [default: write what every version from 0.15 reads]")
    ] = None,
    api_key_secret: Annotated[
        str | None, Option(help="SECRET or SECRET:ENTRY, with clients' keys, one a line.  [default entry: api-keys]")
    ] = None,
    admin_key_secret: Annotated[
        str | None, Option(help="Likewise, for calls that load, unload or scale.  [default entry: admin-keys]")
    ] = None,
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
        kserve_version=kserve_version,
        api_key_secret=api_key_secret,
        admin_key_secret=admin_key_secret,
    )
    try:
        document = render(service)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    if gpus and (image is None or image.endswith(f":{gpu_tag()}")):
        print(f"note: the image tagged {gpu_tag()} must have been pushed. It has {GPU_NEEDS}.", file=sys.stderr)
    elif gpus:
        print(f"warning: {image} will use its GPU only if it was built with VARIANT=cuda.", file=sys.stderr)
    if kserve_version is None and MODE in document["metadata"].get("annotations", {}):
        problem = "KServe 0.16.0 creates a service with this name for its mode, but refuses to update it"
        print(f"note: {problem}. From 0.16 on, give --kserve-version.", file=sys.stderr)
    print(yaml.safe_dump(document, sort_keys=False, width=1000), end="")
