"""The scripts that CI does not time still work, and check their own answers."""

import os
import re
import socket
import subprocess
import sys

import pytest

from benchmarks import load, workloads
from devtools.ports import free_ports
from support import ROOT
from support.packing import pack
from support.servers import Server

pytestmark = pytest.mark.slow


def test_a_port_given_out_is_not_given_again_or_to_a_connection():
    given = [port for _ in range(100) for port in free_ports(5)]
    assert len(set(given)) == 500
    for _ in range(500):
        with socket.create_server(("127.0.0.1", 0)) as chosen_by_the_kernel:
            assert chosen_by_the_kernel.getsockname()[1] not in given


def test_the_gpu_check_in_its_small_mode():
    environment = {**os.environ, "MAKEFLAGS": ""}
    done = subprocess.run(
        ["make", "gpu-check", "ARGS=--small"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"^\| (ResNet-50|BERT-base), \w+ \| [1-9]", done.stdout, re.MULTILINE)) == 3
    assert done.stdout.count("of the answer in a batch") == 3
    assert re.search(r"Llama 1B, 64 greedy streams: [1-9]", done.stdout)
    assert "An index out of range: a 500" in done.stdout and "Out of memory: " in done.stdout


def test_the_checking_client_sends_all_and_goes_on_for_its_time(tmp_path):
    (row,) = workloads.rows("mlp")
    bad = workloads.encode(row, "json")  # this model has no input of that name
    good = workloads.Message(bad.body.replace(b'"x"', b'"in_FP32"'), bad.headers)
    with Server(pack(tmp_path / "store", "model", "echo.py").parent) as server:
        counted, _ = load.by_asyncio(server.http, "json", [good, bad, good], [row] * 3, 2)
        timed, _ = load.by_asyncio(server.http, "json", [good], [row], 2, seconds=1)
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            load.by_asyncio(server.http, "json", [good], [row + 1], 2)
    assert (counted.answered, counted.errors) == (2, 1)
    assert (timed.answered > 1, timed.seconds > 0.99, timed.errors) == (True, True, 0)


def test_a_short_soak():
    command = [sys.executable, "-m", "benchmarks.soak", "--requests=8000", "--feeders=2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "wrong or unanswered: 0" in done.stdout and "'die'" in done.stdout
