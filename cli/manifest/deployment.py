"""Builds a plain Deployment, Service and autoscaler, for a cluster without KServe.

The pod is that of deploy/runtime/v2serve.yaml, and a test keeps the two alike.
"""

from .options import MAX_LABEL, Service, is_object_name
from .pod import PORTS, Document, additions, image_tag, resources, scale_target, unanswered_query, without_none

_STORE = "/mnt/models"
_STORE_MOUNT = {"name": "v2serve-models", "mountPath": _STORE}
_SCRATCH_MOUNT = {"name": "v2serve-scratch", "mountPath": "/tmp"}
_METRICS_PORT = 8082
_IMAGE_USER = 10001
# This is an ordinary image that downloads from buckets and URLs. It needs nothing else of KServe's.
_DOWNLOADER = "kserve/storage-initializer:v0.20.0"
_DOWNLOADED = ("s3", "gs", "https", "http")
_FLAGS = [
    f"--model-store={_STORE}",
    "--host=0.0.0.0",
    "--http-port=8080",
    "--grpc-port=8081",
    f"--metrics-port={_METRICS_PORT}",
    "--drain-delay=5",
]
_VARIABLES = [{"name": "TMPDIR", "value": "/tmp"}, {"name": "HOME", "value": "/tmp"}]
_AMOUNTS = {"cpu": "1", "memory": "2Gi"}
_LIVE, _READY = ({"path": f"/v2/health/{state}", "port": 8080} for state in ("live", "ready"))
_PROBES = {
    "startupProbe": {"httpGet": _LIVE, "periodSeconds": 2, "failureThreshold": 60},
    "livenessProbe": {"httpGet": _LIVE, "periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": 6},
    "readinessProbe": {"httpGet": _READY, "periodSeconds": 2, "timeoutSeconds": 2, "failureThreshold": 2},
}
_EVERY_CONTAINER = {
    "terminationMessagePolicy": "FallbackToLogsOnError",
    "securityContext": {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}
_SCRAPING = {"prometheus.io/scrape": "true", "prometheus.io/port": str(_METRICS_PORT), "prometheus.io/path": "/metrics"}


def render(service: Service) -> list[Document]:
    """Raises ValueError for options that only KServe can follow."""
    _refuse_what_needs_kserve(service)
    labels = {"app.kubernetes.io/name": "v2serve", "app.kubernetes.io/instance": service.name}
    metadata = without_none({"name": service.name, "namespace": service.namespace, "labels": labels})
    template = {"metadata": {"labels": labels, "annotations": _SCRAPING}, "spec": _pod(service)}
    ports = [
        {"name": name, "port": port["containerPort"], "appProtocol": "http" if name == "rest" else "kubernetes.io/h2c"}
        for name, port in PORTS.items()
        if service.protocol in (name, "both")
    ]
    specs = [
        # The Deployment names no count of replicas, so that applying it again does not undo the autoscaler's.
        ("apps/v1", "Deployment", {"selector": {"matchLabels": labels}, "template": template}),
        ("v1", "Service", {"selector": labels, "ports": ports}),
        _autoscaler(service),
    ]
    return [{"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec} for api, kind, spec in specs]


def _refuse_what_needs_kserve(service: Service) -> None:
    refused = [
        (service.mode is not None, "--mode", "leave it out"),
        (service.kserve_version is not None, "--kserve-version", "leave it out"),
        (service.canary_percent is not None, "--canary-percent", "make a second Deployment, and split at the ingress"),
        (service.min_replicas == 0, "--min-replicas 0", "keep one replica, as nothing would wake the first"),
        (service.scale_on in ("concurrency", "rps"), f"--scale-on {service.scale_on}", "scale on queue or cpu"),
    ]
    for is_given, option, cure in refused:
        if is_given:
            raise ValueError(f"{option} needs KServe, and not --kind deployment: {cure}")


def _pod(service: Service) -> Document:
    arguments, mounts, volumes = additions(service)
    amounts = _AMOUNTS | resources(service)
    image = service.image or f"v2serve:{image_tag(service)}"
    scheme, _, place = service.storage_uri.partition("://")
    store_mount: Document = {**_STORE_MOUNT, "readOnly": True}
    if service.storage_secret is not None:
        if scheme in ("pvc", "oci"):
            raise ValueError(f"--storage-secret does nothing for {scheme}://, as Kubernetes itself reads that")
        if not is_object_name(service.storage_secret):
            raise ValueError("--storage-secret: expected a Secret's name, of lower-case letters, digits and dashes")
    if scheme == "pvc":
        claim, _, path = place.partition("/")
        store_mount["subPath"] = path.strip("/") or None
        store, downloads = {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}, None
    else:
        store, downloads = {"emptyDir": {}}, [_download(service, image)]
    server = {
        "name": "v2serve",
        "image": image,
        "command": ["v2serve", "start"],
        "args": [*_FLAGS, *arguments],
        # A plain Hugging Face folder takes its name from this variable.
        "env": [*_VARIABLES, {"name": "INFERENCE_SERVICE_NAME", "value": service.name}],
        "ports": [*PORTS.values(), {"name": "metrics", "containerPort": _METRICS_PORT, "protocol": "TCP"}],
        **_PROBES,
        **_EVERY_CONTAINER,
        "resources": {"requests": amounts, "limits": amounts},
        "volumeMounts": [_SCRATCH_MOUNT, without_none(store_mount), *mounts],
    }
    pod = {
        "serviceAccountName": service.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "initContainers": downloads,
        "containers": [server],
        "volumes": [
            {"name": _SCRATCH_MOUNT["name"], "emptyDir": {}},
            {"name": _STORE_MOUNT["name"], **store},
            *volumes,
        ],
    }
    return without_none(pod)


def _download(service: Service, server_image: str) -> Document:
    """Returns the init container that fills the store."""
    scheme, _, place = service.storage_uri.partition("://")
    uri = service.storage_uri.replace("$", "$$")  # Kubernetes would expand $(NAME) in an argument.
    container: Document = {"name": "download", "env": _VARIABLES}
    if scheme == "hf":  # Our download takes the weights only once. The store links into its cache.
        container["env"] = [*_VARIABLES, {"name": "HF_HOME", "value": f"{_STORE}/.cache"}]
        container |= {"image": server_image, "command": ["v2serve", "download", uri, _STORE]}
    elif scheme == "oci":  # As for KServe, the image holds the models in /models.
        container |= {"image": place, "command": ["cp", "-R", "/models/.", _STORE]}
    elif scheme in _DOWNLOADED:
        container |= {"image": _DOWNLOADER, "args": [uri, _STORE]}
    else:
        raise ValueError(f"{scheme}:// needs KServe: a Deployment reads pvc, hf, oci, {', '.join(_DOWNLOADED)}")
    if service.storage_secret:
        container["envFrom"] = [{"secretRef": {"name": service.storage_secret}}]
    container |= _EVERY_CONTAINER
    # The server's user must own the files, and a model's image usually names no user.
    container["securityContext"] = {**container["securityContext"], "runAsUser": _IMAGE_USER}
    container["resources"] = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": _AMOUNTS}
    container["volumeMounts"] = [_SCRATCH_MOUNT, _STORE_MOUNT]
    return container


def _autoscaler(service: Service) -> tuple[str, str, Document]:
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": service.name}
    fewest, most = service.min_replicas, service.max_replicas or service.min_replicas
    if service.scale_on == "queue":
        query = unanswered_query(service.name, service.namespace)
        source = {"serverAddress": service.prometheus_url, "query": query, "threshold": str(scale_target(service))}
        triggers = [{"type": "prometheus", "metadata": source}]
        spec = {"scaleTargetRef": target, "minReplicaCount": fewest, "maxReplicaCount": most, "triggers": triggers}
        if len(f"keda-hpa-{service.name}") > MAX_LABEL:
            raise ValueError(f"name {service.name!r} is too long: KEDA puts keda-hpa- before it, and 63 is the limit")
        return "keda.sh/v1alpha1", "ScaledObject", spec
    usage = {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": scale_target(service)}}
    metrics = [{"type": "Resource", "resource": usage}]
    spec = {"scaleTargetRef": target, "minReplicas": fewest, "maxReplicas": most, "metrics": metrics}
    return "autoscaling/v2", "HorizontalPodAutoscaler", spec
