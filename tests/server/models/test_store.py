"""One server on a store with a bit of everything, on a machine with no compiler."""

import os

import pytest
import torch

from support.bodies import body, tensor
from support.packing import archive_for_torchserve, pack
from support.servers import Server

pytestmark = pytest.mark.slow

FORMATS = ["tgz", "no-archive", "zip-store"]
SAYS_ITS_FILE = """
def handle(data, context):
    with open(context.system_properties["model_dir"] + "/word.txt") as file:
        return data and [file.read()] * len(data)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    store = folder / "store"
    (folder / "says.py").write_text(SAYS_ITS_FILE)
    for form in FORMATS:  # as three versions of one model
        (folder / "word.txt").write_text(form)
        options = {"archive_format": form, "extra_files": str(folder / "word.txt")}
        archive_for_torchserve(store, "says", folder / "says.py", version=str(FORMATS.index(form) + 1), **options)
    (store / "flow.war").touch()
    for version, factor in (("1.0", 1), ("2.0", 2)):
        (folder / "times.py").write_text(f"def handle(data, context):\n    return data and [{factor}] * len(data)\n")
        pack(store, "times", folder / "times.py", version=version)
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), folder / "net.pt2")
    pack(store, "compiled", "module", {"handler": {"compile": True}}, model=str(folder / "net.pt2"))
    with Server(store, env=os.environ | {"CXX": "no-such-compiler", "CUDA_VISIBLE_DEVICES": ""}) as running:
        yield running


def predict(server, path):
    return server.request("POST", f"/predictions/{path}", b"x").body.decode()


def test_each_format_of_the_archiver_is_served(server):
    assert [predict(server, f"says/{version}") for version in "123"] == FORMATS


def test_what_is_skipped_is_named(server):
    assert "skipping store/flow.war (as on TorchServe, a workflow is served once it is registered" in server.log


def test_both_packed_versions_serve_and_the_higher_is_the_default(server):
    assert [predict(server, path) for path in ("times/1.0", "times/2.0", "times")] == ["1", "2", "2"]


def test_compile_with_no_compiler_fails_to_load_with_the_cause(server):
    row = server.index()["compiled"]
    assert row["state"] == "UNAVAILABLE" and "C++ compiler" in row["reason"] and "no-such-compiler" in row["reason"]
    assert server.infer("compiled", body(tensor("input", [1.0], "FP32"))).status == 503
    assert server.get("/v2/health/ready").status == 503
