"""A model's file runs no code of its author's unless it is trusted. The code here only makes a folder."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._export.serde.schema import SCHEMA_VERSION
from torch._export.serde.serialize import serialize
from torch.export import Dim

from support.bodies import body, tensor
from support.packing import pack, v2serve
from support.servers import Server
from v2serve.archives.entry_module import write_entry
from v2serve.common.archive_info import ArchiveInfo
from v2serve.handlers.ready_made.module.handler import ModuleHandler
from v2serve.handlers.ready_made.weights_only import check_program
from v2serve.handlers.testing import Harness

RUN = "__import__('os').mkdir('ran')"
X = {"x": {"datatype": "FP32", "shape": [-1, 2]}}
GRAPH = "models/model.json"


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = torch.nn.Parameter(torch.full([2], 3.0)), torch.ones(2)

    def forward(self, x):
        return x * self.weight + self.shift


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Net().eval(), (torch.ones(2, 2),), dynamic_shapes=({0: Dim("rows")},))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m").mkdir()
    return tmp_path / "m"


def write(program, change, old=False):
    """Saves the program after `change` has edited its files."""
    if old:
        parts = serialize(program)
        files = {
            f"serialized_{name}.pt": getattr(parts, name) for name in ("state_dict", "constants", "example_inputs")
        }
        files["serialized_exported_program.json"] = parts.exported_program
        files["version"] = ".".join(map(str, SCHEMA_VERSION))
    else:
        torch.export.save(program, file := io.BytesIO())
        with zipfile.ZipFile(file) as archive:
            files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    change(files)
    with zipfile.ZipFile("m/model.pt2", "w") as archive:
        for name, contents in files.items():
            archive.writestr(name if old else f"model/{name}", contents)


def put(name, contents):
    return lambda files: files.update({name: contents})


def pickled(kind, path_name, contents):
    def change(files):
        config = json.loads(files[name := f"data/{kind}/model_{kind}_config.json"])
        next(iter(config["config"].values())).update(path_name=path_name, use_pickle=True)
        files.update({name: json.dumps(config), f"data/{kind}/{path_name}": contents})

    return change


def edit(field, value, name=GRAPH):
    """Sets each field of that name in the program's JSON."""

    def change(files):
        graph = json.loads(files[name], object_hook=lambda part: part | {field: value} if field in part else part)
        files[name] = json.dumps(graph)

    return change


def nesting(context):
    return json.dumps([1, {"type": "builtins.dict", "context": json.dumps(context), "children_spec": []}])


CHANGES = {
    "sample": put("data/sample_inputs/model.pt", saved(Marker())),
    "sample's key": put("data/sample_inputs/model.pt", saved((({f'"+{RUN}+"': torch.ones(2, 2)},), {}))),
    "whole weights": put("data/weights/model.pt", saved(Marker())),
    "whole constants": put("data/constants/model.pt", saved(Marker())),
    "weight": pickled("weights", "weight_9", saved(Marker())),
    "constant": pickled("constants", "tensor_9", saved(Marker())),
    "opaque object": pickled("constants", "opaque_obj_0", pickle.dumps(Marker())),
    "custom object": pickled("constants", "custom_obj_0", b""),
    "library": put("data/aotinductor/model/model.so", b""),
    "second program": lambda files: files.update(
        {"models/more.json": files[GRAPH], "data/sample_inputs/more.pt": saved(Marker())}
    ),
    "shape": edit("expr_str", RUN),
    "text in a shape": edit("expr_str", f"Max({RUN!r}, 1)"),
    "guard": edit("guards_code", [f"{RUN} is None"]),
    "guard through torch": edit("guards_code", ["torch.os.mkdir('ran')"]),
    "function": edit("target", "torch.os.mkdir"),
    "file operator": edit("target", "torch.ops.aten.from_file.default"),
    "argument's name": edit("forward_arg_names", [f"x={RUN}"]),
    "weight's name": edit("parameter_name", f'w"+str({RUN})+"'),
    "import": edit("out_spec", nesting([{"__enum__": True, "fqn": "this:s", "name": "a"}])),
    "input's key": edit("in_spec", nesting([f"'+{RUN}+'"])),
}
OLD_CHANGES = {
    **{name: put(f"serialized_{name}.pt", saved(Marker())) for name in ("state_dict", "constants", "example_inputs")},
    "state_dict.json": put("serialized_state_dict.json", saved(Marker())),
    "old shape": edit("expr_str", RUN, "serialized_exported_program.json"),
}


