"""`v2serve manifest`."""

import sys

import yaml
from typer import BadParameter

from .inference_service import GPU_NEEDS, MODE, Service, gpu_tag, render
from .option_groups import option_group


@option_group("service", Service)
def manifest(service: Service) -> None:
    """Print a KServe InferenceService."""
    try:
        document = render(service)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    image = service.image
    if service.gpus and (image is None or image.endswith(f":{gpu_tag()}")):
        print(f"note: the image tagged {gpu_tag()} must have been pushed. It has {GPU_NEEDS}.", file=sys.stderr)
    elif service.gpus:
        print(f"warning: {image} will use its GPU only if it was built with VARIANT=cuda.", file=sys.stderr)
    if service.kserve_version is None and MODE in document["metadata"].get("annotations", {}):
        problem = "KServe 0.16.0 creates a service with this name for its mode, but refuses to update it"
        print(f"note: {problem}. From 0.16 on, give --kserve-version.", file=sys.stderr)
    print(yaml.safe_dump(document, sort_keys=False, width=1000), end="")
