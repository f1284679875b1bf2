import base64
import gc
import logging
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from support.bodies import body, tensor
from support.torchserve_worker import Loaded, make_context, run_batch
from v2serve.envelopes import V2Error
from v2serve.envelopes.isolation import MAX_BISECTIONS
from v2serve.handlers import Handler, InvalidRequest, Param, Ragged, Spec
from v2serve.handlers.testing import Harness


class Double(Handler):
    inputs = {"x": Spec("FP32", [-1, 2])}
    outputs = {"y": Spec("FP32", [-1, 2])}

    def load(self):
        self.seen = []

    def forward(self, batch):
        assert torch.is_inference_mode_enabled()
        self.seen.append(batch["x"].clone())
        if (batch["x"] == 13).any():
            raise ValueError("unlucky")
        return {"y": batch["x"] * 2}


def variant(base=Double, **attributes):
    return type("Variant", (base,), attributes)


def rows(value, count=1, **more):
    return body(tensor("x", np.full((count, 2), value, np.float32)), **more)


def sizes(model):
    return [len(seen) for seen in model.handler.seen]


def test_the_very_first_window_is_one_forward_even_with_a_signature_set_in_load():
    class Late(Double):
        inputs = {}

        def load(self):
            super().load()
            self.inputs = Double.inputs

    model = Loaded(Late)
    answers = model(*(rows(n, count=n) for n in range(1, 9)))
    assert sizes(model) == [36]
    assert [answer["y"].tolist() for answer in answers] == [[[2 * n] * 2] * n for n in range(1, 9)]


def test_a_handler_applies_the_envelope_itself_to_torchserves_rows():
    handler, context = Double(), make_context()
    handler.initialize(context)
    assert [a["y"][0, 0] for a in run_batch(handler.handle, [rows(1), rows(2)], context=context)] == [2, 4]


def test_only_declared_splitting_parameters_split():
    def forward(self, batch):
        self.seen.append(batch["x"])
        return {"y": batch["x"] * batch.params["scale"] + batch.column("shift")[:, None]}

    model = Loaded(variant(params={"scale": Param(1), "shift": Param(0.0, per_row=True, input="x")}, forward=forward))
    on_input = body(tensor("x", [[1.0, 1.0]], parameters={"shift": 5}), shift=9)
    answers = model(rows(1, scale=2), rows(1, shift="0.5", other=1), rows(1, scale=2.0, other=2), on_input)
    assert sizes(model) == [2, 2]
    assert [answer["y"][0, 0] for answer in answers] == [2, 1.5, 2, 6]


@pytest.mark.parametrize(
    ("param", "given", "expected"),
    [
        (Param(1.0), "0.7", 0.7),
        (Param(1.0), 2, 2.0),
        (Param(1.0), None, 1.0),
        (Param(1), "3", 3),
        (Param(False), "True", True),
        (Param(None, type=int), 4.0, 4),
        (Param([]), "one", ("one",)),
        (Param([]), '["a", "b"]', ("a", "b")),
        (Param(1.0), "warm", "a finite number"),
        (Param(1.0), float("nan"), "a finite number"),
        (Param(1.0), True, "a finite number"),
        (Param(1), 1.5, "a whole number"),
        (Param(1), 2**63, "a whole number"),
        (Param(False), 2, "true or false"),
        (Param("a"), 1, "a string"),
        (Param([]), [1], "list of strings"),
        (Param("a", choices=["a", "b"]), "c", "one of ['a', 'b']"),
        (Param(1, minimum=1), 0, "at least 1"),
        (Param(1, maximum=5), 6, "at most 5"),
    ],
)
def test_parameter_values(param, given, expected):
    seen = []
    model = Loaded(variant(params={"p": param}, finish=lambda self, r, outputs: seen.append(r.params["p"]) or outputs))
    (answer,) = model(rows(1, p=given))
    if isinstance(expected, str):
        assert answer.status == 400
        assert "parameter 'p'" in answer.error and expected in answer.error
    else:
        assert seen == [expected] and type(seen[0]) is type(expected)


