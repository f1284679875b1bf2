"""Stops a server that was promised GPUs and cannot use them. It would otherwise become ready on the CPU."""

import os

from v2serve.server.models.machine import Machine
from v2serve.server.options import StartError


def require_gpus(machine: Machine, required: int | None) -> None:
    """`required` is the flag --require-gpus."""
    if required is None:  # A service's pod sees a GPU because it asked for one, even if its manifest lacks the flag.
        required = 1 if machine.gpu_problem and "INFERENCE_SERVICE_NAME" in os.environ else 0
    if machine.gpus < required:
        raise StartError(
            f"this server needs {required} GPU(s) and can use {machine.gpus}: {_cause(machine)}. "
            "Mend that, or give --require-gpus=0 to run on what there is"
        )


def _cause(machine: Machine) -> str:
    if machine.gpu_problem:
        return machine.gpu_problem
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}"
    if machine.gpus:
        return "the driver shows no more"
    return "there is no /dev/nvidiactl, so the driver is not installed, or the container was not given a GPU"
