"""The parameters that Triton's clients add to a request: each either acts, or is refused by name."""

from collections.abc import Container

from .classification import class_count
from .errors import InvalidRequest, show
from .messages import ModelInfo, Request

SCHEDULED_CODECS = ("rest", "rest_stream", "generate", "generate_stream", "grpc", "grpc_stream")
_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")


def refuse_shared_memory(role: str, name: str, parameters: Container[str]) -> None:
    if "shared_memory_region" in parameters:
        problem = "Triton's shared memory extension is not supported: send tensors as binary data"
        raise InvalidRequest(f"{role} {show(name)} has a shared_memory_region, but {problem}")


def take_extensions(request: Request, codec: str, info: ModelInfo) -> None:
    """Runs before the model does. A parameter that the handler declares is left for the handler."""
    for name, parameters in request.outputs.items():
        if "classification" in parameters or "shared_memory_region" in parameters:
            refuse_shared_memory("output", name, parameters)
            class_count(name, parameters)
    if not (info.scheduling or "sequence_id" in request.parameters):
        return
    if not info.is_declared:  # a bare envelope's function reads what it likes
        return
    declared = info.parameters
    if request.parameters.get("sequence_id") not in (None, 0, "", "0") and "sequence_id" not in declared:
        raise InvalidRequest(
            f"{', '.join(_SEQUENCE)}: Triton's sequence extension is not supported, and no request is kept with "
            "another; a handler that reads sequence_id itself declares it in its params"
        )
    if codec in SCHEDULED_CODECS:
        for name in info.scheduling:
            if name not in declared:
                request.parameters.pop(name, None)  # the queue has acted on it