@pytest.mark.parametrize(
    ("spec", "sent", "expected"),
    [
        (Spec("FP32", [-1, 2]), tensor("any", [1, 2]), [[1, 2]]),
        (Spec("INT8", [-1]), tensor("x", [2.0]), [2]),
        (Spec("BOOL", [-1]), tensor("x", [0, 1]), [False, True]),
        (Spec("BYTES", [-1, 1], encoding="utf-8"), tensor("x", ["a", "b"]), [["a"], ["b"]]),
        (Spec("BYTES", [-1]), tensor("x", "aGk="), [b"aGk="]),
        (
            Spec("BYTES", [-1], encoding="base64"),
            tensor("x", ["aG\nk", "data:image/png;base64,-_8="]),
            [b"hi", b"\xfb\xff"],
        ),
        (Spec("FP32", [-1], maximum=0.1), tensor("x", [0.1]), [np.float32(0.1)]),
        (Spec("FP32", [-1, 2]), tensor("x", [[1, 2, 3]]), "expected shape [-1, 2], got [1, 3]"),
        (Spec("INT8", [-1]), tensor("x", [200]), "200"),
        (Spec("INT64", [-1]), tensor("x", [2.0**63]), "does not fit"),
        (Spec("FP32", [-1]), tensor("x", ["1"]), "expected datatype FP32, got BYTES"),
        (Spec("BYTES", [-1], encoding="base64"), tensor("x", ["not base64!"]), "base64"),
        (Spec("INT64", [-1], minimum=0, maximum=9), tensor("x", [3, 10]), "at most 9, got 10"),
        (Spec("FP32", [-1], minimum=0), tensor("x", [float("nan")]), "at least 0, got nan"),
    ],
)
def test_inputs_are_fitted_to_their_spec(spec, sent, expected):
    def forward(self, batch):
        self.seen.append(batch["x"].tolist())
        return [0] * batch.rows

    model = Loaded(variant(inputs={"x": spec}, outputs={}, forward=forward))
    (answer,) = model(body(sent))
    if isinstance(expected, str):
        assert answer.status == 400
        assert "input 'x'" in answer.error and expected in answer.error
        assert not model.handler.seen
    else:
        assert model.handler.seen == [expected]


def test_base64_applies_only_to_json_text():
    handler = variant(
        inputs={"x": Spec("BYTES", [-1], encoding="base64")}, outputs={}, forward=lambda _, batch: batch["x"]
    )
    assert Harness(handler).infer({"x": [base64.b64encode(b"hi")]})["predictions"].tolist() == ["aGk="]


def test_missing_and_uneven_inputs_are_the_requests_fault():
    model = Loaded(variant(inputs={"x": Spec("FP32", [-1, 2]), "w": Spec("FP32", [-1])}))
    missing, uneven = model(rows(1), body(tensor("x", [[1, 2]]), tensor("w", [1, 2])))
    assert (missing.status, uneven.status) == (400, 400)
    assert "missing input 'w'" in missing.error
    assert "{'x': 1, 'w': 2}" in uneven.error


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (lambda x: {"y": x[:0]}, "output 'y': expected one entry for each row"),
        (lambda x: {"y": x.sum()}, "output 'y'"),
        (lambda x: {"y": x[:, :1]}, "output 'y': expected shape [-1, 2]"),
        (lambda x: {"y": x.long()}, "output 'y': expected datatype FP32"),
        (lambda x: {"y": x, "z": x}, "output 'z'"),
        (lambda x: {}, "output 'y'"),
    ],
)
def test_an_output_unlike_its_spec_is_a_500_that_names_it(result, words):
    for answer in Loaded(variant(forward=lambda _, batch: result(batch["x"])))(rows(1), rows(2)):
        assert answer.status == 500
        assert words in answer.error


