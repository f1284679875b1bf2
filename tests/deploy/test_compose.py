"""The Compose files. No container engine runs here."""

import json
import os
import shutil
import subprocess
from importlib.metadata import version

import pytest

from support import ROOT


@pytest.fixture
def compose():
    program = shutil.which("docker-compose", path=f"{os.environ.get('K8S_WORK')}/compose/bin:{os.environ['PATH']}")
    if not program:
        pytest.skip("needs docker-compose, as .ci/run installs it")

    def config(*overlays, **variables):
        names = ["compose.yaml", *(f"compose.{overlay}.yaml" for overlay in overlays)]
        command = [program, *(f"--file={ROOT / 'deploy' / name}" for name in names), "config", "--format=json"]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return config


@pytest.mark.parametrize("overlays", [[], ["gpu"], ["keys"], ["keys", "gpu"], ["gpu", "keys"]], ids=str)
def test_ports_leave_this_machine_only_with_keys(compose, overlays):
    done = compose(*overlays, API_KEY_FILE="/srv/keys")
    assert done.returncode == 0, done.stderr
    service = json.loads(done.stdout)["services"]["v2serve"]
    has_keys, has_gpu = "keys" in overlays, "gpu" in overlays
    open_ports = [port["target"] for port in service["ports"] if port.get("host_ip") != "127.0.0.1"]
    assert (len(service["ports"]), open_ports) == (3, [8080, 8081] if has_keys else [])
    assert ("--api-key-file=/run/secrets/api-keys" in service["command"]) == has_keys
    assert ("--refuse-web-pages" in service["command"]) != has_keys
    assert ("--require-gpus=1" in (service["entrypoint"] or [])) == has_gpu
    assert service["image"] == f"v2serve:{version('v2serve')}{'-cuda' if has_gpu else ''}"
    store = service["volumes"][0]
    assert (store["source"], store["read_only"]) == (str(ROOT / "model_store"), True)


def test_the_ports_are_not_opened_without_a_file_of_keys(compose):
    done = compose("keys")
    assert done.returncode and "name a file of API keys" in done.stderr
