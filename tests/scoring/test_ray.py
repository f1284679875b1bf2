"""`v2serve score --ray`. Everything that could start or join Ray runs where loopback is the only network."""

import sys
from pathlib import Path

import pytest

from devtools.ray_cluster import run_without_network
from support import ROOT
from support.scoring import DOUBLER, command, write_numbers

pytestmark = pytest.mark.slow


def test_on_a_cluster_of_two_nodes_one_of_which_dies(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    script = Path(__file__).with_name("on_two_nodes.py")
    done = run_without_network([sys.executable, "-P", str(script), str(tmp_path)], capture_output=True)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize(("address", "message"), [("local", "expected the HOST:PORT"), ("auto", "none is started")])
def test_ray_is_never_started(tmp_path, monkeypatch, address, message):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    arguments = [DOUBLER, write_numbers(tmp_path / "t.csv", [1]), "--out", tmp_path / "out", "--ray", address]
    done = run_without_network(command(*arguments), capture_output=True)
    assert done.returncode == 1 and message in done.stderr
