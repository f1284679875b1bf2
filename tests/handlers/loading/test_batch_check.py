"""The handler's half of the promise: the check of it, and how a handler's mistakes are reported."""

import io
import json
import re
import traceback

import numpy as np
import pytest
import torch

from support.bodies import body, tensor
from support.packing import v2serve
from support.torchserve_worker import Loaded
from v2serve.envelopes import Tensor, V2Error
from v2serve.envelopes.client import encode_request
from v2serve.handlers import Handler, Param, Ragged, Spec
from v2serve.handlers.testing import Harness


def handler(forward, inputs=None, **more):
    def prepare(self, request):
        return {"x": Ragged([[float(len(word) + word[0]) for word in text.split()] for text in request["text"]])}

    attributes = {"inputs": inputs} if inputs else {"inputs": {"text": Spec("BYTES", [-1])}, "prepare": prepare}
    return type("Mine", (Handler,), {"forward": lambda self, batch: {"y": forward(batch)}, **attributes, **more})


def npy():
    np.save(file := io.BytesIO(), np.zeros(2))
    return file.getvalue()


DENSE = {"x": Spec("FP32", [-1, 4])}
SOUND = {
    "masked": handler(lambda b: (b["x"] * b.mask("x")).sum(1) / b.mask("x").sum(1)),
    "unpadded": handler(lambda b: b.unpad("x", b["x"].cumsum(1))),
    "rounding": handler(lambda b: (b["x"] + 1e3 * len(b["x"])).double().sum(1) - 4e3 * len(b["x"]), DENSE),
    "rounding in json": handler(lambda b: [{"s": 1 + 1e-6 * b.rows}] * b.rows, DENSE),
    "bounded ids": handler(
        lambda b: torch.arange(3)[b["x"]].sum(1), {"x": Spec("INT64", [-1, -1], minimum=1, maximum=2)}
    ),
    "negative": handler(lambda b: (-b["x"]).log(), {"x": Spec("FP32", [-1], maximum=-1)}),
    "a file": handler(
        lambda b: [np.load(io.BytesIO(each)).sum() for each in b["x"]],
        {"x": Spec("BYTES", [-1])},
        example={"x": [npy()]},
    ),
    "one at a time": handler(lambda b: b["x"].mean(0), DENSE, batched=False),
    "pixels that rounding tips": handler(
        lambda b: (torch.arange(1000) + (torch.arange(1000) == 7) * (b.rows > 9)).repeat(b.rows, 1), DENSE
    ),
    "side effects": handler(lambda b: 1 / 0, DENSE, retry=False),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_handler_gets_no_warning(name):
    assert Harness(SOUND[name]).check_batching() == []


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (handler(lambda b: b["x"].mean(1)), "output 'y' differs alone and in a batch, by up to 9\\d.* batch.mask"),
        (handler(lambda b: b["x"] * 2), "as float32 \\[\\d, \\d+\\] and float32 \\[\\d, 21\\].* batch.unpad"),
        (handler(lambda b: b["x"].softmax(0), DENSE), "differs alone and in a batch.* first axis"),
        (handler(lambda b: b["x"].sum(1) - b["x"].sum(1).mean()), "differs alone and in a batch.* first axis"),
        (handler(lambda b: [str(b.rows)] * b.rows, DENSE), "in a batch, as '\\d' and '14'"),
        (handler(lambda b: b["x"] / (255 if b["x"].max() > 1 else 1), DENSE), "differs alone and in a batch"),
        (handler(lambda b: b["x"] - b["x"].min().clamp(max=0), DENSE), "differs alone and in a batch"),
        (handler(lambda b: torch.rand(b.rows), DENSE), "changes from one run of a request to the next.* random"),
        (handler(lambda b: b["x"] @ torch.ones(7), {"x": Spec("FP32", [-1, 5])}), "give the handler an `example`"),
    ],
    ids=["mean", "uncut", "softmax", "centred", "text", "by range", "by sign", "random", "fails"],
)
def test_a_broken_promise_is_named_with_its_size_and_likely_cause(kind, words):
    (warning,) = Harness(kind).check_batching()
    assert re.search(words, warning), warning


def test_the_check_varies_an_example_and_takes_the_users_own_requests():
    def first_temperature(batch):
        assert (batch["x"] > 10).all()
        return batch["x"] / batch.column("t")[0]

    params, example = {"t": Param(1.0, per_row=True)}, {"x": [[100.0] * 4]}
    harness = Harness(handler(first_temperature, DENSE, params=params, example=example))
    assert harness.check_batching() == []
    (warning,) = harness.check_batching([{"inputs": example, "parameters": {"t": t}} for t in (1, 2)])
    assert "by up to 50" in warning and "one request that is used for all" in warning


@pytest.mark.parametrize("hook", ["prepare", "forward", "finish"])
def test_the_harness_chains_the_real_exception_and_names_its_hook(hook):
    def mistaken(self, *_):
        return {}["key"]

    with pytest.raises(V2Error, match=f"KeyError in {hook}: 'key'") as raised:
        Harness(type("Mine", (handler(lambda b: b["x"], DENSE),), {hook: mistaken})).infer({"x": np.ones((1, 4))})
    assert traceback.extract_tb(raised.value.__cause__.__traceback__)[-1].name == "mistaken"


