"""The parameters that Triton's clients add to a request: each either acts, or is refused by name."""

from collections.abc import Container

from .classification import class_count
from .errors import InvalidRequest, show
from .messages import ModelInfo, Request
from .sessions import NO_ID

SCHEDULED_CODECS = ("rest", "rest_stream", "call_stream", "generate", "generate_stream", "grpc", "grpc_stream")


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
    if not info.sessions and request.parameters.get("sequence_id") not in NO_ID and "sequence_id" not in declared:
        raise no_sessions(info.is_stock)
    if codec in SCHEDULED_CODECS:
        for name in info.scheduling:
            if name not in declared:
                request.parameters.pop(name, None)  # the queue has acted on it


def hides_session_id(info: ModelInfo) -> bool:
    """Whether a codec may leave the id out of a request's layout, so that all sessions' requests share one."""
    return not info.is_stock and "sequence_id" not in info.parameters


def no_sessions(is_stock: bool) -> InvalidRequest:
    cure = "sequenceBatching: true in its YAML" if is_stock else "`sessions = True` in its handler"
    return InvalidRequest(f"sequence_id: this model keeps no sessions. To keep state between requests it needs {cure}")
