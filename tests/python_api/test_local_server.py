"""`v2serve.serve`: a real server, for a notebook or a test."""

import json
import subprocess
import sys
import urllib.request

import psutil
import pytest

import v2serve
from support import MODELS
from support.bodies import body, tensor
from support.servers import is_running, wait_until

pytestmark = pytest.mark.slow


def test_it_serves_on_loopback_and_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    with v2serve.serve(MODELS / "lab.py", config={"minWorkers": 1, "handler": {"factor": 5}}) as server:
        sent = json.dumps(body(tensor("x", [1, 2]))).encode()
        with urllib.request.urlopen(f"{server.url}/v2/models/{server.name}/infer", sent) as reply:
            assert json.load(reply)["outputs"][0]["data"] == [5, 10]
        started = set(psutil.Process().children(recursive=True)) - before
        listening = {link.laddr for process in started for link in process.connections() if link.status == "LISTEN"}
        assert {address.ip for address in listening} == {"127.0.0.1"}
        assert server.grpc_address in {f"127.0.0.1:{address.port}" for address in listening}
    wait_until(lambda: not any(map(is_running, started)), 10)


def test_a_failure_to_start_is_raised_with_its_cause():
    with pytest.raises(RuntimeError, match=r"absent\.py: no such file"):
        v2serve.serve("absent.py")


def test_it_ends_when_its_parent_is_killed():
    code = "import sys, v2serve; server = v2serve.serve(sys.argv[1], flags=['--workers=1']); print(flush=True); input()"
    command = [sys.executable, "-c", code, MODELS / "echo.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        started = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert started
    wait_until(lambda: not any(map(is_running, started)), 30)
