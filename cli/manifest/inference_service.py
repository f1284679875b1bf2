"""Builds an InferenceService for the v2serve runtime. What Kubernetes or KServe would refuse later is refused here."""

import re

from .options import MAX_LABEL, Service
from .pod import PORTS, Document, additions, image_tag, resources, scale_target, unanswered_query, without_none

MODE = "serving.kserve.io/deploymentMode"
# KServe reads a name that it does not know as the cluster's default mode. 0.15 knows only these.
_OLD_MODES = {"standard": "RawDeployment", "knative": "Serverless"}
_OLDEST_KSERVE, _RENAMED_IN = (0, 15), (0, 16)


def render(service: Service) -> Document:
    """Raises ValueError for options that cannot work."""
    host = f"{service.name}-predictor-{service.namespace or 'default'}"
    if len(host) > MAX_LABEL:
        raise ValueError(
            f"name {service.name!r} is too long: KServe makes the host {host!r} of it, and 63 characters is the limit"
        )
    if service.storage_secret is not None:
        raise ValueError("--storage-secret is for --kind deployment: KServe reads the Secrets of --service-account")
    mode = _mode(service)
    has_new_names = _kserve_version(service.kserve_version) >= _RENAMED_IN
    annotations = {}
    if mode:
        annotations[MODE] = mode.capitalize() if has_new_names else _OLD_MODES[mode]
    if service.scale_on == "queue":
        annotations["serving.kserve.io/autoscalerClass"] = "keda"
    elif service.scale_on == "cpu" and mode == "knative":
        annotations["autoscaling.knative.dev/class"] = "hpa.autoscaling.knative.dev"
    arguments, mounts, volumes = additions(service)
    amounts = resources(service)
    model = {
        "modelFormat": {"name": "v2serve"},
        "runtime": "v2serve",
        "protocolVersion": "grpc-v2" if service.protocol == "grpc" else "v2",
        "storageUri": service.storage_uri,
        "image": service.image,
        # This replaces the tag of the runtime's image. KServe picks a GPU image only for its built-in runtimes.
        "runtimeVersion": image_tag(service) if service.gpus and not service.image else None,
        "args": arguments or None,
        "volumeMounts": mounts or None,
        "ports": {"grpc": [PORTS["grpc"]], "both": list(PORTS.values())}.get(service.protocol),
        "resources": {"requests": amounts, "limits": amounts} if amounts else None,
    }
    predictor = {
        "serviceAccountName": service.service_account,
        **_scaling(service),
        "canaryTrafficPercent": service.canary_percent,
        "model": without_none(model),
        "volumes": volumes or None,
    }
    metadata = {"name": service.name, "namespace": service.namespace, "annotations": annotations or None}
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": without_none(metadata),
        "spec": {"predictor": without_none(predictor)},
    }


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


def _scaling(service: Service) -> Document:
    replicas = {"minReplicas": service.min_replicas, "maxReplicas": service.max_replicas}
    if service.scale_on is None:
        return replicas
    if service.scale_on != "queue":
        return {**replicas, "scaleMetric": service.scale_on.value, "scaleTarget": scale_target(service)}
    metric = {
        "backend": "prometheus",
        "serverAddress": service.prometheus_url,
        "query": unanswered_query(f"{service.name}-predictor", service.namespace),
    }
    # KServe hands KEDA only the value, which KEDA takes as the target for each replica.
    external = {"metric": metric, "target": {"type": "Value", "value": str(scale_target(service))}}
    return {**replicas, "autoScaling": {"metrics": [{"type": "External", "external": external}]}}