def test_half_precision_outputs_are_widened_to_their_spec():
    (answer,) = Loaded(variant(forward=lambda _, batch: batch["x"].bfloat16()))(rows(1.5))
    assert (answer.outputs["y"]["datatype"], answer["y"].tolist()) == ("FP32", [[1.5, 1.5]])


def test_a_request_past_the_row_limit_runs_in_parts_even_if_forward_reuses_its_buffer():
    buffer = torch.empty(4, 2)

    def forward(self, batch):
        self.seen.append(batch["x"])
        return torch.mul(batch["x"], 2, out=buffer[: batch.rows])

    model = Loaded(variant(forward=forward), batching={"max_rows": 4})
    values = np.arange(20, dtype=np.float32).reshape(10, 2)
    large, small = model(body(tensor("x", values)), rows(7, count=2))
    assert sizes(model) == [4, 4, 4]
    np.testing.assert_array_equal(large["y"], values * 2)
    assert small["y"].tolist() == [[14, 14]] * 2


def test_buckets_fill_with_a_real_row_that_finish_never_sees():
    finished = []
    handler = variant(finish=lambda self, request, outputs: finished.append(len(outputs["y"])) or outputs)
    model = Loaded(handler, batching={"buckets": [2, 8]})
    model(rows(5, count=2), rows(6))
    model(rows(7, count=2))
    assert [seen[:, 0].tolist() for seen in model.handler.seen] == [[5, 5, 6, 5, 5, 5, 5, 5], [7, 7]]
    assert finished == [2, 1, 2]


def test_out_of_memory_halves_the_rows_even_within_a_request():
    def forward(self, batch):
        if batch.rows > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return Double.forward(self, batch)

    model = Loaded(variant(forward=forward))
    first, second = model(rows(1, count=9), rows(2, count=3))
    assert sizes(model) == [3, 3, 3, 3]
    assert (first["y"].tolist(), second["y"].tolist()) == ([[2, 2]] * 9, [[4, 4]] * 3)


def test_a_failure_is_bisected_on_rows_already_prepared():
    prepared = []
    model = Loaded(variant(prepare=lambda self, request: prepared.append(1) or {"x": request["x"]}))
    answers = model(*(rows(n) for n in range(32)))
    assert [answer.status for answer in answers] == [500 if n == 13 else 200 for n in range(32)]
    assert (len(prepared), len(sizes(model))) == (32, 1 + 2 * 5)


def test_retries_are_capped_without_failing_the_innocent():
    model = Loaded(Double)
    answers = model(*(rows(13 if n % 2 else n) for n in range(200)))
    assert [answer.status for answer in answers] == [200, 500] * 100
    assert len(sizes(model)) <= 1 + 200 + 2 * MAX_BISECTIONS


@pytest.mark.parametrize(
    "model", [lambda: Loaded(variant(retry=False)), lambda: Loaded(Double, batching={"retry": False})]
)
def test_a_handler_with_side_effects_is_never_run_twice(model):
    model = model()
    assert [answer.status for answer in model(rows(1), rows(13))] == [500, 500]
    assert sizes(model) == [2]


def test_no_batch_axis():
    handler = variant(
        batched=False, inputs={"x": Spec("FP32", [2, 2])}, outputs={}, forward=lambda _, b: b["x"].trace()
    )
    assert [a["predictions"].tolist() for a in Loaded(handler)(rows(1, count=2), rows(2, count=2))] == [2, 4]


def test_no_rows_is_answered_even_if_the_model_cannot_run_on_none():
    (answer,) = Loaded(variant(forward=lambda _, batch: batch["x"] - batch["x"].max()))(rows(1, count=0))
    assert answer.outputs["y"] == {"name": "y", "datatype": "FP32", "shape": [0, 2], "data": []}