def answer(folder, **options):
    return Harness(ModuleHandler, folder, {"handler": options}).infer({"x": np.float32([[1, 2]])})["predictions"]


def assert_refused(folder, name, **options):
    with pytest.raises(ValueError, match=f"{name} cannot be loaded weights-only.*--trust-remote-code"):
        answer(folder, **options)
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", [*CHANGES, *OLD_CHANGES])
def test_a_program_that_would_run_code_is_refused(folder, program, name):
    write(program, (CHANGES | OLD_CHANGES)[name], old=name in OLD_CHANGES)
    assert_refused(folder, "model.pt2")


@pytest.mark.parametrize("old", [False, True])
def test_a_plain_program_loads_in_both_layouts(folder, program, old):
    write(program, lambda _: None, old)
    assert answer(folder).tolist() == [[4, 7]]


class Varied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleDict({"a-b": torch.nn.Conv1d(1, 1, 3, stride=2)})

    def forward(self, given, *, mode, scale):
        x = self.layers["a-b"](given["the x"][:, None])
        x = torch.nn.functional.interpolate(x, scale_factor=scale, mode=mode)[:, 0]
        with torch.no_grad():
            x = x + 1
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (given["the x"],))[:, : x.shape[1] // 2]
        return {"positive": x[(x > 0) & (x < 1)], "sum": torch.einsum("ab->a", x) * x.shape[1] ** 0.5}


def test_ordinary_shapes_guards_and_control_flow_need_no_trust(folder):
    arguments = ({"the x": torch.ones(3, 20)},), {"mode": "nearest", "scale": 1.5}
    shapes = {"given": {"the x": {0: Dim.AUTO, 1: Dim.AUTO}}, "mode": None, "scale": None}
    model = Varied().eval()
    torch.export.save(torch.export.export(model, *arguments, dynamic_shapes=shapes), folder / "model.pt2")
    check_program(folder / "model.pt2")
    assert torch.export.load(folder / "model.pt2")._guards_code


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".bin", ".ckpt"])
def test_a_pickled_module_needs_trust(folder, suffix):
    torch.save(model := torch.nn.Linear(2, 1), folder / f"w{suffix}")
    assert_refused(folder, f"w{suffix}", inputs=X)
    write_entry(folder, ArchiveInfo("module", trust_remote_code=True))
    np.testing.assert_allclose(answer(folder, inputs=X), model(torch.tensor([[1.0, 2]])).detach(), atol=1e-6)


class Writer(torch.nn.Module):
    def forward(self, x):
        torch.save(x, "ran")
        return x


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_that_writes_files_is_refused(folder):
    torch.jit.script(Writer()).save(folder / "w.pt")
    assert_refused(folder, "w.pt", inputs=X)


@pytest.mark.slow
def test_only_a_trusted_archive_runs_its_pickle_when_it_is_served(tmp_path, folder, program):
    class Sample:
        def __reduce__(self):
            return eval, (f"(__import__('os').makedirs({str(tmp_path / 'ran')!r}, exist_ok=True), ())[1]",)

    write(program, put("data/sample_inputs/model.pt", saved(Sample())))
    refused = v2serve("pack", "plain", "--model", folder, "--model-store", "store")
    assert refused.returncode and "model.pt2" in refused.stderr and "--trust-remote-code" in refused.stderr
    assert not Path("ran").exists()
    pack(tmp_path / "store", "unchecked", None, model=str(folder))
    flags = ("--model", folder, "--model-store", "store", "--no-load", "--trust-remote-code")
    assert v2serve("pack", "trusted", *flags).returncode == 0
    with Server(tmp_path / "store") as server:
        sent = body(tensor("x", np.float32([[1, 2]])))
        assert server.request("POST", "/v2/models/trusted/infer", sent).json["outputs"][0]["data"] == [4, 7]
        assert server.request("POST", "/v2/models/unchecked/infer", sent).status == 503
        assert "cannot be loaded weights-only" in server.log
    assert Path("ran").exists()
