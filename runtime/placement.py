"""The device that a handler runs on."""

import logging

import torch

from v2serve.batching.cuda import CudaTransfer
from v2serve.batching.transfer import Transfer
from v2serve.common.settings import word

logger = logging.getLogger("v2serve")


def transfer_for(gpu_id: int | None, device_type: object) -> Transfer:
    """`gpu_id` is the GPU that the server assigned, and `device_type` the YAML's."""
    if gpu_id is None:
        return Transfer(torch.device("cpu"))
    if torch.cuda.is_available():
        torch.cuda.set_device(gpu_id)
        return CudaTransfer(torch.device("cuda", gpu_id))
    problem = f"GPU {gpu_id} cannot be used: {why_no_gpu()}"
    if word(device_type) == "gpu":
        raise RuntimeError(f"the model has deviceType: gpu, but {problem}")
    logger.warning("RUNNING ON THE CPU, as %s", problem)
    return Transfer(torch.device("cpu"))


def gpu_bytes(gpu_id: int) -> dict[str, int] | None:
    """What this process's tensors and its allocator hold, and what all processes do."""
    try:
        free, total = torch.cuda.mem_get_info(gpu_id)
    except RuntimeError:  # the step loop reports a device that has failed
        return None
    allocated, reserved = torch.cuda.memory_allocated(gpu_id), torch.cuda.memory_reserved(gpu_id)
    return {"allocated": allocated, "reserved": reserved, "device_used": total - free, "device_total": total}


def why_no_gpu() -> str:
    """Returns an empty text if torch can compute on a GPU."""
    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} is a build for the CPU only: install one for CUDA"
    try:
        torch.cuda.init()  # it raises the driver's own reason, which is_available() does not tell
        torch.ones(1, device="cuda").add(1).item()  # a card may be too old or too new for this build
    except Exception as error:
        return " ".join(str(error).split())
    return ""


if __name__ == "__main__":  # the front asks this way, as it does not import torch
    reason = why_no_gpu()
    print(
        *(torch.cuda.get_device_properties(i).total_memory for i in range(0 if reason else torch.cuda.device_count()))
    )
    print(0 if reason else torch.cuda.device_count(), reason)