class Characters(Handler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    outputs = {"codes": Spec("INT32", [-1, -1])}

    def load(self):
        self.seen = []

    def prepare(self, request):
        return {
            "ids": Ragged(
                [list(text.encode()) for text in request["text"]], pad=-1, side=self.config.get("side", "right")
            )
        }

    def forward(self, batch):
        self.seen.append((batch["ids"].tolist(), batch.mask("ids").tolist()))
        return {"codes": batch.unpad("ids", batch["ids"])}


@pytest.mark.parametrize(
    ("side", "ids", "mask"),
    [("right", [97, -1, -1], [True, False, False]), ("left", [-1, -1, 97], [False, False, True])],
)
def test_ragged_rows_are_padded_and_outputs_only_to_their_own_requests_longest(side, ids, mask):
    model = Loaded(Characters, handler={"side": side})
    short, long = model(body(tensor("text", ["a", "", "ab"])), body(tensor("text", ["abc"])))
    ((seen_ids, seen_mask),) = model.handler.seen
    assert (seen_ids[0], seen_mask[0]) == (ids, mask)
    assert short["codes"].tolist() == [[97, 0], [0, 0], [97, 98]]
    assert short["codes_lengths"].tolist() == [1, 0, 2]
    assert long["codes"].tolist() == [[97, 98, 99]]


def test_a_long_row_does_not_pad_the_short_ones_and_rows_return_in_order():
    harness = Harness(Characters)
    texts = ["a", "b" * 200, "cc"]
    first, _ = harness.infer_batch([{"inputs": {"text": texts}}, {"inputs": {"text": ["d" * 199, "e"]}}])
    assert harness.forwards == [3, 2]
    assert first.outputs["codes"][:, 0].tolist() == [97, 98, 99]
    assert first.outputs["codes_lengths"].tolist() == [1, 200, 2]


def test_the_harness_raises_what_a_client_would_get():
    harness = Harness(Double)
    assert harness.infer({"x": [[1, 2]]})["y"].tolist() == [[2, 4]]
    with pytest.raises(V2Error, match="expected shape"):
        harness.infer({"x": [[1, 2, 3]]})


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: Spec("FLOAT", [-1]), "FLOAT"),
        (lambda: Spec("FP32", [None, 4]), "-1"),
        (lambda: Spec("FP32", [-1], encoding="utf-8"), "only BYTES"),
        (lambda: Param(None), "type="),
        (lambda: Param(0, minimum=1), "at least 1"),
        (lambda: Loaded(variant(inputs={"x": Spec("FP32", [4])})), "batched = False"),
        (lambda: Loaded(variant(params={"p": 1.0})), "expected a Param"),
        (lambda: Loaded(variant(params={"p": Param(1, input="z")})), "'z'"),
        (lambda: Loaded(Handler), "forward"),
        (lambda: Loaded(Double, batching={"max_row": 1}), "did you mean 'max_rows'"),
    ],
)
def test_mistakes_in_a_declaration_are_named(declare, words):
    with pytest.raises((TypeError, ValueError), match=words):
        declare()


@dataclass(frozen=True)
class FrozenError(Exception):
    reason: str


@pytest.mark.parametrize("retry", [True, False])
@pytest.mark.parametrize("hook", ["prepare", "forward", "finish"])
@pytest.mark.parametrize(("error", "status"), [(ValueError, 500), (FrozenError, 500), (InvalidRequest, 400)])
def test_a_failure_frees_its_tensors_with_no_garbage_collection(monkeypatch, hook, retry, error, status):
    held = []

    def inner():
        activations = torch.ones(3)
        held.append(weakref.ref(activations))
        raise KeyError

    def fail(self, given, *_):
        held.append(weakref.ref(given["x"]))
        try:
            inner()
        except KeyError:
            raise error("no") from None

    model = Loaded(variant(retry=retry, **{hook: fail}))
    monkeypatch.setattr(logging.getLogger("v2serve"), "disabled", True)  # pytest would keep the tracebacks
    gc.disable()
    try:
        answers = model(rows(1), rows(2))
        assert {answer.status for answer in answers} == {500 if hook == "forward" and not retry else status}
        assert held and [alive for alive in held if alive() is not None] == []
    finally:
        gc.enable()