@pytest.mark.parametrize(
    ("prepared", "inputs", "words"),
    [
        ([1, 2, 3], ["a"], "^prepare returned 3 rows for a request of 1"),
        ([[1], [2, 3]], ["a", "b"], "^prepare's 'x': its rows differ in shape"),
        ([1], [["a"], ["b", "c"]], "^input 'text': its rows differ in shape"),
    ],
)
def test_a_mistake_before_forward_is_not_blamed_on_the_output(prepared, inputs, words):
    with pytest.raises(V2Error, match=words):
        Harness(handler(lambda b: b["x"].sum()[None], prepare=lambda *_: {"x": prepared})).infer({"text": inputs})


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("made", [False, True])
def test_finish_may_return_an_input_as_it_came_or_a_tensor_of_its_own(binary, made):
    def finish(self, request, outputs):
        return {"x": Tensor("x", "FP32", request["x"].astype(float)) if made else request.inputs["x"]}

    sent = Tensor("x", "FP32", np.ones((1, 4), np.float32), {"unit": "m"})
    encoded, headers = encode_request([sent], {"binary_data_output": binary})
    (answer,) = Loaded(handler(lambda b: b["x"], DENSE, finish=finish))(encoded, headers=[headers])
    parameters = ({} if made else {"unit": "m"}) | ({"binary_data_size": 16} if binary else {})
    assert (answer.outputs["x"].get("parameters", {}), "data" in answer.outputs["x"]) == (parameters, not binary)


@pytest.mark.parametrize("form", [list, Ragged])
def test_a_rows_dtype_is_not_its_neighbours(form):
    rows = {1: torch.tensor([16777216, 16777217]), 2: torch.tensor([]), 3: torch.tensor([True]), 4: [0.5]}
    model = Loaded(handler(lambda b: form([rows[n] for n in b["x"].tolist()]), {"x": Spec("INT64", [-1])}))
    sent = [body(tensor("x", [n])) for n in rows]
    answers = model(*sent)
    assert [answer.body for answer in answers] == [model(each)[0].body for each in sent]
    assert (answers[0].outputs["y"]["datatype"], answers[0]["y"].tolist()) == ("INT64", [[16777216, 16777217]])


@pytest.mark.parametrize(
    ("param", "given", "expected"),
    [
        (Param([0.5, 1]), [1, "2.5"], (1.0, 2.5)),
        (Param([1, 2]), "[3.0, 4]", (3, 4)),
        (Param([], type=list[float]), 3, (3.0,)),
        (Param(None, type=list[int]), None, None),
        (Param({"a": 1}), None, {"a": 1}),
        (Param({}), '{"a": [1, null]}', {"a": [1, None]}),
        (Param([1]), [1.5], "a list of whole numbers"),
        (Param([1.0]), [[1.0]], "a list of finite numbers"),
        (Param([1.0], maximum=2), [1, 3], "at most 2"),
        (Param({}), [1], "an object"),
    ],
)
def test_a_param_may_be_a_list_of_numbers_or_a_dict(param, given, expected):
    model = Loaded(handler(lambda b: [repr(b.params["p"])] * b.rows, DENSE, params={"p": param}))
    (answer,) = model(body(tensor("x", [[1] * 4]), p=given))
    assert expected in answer.error if isinstance(expected, str) else answer["y"].tolist() == [repr(expected)]


@pytest.mark.parametrize("per_row", [False, True])
def test_dicts_that_python_calls_equal_stay_each_requests_own(per_row):
    def forward(batch):
        values = list(batch.column("p")) if per_row else [batch.params["p"]] * batch.rows
        shown = [json.dumps(value) for value in values]
        values[0]["spoilt"] = True
        return shown

    model = Loaded(handler(forward, DENSE, params={"p": Param({}, per_row=per_row)}))
    given = [None, {"a": 1}, {"a": True}, {"a": 1.0}]
    for _ in range(2):
        answers = model(*(body(tensor("x", [[1] * 4]), p=each) for each in given))
        assert [answer["y"].item() for answer in answers] == [json.dumps(each or {}) for each in given]


SOURCE = """import os, torch
from v2serve.handlers import Handler, Ragged, Spec
class Mine(Handler):
    inputs = {{"x": Spec("FP32", {shape})}}
    def forward(self, batch):
        {forward}
"""
RAGGED = '\n    def prepare(self, request): return {"x": Ragged(request["x"])}'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "forward", "status", "words"),
    [
        (
            [-1, -1],
            'return batch["x"].mean(1)' + RAGGED,
            0,
            "warning: the model gets a forward for each request, as output 'predictions' differs alone and in a batch",
        ),
        ([-1, -1], 'return batch["xx"]' + RAGGED, 1, "Traceback .*\n.*mine.py\", line 6.*'xx' is not in the batch"),
        ([-1, -1], 'raise OSError("always")', 0, "OSError: always.*Give the handler an `example`"),
        ([-1, 4], 'return torch.linalg.cholesky(batch["x"][:1].view(2, 2))', 0, "Give the handler an `example`"),
        ([-1, 4], 'return batch["x"] @ torch.ones(5, 1)', 1, "Traceback .*cannot be multiplied"),
        ([-1, -1], 'return batch["x"] @ torch.ones(50, 1)', 0, "Give the handler an `example`"),
        ([-1], 'return batch["x"] if batch.rows < 3 else os._exit(1)', 0, "were not compared, as a made-up request"),
        ([-1, 4], 'return batch["x"].sum(1)', 0, r"\A\Z"),
    ],
    ids=["padding", "name", "always", "values", "shape", "input's fault", "dies", "sound"],
)
def test_pack_warns_or_refuses(tmp_path, shape, forward, status, words):
    (tmp_path / "mine.py").write_text(SOURCE.format(shape=shape, forward=forward))
    done = v2serve("pack", "mine", "--handler", "mine.py", cwd=tmp_path)
    assert (done.returncode, len(list(tmp_path.rglob("*.mar")))) == (status, 1 - status), done.stderr
    assert re.search(words, done.stderr, re.DOTALL), done.stderr
