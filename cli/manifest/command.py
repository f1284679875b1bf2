"""`v2serve manifest`."""

import sys
from collections.abc import Iterator

import yaml
from typer import BadParameter

from ..option_groups import option_group
from . import deployment, inference_service
from .options import Service, check
from .pod import GPU_NEEDS, Document, image_tag


class _Dumper(yaml.SafeDumper):
    """Writes a repeated value out again, as YAML's anchors would make the manifest hard to edit."""

    def ignore_aliases(self, data: object) -> bool:
        return True


@option_group("service", Service)
def manifest(service: Service) -> None:
    """Print a KServe InferenceService, or a Deployment that needs no KServe."""
    try:
        check(service)
        documents = deployment.render(service) if service.kind == "deployment" else [inference_service.render(service)]
    except ValueError as error:
        raise BadParameter(str(error)) from None
    for note in _notes(service, documents[0]):
        print(note, file=sys.stderr)
    print(yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000), end="")


def _notes(service: Service, document: Document) -> Iterator[str]:
    image, tag = service.image, image_tag(service)
    if service.gpus and (image is None or image.endswith(f":{tag}")):
        yield f"note: the image tagged {tag} must have been pushed. It has {GPU_NEEDS}."
    elif service.gpus:
        yield f"warning: {image} will start only if it was built with VARIANT=cuda."
    if service.kind == "deployment" and image is None:
        yield f"note: the nodes must already hold the image v2serve:{tag}. If it is in a registry, give --image."
    if service.scale_on == "queue" and service.namespace is None:
        yield "note: without --namespace, the requests of a service with this name in another namespace count too."
    if service.kserve_version is None and inference_service.MODE in document["metadata"].get("annotations", {}):
        problem = "KServe 0.16.0 creates a service with this name for its mode, but refuses to update it"
        yield f"note: {problem}. From 0.16 on, give --kserve-version."
