"""Starting, and how workers are set up."""

import itertools
import os
import re
import socket
import time
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch

from support.bodies import body, tensor
from support.packing import pack, v2serve
from support.servers import Server, free_ports, together, wait_until
from v2serve.envelopes import Tensor
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs.v2.rest import decode_reply
from v2serve.envelopes.messages import JSON_LENGTH_HEADER

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("role", ["http", "grpc", "metrics"])
def test_a_taken_port_is_one_clear_line(store, role):
    flags = [f"--{role}-port={port}" for role, port in zip(("http", "grpc", "metrics"), free_ports(3), strict=True)]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = v2serve("start", "--model-store", store, *flags, f"--{role}-port={port}")
    assert (done.returncode, done.stderr) == (
        1,
        f"error: port {port} is taken on 127.0.0.1: choose another with --{role}-port\n",
    )


def test_no_java_is_one_clear_line(store):
    flags = ["--engine=torchserve", "--http-port=0", "--grpc-port=0", "--metrics-port=0"]
    done = v2serve("start", "--model-store", store, *flags, env={"PATH": "/nonexistent"})
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1 and "needs Java 17" in done.stderr


def test_what_a_handler_keeps_is_never_overwritten_and_workers_draw_their_own_random_numbers(tmp_path):
    store = pack(tmp_path / "store", "keeper", "keeper.py").parent
    with Server(store, workers=2) as server:
        sent, firsts = defaultdict(list), {}

        def send_large(value):
            request = encode_request([Tensor("x", "UINT8", np.full(200_000, value, np.uint8))])
            answer = server.infer("keeper", *request)
            outputs, _ = decode_reply(answer.body, answer.headers[JSON_LENGTH_HEADER])
            return value, {name: output.data for name, output in outputs.items()}

        def enough():
            for value, answer in together([partial(send_large, next(values) % 256) for _ in range(2)]):
                sent[answer["pid"][0]].append(value)
                firsts[answer["pid"][0]] = tuple(answer["random"])
                kept[answer["pid"][0]] = max(kept[answer["pid"][0]], answer["kept"].tolist(), key=len)
            return len(sent) == 2 and min(map(len, sent.values())) > 6

        values, kept = itertools.count(), defaultdict(list)
        wait_until(enough)
    assert {pid: sorted(numbers) for pid, numbers in kept.items()} == {
        pid: sorted(numbers) for pid, numbers in sent.items()
    }
    assert len({number for numbers in firsts.values() for number in numbers}) == 6


def test_config_properties_chooses_the_models_and_their_settings(store, tmp_path):
    pack(store, "unlisted", "lab.py")
    snapshot = '{"models": {"renamed": {"1.0": {"marName": "lab.mar", \\\n'
    snapshot += '    "minWorkers": 2, "batchSize": 3, "maxBatchDelay": 20000}}}}'
    config = tmp_path / "config.properties"
    config.write_text(
        f"model_store {store}\nmax_request_size : 500\nnumber_of_netty_threads=4\nmodel_snapshot={snapshot}\n"
        "disable_token_authorization=true\n"
    )
    with Server(None, "--ts-config", config, workers=None) as server:
        assert "ignoring number_of_netty_threads" in server.log
        assert "2 on cpu" in server.log
        assert server.get("/models").json == {"models": [{"modelName": "renamed", "modelUrl": "lab.mar"}]}
        for call in ("POST /models?url=unlisted.mar", "PUT /models/renamed", "DELETE /models/renamed"):
            assert "--model-control" in server.request(*call.split()).json["message"]
        assert server.index()["unlisted"]["state"] == "UNAVAILABLE"

        def after(seconds):
            time.sleep(seconds)
            return server.infer("renamed", body(tensor("x", [1])))

        # The delay that the file asks for gathers them, and a full window ends it.
        answers = together([partial(after, seconds) for seconds in (0, 0.2, 0.4)])
        assert [answer.json["model_name"] for answer in answers] == ["renamed"] * 3
        assert [server.metric(f"forward_rows_{part}", model="renamed") for part in ("count", "sum")] == [1, 3]
        assert server.infer("renamed", b" " * 501).status == 413


def test_a_gpu_that_cannot_be_used_is_named_at_the_start_and_fails_a_model_that_needs_it(store, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0: played")
    (tmp_path / "nvidia-smi").chmod(0o755)
    pack(store, "needy", "lab.py", {"deviceType": "gpu"})
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}
    with Server(store, env=environment) as server:
        cause = re.search(r"THE GPU IS NOT USED: (.+)", server.log)[1]
        assert ("is a build for the CPU only" in cause) == (torch.version.cuda is None)
        assert f"GPU CANNOT BE USED, so models run on the CPU: {cause}" in server.log
        assert (
            server.index()["needy"]["reason"] == f"needy.mar has deviceType: gpu, but the GPU cannot be used: {cause}"
        )
        assert re.search(r"Workers +Precision +Feeders.*\nlab +1.0 +ready +1 on cpu +fp32 +0 ", server.log)


def test_the_banner_and_status_say_why_a_model_is_not_batched(tmp_path):
    (handler := tmp_path / "mixing.py").write_text(
        "from v2serve.handlers import Handler, Spec\n"
        "class Mixing(Handler):\n"
        "    inputs = {'x': Spec('FP32', [-1, 3])}\n"
        "    def forward(self, batch): return {'y': batch['x'] / batch['x'].abs().max()}\n"
    )
    with Server(pack(tmp_path / "store", "mixing", handler).parent) as server:
        reason = server.get("/v2serve/status").json["models"][0]["unbatched_reason"]
        assert "'y' differs" in reason
        for shown in (server.log, v2serve("status", "--seconds=0.1", f"--url=127.0.0.1:{server.http}").stdout):
            assert f"mixing 1.0 gets a forward for each request: {reason}" in shown
