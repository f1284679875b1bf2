import sys
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.export import Dim

from support.bodies import body, tensor
from support.packing import pack_by_command
from support.servers import Server
from v2serve.envelopes import V2Error
from v2serve.handlers.handler import overrides
from v2serve.handlers.ready_made.module.handler import ModuleHandler
from v2serve.handlers.ready_made.module.row_counts import accepted_rows
from v2serve.handlers.ready_made.prepack import prepack
from v2serve.handlers.testing import Harness

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self, width: int = 256):
        super().__init__()
        self.linear = torch.nn.Linear(256, width)

    def forward(self, x, shift):
        hidden = self.linear(x)
        return hidden - shift, hidden.argmax(-1)
"""
DECLARED = {"shift": {"datatype": "FP32", "shape": [-1, 1]}, "x": {"datatype": "FP32", "shape": [-1, 256]}}
ROWS = {0: Dim("rows")}


@pytest.fixture
def net(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)
    yield __import__("model").Net().eval()
    del sys.modules["model"]


def export(model, path, examples, shapes):
    torch.export.save(torch.export.export(model, examples, dynamic_shapes=shapes), path)


def load(folder, **options):
    return Harness(ModuleHandler, folder, {"handler": options})


def inputs(rows):
    generator = torch.Generator().manual_seed(rows)
    return {"shift": torch.rand(rows, 1, generator=generator), "x": torch.rand(rows, 256, generator=generator)}


def check(net, given, values, best):
    expected = net(**given)
    np.testing.assert_allclose(values, expected[0].detach(), atol=1e-5)
    assert best.tolist() == expected[1].tolist()


@pytest.mark.slow
def test_weights_with_a_model_file_that_imports_its_neighbour_on_a_server(net, tmp_path):
    (tmp_path / "wrapped.py").write_text("import model\nclass Wrapped(model.Net):\n    pass\n")
    torch.save(net.state_dict(), tmp_path / "net.pt")
    files = ("--model", tmp_path / "net.pt", "--model-file", tmp_path / "wrapped.py")
    settings = {"handler": {"inputs": DECLARED, "outputs": ["values", "best"]}}
    pack_by_command(tmp_path / "store", "net", "--handler", "module", *files, settings=settings)
    with Server(tmp_path / "store", workers=2) as server:
        for rows in (1, 3):
            answer = server.infer("net", body(*(tensor(*item) for item in inputs(rows).items())))
            check(net, inputs(rows), answer["values"], answer["best"])


@pytest.mark.slow
def test_an_exported_program_on_a_server(net, tmp_path):
    export(net, tmp_path / "net.pt2", (torch.rand(2, 256), torch.rand(2, 1)), (ROWS, ROWS))
    settings = {"maxBatchDelay": 20, "handler": {"outputs": ["values", "best"]}}
    pack_by_command(
        tmp_path / "store", "net", "--handler", "module", "--model", tmp_path / "net.pt2", settings=settings
    )
    with Server(tmp_path / "store") as server:
        metadata = server.get("/v2/models/net").json
        sent = [
            body(*(tensor(*item) for item in inputs(n).items()), outputs=["best", "values"][: 2 * (n % 2)])
            for n in range(1, 13)
        ]
        answers = server.share_forwards("net", [partial(server.infer, "net", one) for one in sent])
    assert [tuple(spec.values()) for spec in metadata["inputs"] + metadata["outputs"]] == [
        ("x", "FP32", [-1, 256]),
        ("shift", "FP32", [-1, 1]),
        ("values", "FP32", [-1, 256]),
        ("best", "INT64", [-1]),
    ]
    for n, answer in enumerate(answers, 1):
        check(net, inputs(n), answer["values"], answer["best"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["script", "safetensors", "state dict", "compiled"])
def test_the_other_forms_take_their_inputs_from_the_yaml_and_bind_by_name(net, tmp_path, form):
    if form == "script":
        torch.jit.script(net).save(tmp_path / "net.pt")
        (tmp_path / "model.py").unlink()
    elif form == "safetensors":
        safetensors.torch.save_model(net, tmp_path / "net.safetensors")
    else:
        torch.save(net.state_dict(), tmp_path / "net.pth")
    harness = load(tmp_path, inputs=DECLARED, compile=form == "compiled" and {"backend": "aot_eager"})
    assert {name: spec.shape for name, spec in harness.handler.outputs.items()} == {
        "output_0": [-1, 256],
        "output_1": [-1],
    }
    for n, result in enumerate(harness.infer_batch([{"inputs": inputs(n)} for n in (1, 2, 3)]), 1):
        check(net, inputs(n), *result.outputs.values())
    assert harness.forwards == [6]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: {"a": x, "b": x + 1}, {"a": [1], "b": [2]}), (lambda x: x + 1, {"predictions": [2]})],
)
def test_results_become_named_outputs(tmp_path, function, expected):
    export(Function(function), tmp_path / "f.pt2", (torch.rand(2),), (ROWS,))
    assert {name: value.tolist() for name, value in load(tmp_path).infer({"anything": [1]}).items()} == expected


def test_a_named_tuple_names_its_outputs(tmp_path):
    source = "import collections, torch\nclass M(torch.nn.Module):\n"
    source += "    def forward(self, x): return collections.namedtuple('P', 'low high')(x - 1, x + 1)\n"
    (tmp_path / "model.py").write_text(source)
    torch.save({}, tmp_path / "w.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        outputs = load(tmp_path, inputs={"v": {"datatype": "INT32", "shape": [-1]}}).infer({"v": [5]})
    del sys.modules["model"]
    assert {name: value.tolist() for name, value in outputs.items()} == {"low": [4], "high": [6]}


@pytest.mark.parametrize("keeps_its_example", [True, False])
def test_a_program_with_nested_and_constant_arguments(tmp_path, keeps_its_example):
    class Nested(torch.nn.Module):
        def forward(self, pair, scale, *, shift):
            total = (pair[0] - pair[1]) * scale + shift
            return {"total": total, "nothing": None, "first": pair[0], "again": total}

    rows = {0: torch.export.Dim("rows")}
    arguments, keywords = ([torch.ones(3, 2), torch.ones(3, 2)], 3), {"shift": torch.ones(3, 2)}
    program = torch.export.export(Nested(), arguments, keywords, dynamic_shapes=([rows, rows], None, rows))
    if not keeps_its_example:  # torch then checks the shapes in a hook
        program.example_inputs = None
    torch.export.save(program, tmp_path / "nested.pt2")
    harness = load(tmp_path)
    outputs = harness.infer({"shift": [[0.5, 0.5]], "pair_1": [[1.0, 2.0]], "pair_0": [[5.0, 4.0]]})
    expected = {"total": [[12.5, 6.5]], "first": [[5, 4]], "again": [[12.5, 6.5]]}
    assert {name: value.tolist() for name, value in outputs.items()} == expected
    assert not overrides(harness.handler, "prepare"), "a `prepare` would keep like requests off the fast path"


def test_a_program_with_a_fixed_first_axis_runs_each_request_alone(tmp_path):
    export(Function(lambda x: x - x.mean()), tmp_path / "f.pt2", (torch.rand(1, 2),), None)
    harness = load(tmp_path)
    results = harness.infer_batch([{"inputs": {"x": [[0, 2]]}}, {"inputs": {"x": [[0, 8]]}}])
    assert [result.outputs["predictions"].tolist() for result in results] == [[[-1, 1]], [[-4, 4]]]


def test_the_exports_ranges_bound_forwards_and_requests(tmp_path):
    shapes = ({0: Dim("rows", max=4), 1: Dim("length", min=3, max=8)},)
    export(Function(lambda x: x.sum(1)), tmp_path / "f.pt2", (torch.rand(2, 4),), shapes)
    harness = load(tmp_path)
    assert harness.infer({"x": np.ones((9, 3))})["predictions"].tolist() == [3] * 9
    assert harness.forwards == [4, 4, 1]
    with pytest.raises(V2Error, match="axis 1 from 3 to 8") as refusal:
        harness.infer({"x": np.ones((1, 9))})
    assert refusal.value.kind.http == 400


@pytest.mark.parametrize("layer", [torch.nn.BatchNorm1d(2), torch.nn.Dropout()], ids=["batch norm", "dropout"])
def test_a_program_exported_in_training_mode_is_refused(tmp_path, layer):
    export(layer, tmp_path / "f.pt2", (torch.rand(3, 2),), None)
    with pytest.raises(ValueError, match=r"\.eval\(\)"):
        load(tmp_path)


def test_what_is_missing_is_named(net, tmp_path):
    torch.save(net, tmp_path / "net.pt")
    with pytest.raises(ValueError, match="weights-only"):
        load(tmp_path, inputs=DECLARED)
    torch.save(net.state_dict(), tmp_path / "net.pt")
    with pytest.raises(ValueError, match="--config"):
        load(tmp_path)
    with pytest.raises(ValueError, match="forward takes"):
        load(tmp_path, inputs={"a": DECLARED["x"], "b": DECLARED["shift"]})
    with pytest.raises(ValueError, match="did you mean 'inputs'"):
        load(tmp_path, input=DECLARED)
    (tmp_path / "model.py").unlink()
    with pytest.raises(ValueError, match="--model-file"):
        load(tmp_path, inputs=DECLARED)


@pytest.mark.parametrize("exported", [False, True])
def test_prepacking_keeps_the_results(net, exported):
    given = inputs(5)
    expected = net(**given)[0].detach()
    model = torch.export.export(net, (given["x"], given["shift"])).module() if exported else net
    assert prepack(model) == torch.backends.mkldnn.is_available()
    with torch.inference_mode():
        torch.testing.assert_close(model(given["x"].T.contiguous().T, given["shift"])[0], expected)


class Squeezing(torch.nn.Module):
    def forward(self, x):
        return (x.sum(1, keepdim=True) * 2).squeeze()


class InPairs(torch.nn.Module):
    def forward(self, x):
        return (x.sum(1) * 2).reshape(-1, 2).flatten()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("batching", [{}, {"buckets": [1, 3, 64]}, {"max_rows": 5}], ids=str)
@pytest.mark.parametrize("form", ["from 4 to 8", "even", "squeezing"])
def test_a_model_that_takes_only_some_batch_sizes_answers_alone_and_in_any_batch(tmp_path, form, batching):
    settings = {"batching": batching, "handler": {"inputs": {"x": {"datatype": "FP32", "shape": [-1, 2]}}}}
    if form == "squeezing":
        torch.jit.script(Squeezing()).save(tmp_path / "model.pt")
    else:
        rows = torch.export.Dim("rows", min=4, max=8) if form != "even" else 2 * torch.export.Dim("pairs", min=2, max=6)
        module = InPairs() if form == "even" else Squeezing()
        torch.export.save(
            torch.export.export(module, (torch.ones(6, 2),), dynamic_shapes=[{0: rows}]), tmp_path / "m.pt2"
        )
    harness = Harness(ModuleHandler, tmp_path, settings)
    for counts in ([1], [1, 1, 1], [7], [13, 2], [3, 20, 1]):
        results = harness.infer_batch([{"inputs": {"x": np.full((n, 2), n, np.float32)}} for n in counts])
        assert [result.outputs["predictions"].tolist() for result in results] == [[4 * n] * n for n in counts]


def test_a_model_that_takes_one_row_only_is_not_tried_at_every_size():
    tried = []
    assert accepted_rows(lambda rows: tried.append(rows) or {"y": [0]}, 1, 512) == [1]
    assert tried == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("typed", "compiles"), [("false", False), ("off", False), (False, False), ("true", True)])
def test_compile_is_a_switch_however_it_is_typed(net, tmp_path, monkeypatch, typed, compiles):
    torch.save(net.state_dict(), tmp_path / "net.pt")
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda model: compiled.append(model) or model)
    load(tmp_path, inputs=DECLARED, compile=typed)
    assert len(compiled) == compiles
