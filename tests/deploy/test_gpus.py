"""A server that was promised GPUs does not start on the CPU."""

import os

import pytest

from support.packing import v2serve
from v2serve.server.models.machine import Machine
from v2serve.server.options import StartError
from v2serve.server.startup.gpus import require_gpus

OLD_DRIVER = Machine(4, 1 << 30, 0, "The NVIDIA driver on your system is too old")


@pytest.mark.parametrize(
    ("machine", "required", "in_service", "words"),
    [
        (OLD_DRIVER, 1, False, "too old"),
        (OLD_DRIVER, None, True, "too old"),
        (OLD_DRIVER, None, False, None),
        (OLD_DRIVER, 0, True, None),
        (Machine(4, 1 << 30, 0), None, True, None),
        (Machine(4, 1 << 30, 0), 1, True, "not given a GPU"),
        (Machine(4, 1 << 30, 1), 2, True, "can use 1"),
        (Machine(4, 1 << 30, 2), 2, True, None),
    ],
)
def test_too_few_usable_gpus_stop_the_start(machine, required, in_service, words, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if in_service:
        monkeypatch.setenv("INFERENCE_SERVICE_NAME", "embed")
    if words is None:
        assert require_gpus(machine, required) is None
    else:
        with pytest.raises(StartError, match=words):
            require_gpus(machine, required)


@pytest.mark.slow
def test_the_command_exits_with_the_cause(tmp_path):
    flags = ["--model-store", tmp_path, "--require-gpus=1", "--http-port=0", "--grpc-port=0", "--metrics-port=0"]
    done = v2serve("start", *flags, cwd=tmp_path, env={**os.environ, "CUDA_VISIBLE_DEVICES": "-1"})
    assert done.returncode == 1 and "can use 0: CUDA_VISIBLE_DEVICES is '-1'" in done.stderr
