import json

import numpy as np
import pytest
from ts.utils.util import PredictionException

from support.bodies import body, tensor
from support.torchserve_worker import make_context, run_batch
from v2serve.envelopes import StockHandlerEnvelope


def run(handle_fn, bodies, headers=None, **options):
    calls = []

    def recording(data, context):
        calls.append((data, context.request_parameters))
        return handle_fn(data)

    context = make_context()
    answers = run_batch(StockHandlerEnvelope(recording, **options).handle, bodies, headers, context)
    assert not hasattr(context, "request_parameters")
    return answers, calls


def test_one_item_for_each_request_with_its_own_parameters_at_the_same_index():
    bodies = [
        body(tensor("a", [[1, 2], [3, 4]], parameters={"p": 1}), k=1),
        b"{",
        body(tensor("b", ["one"])),
        body(tensor("c", ["x", "y"]), k=3),
    ]
    answers, [(items, parameters)] = run(lambda data: [[[1, 2]], "label", {"n": 2, "v": [0.5]}], bodies)
    assert items[0] == {
        "name": "a",
        "shape": [2, 2],
        "datatype": "INT64",
        "parameters": {"p": 1},
        "data": [[1, 2], [3, 4]],
    }
    assert [item["data"] for item in items[1:]] == ["one", ["x", "y"]]
    assert parameters == [{"k": 1}, {}, {"k": 3}]
    assert answers[0]["a"].tolist() == [[1, 2]]
    assert answers[1].status == 400
    assert answers[2]["b"].tolist() == ["label"]
    assert (answers[3]["n"].tolist(), answers[3]["v"].tolist()) == ([2], [0.5])
    assert answers[0].json["id"] != answers[2].json["id"]


TWO_INPUTS = [body(tensor("a", [n]), tensor("b", [n + 10])) for n in range(2)]


def test_a_request_with_several_inputs_is_handed_over_alone_in_the_stock_form():
    answers, calls = run(lambda data: [item["data"] for item in data], [*TWO_INPUTS, body(tensor("c", [5]))])
    assert [[item["name"] for item in items] for items, _ in calls] == [["a", "b"], ["a", "b"], ["c"]]
    assert [(a["a"].tolist(), a["b"].tolist()) for a in answers[:2]] == [([0], [10]), ([1], [11])]


def test_several_inputs_are_batched_on_request():
    answers, calls = run(
        lambda data: [a["data"][0] + b["data"][0] for a, b in data], TWO_INPUTS, batch_multi_input=True
    )
    assert len(calls) == 1
    assert [answer["a"].tolist() for answer in answers] == [[10], [12]]


def test_a_handler_that_reads_only_the_first_item_still_answers_everyone_rightly():
    answers, _ = run(lambda data: [data[0]["data"]], [body(tensor("a", [n])) for n in range(5)], retry=True)
    assert [answer["a"].tolist() for answer in answers] == [[n] for n in range(5)]


def test_without_retries_such_a_handler_fails_one_batch_and_then_gets_one_request_at_a_time():
    envelope = StockHandlerEnvelope(lambda data, context: [data[0]["data"]])
    bodies = [body(tensor("a", [n])) for n in range(3)]
    assert [answer.status for answer in run_batch(envelope.handle, bodies)] == [500] * 3
    assert [answer["a"].tolist() for answer in run_batch(envelope.handle, bodies)] == [[0], [1], [2]]


def test_a_prediction_exception_reaches_only_its_cause():
    def handle(data):
        if any(item["data"] == [1] for item in data):
            raise PredictionException("no ones", 400)
        return [0] * len(data)

    answers, _ = run(handle, [body(tensor("a", [n])) for n in range(3)], retry=True)
    assert [answer.status for answer in answers] == [200, 400, 200]
    assert answers[1].error == "no ones"


def test_an_explain_header_cannot_change_the_neighbours_answers():
    _, calls = run(
        lambda data: [0] * len(data), [body(tensor("a", [1]))] * 3, [{"explain": "True"}, {"explain": "False"}, {}]
    )
    assert [len(items) for items, _ in calls] == [1, 2]


@pytest.mark.parametrize(
    ("result", "name", "value"),
    [
        ({"label": None, "n": 1}, "label", None),
        ({"polygons": [[1, 2], [3]]}, "polygons", [[1, 2], [3]]),
        ({"boxes": [None, np.array([1, 2])]}, "boxes", [None, [1, 2]]),
        (["cat", 0.5], "a", ["cat", 0.5]),
        (None, "a", None),
    ],
)
def test_what_is_json_but_no_tensor_leaves_as_json_text(result, name, value):
    (answer,), _ = run(lambda data: [result], [body(tensor("a", [1]))])
    assert [json.loads(text) for text in answer[name]] == [value]


def test_json_output_sends_each_result_as_one_output():
    (answer,), _ = run(lambda data: [{"tabby": 0.5, "lynx": 0.25}], [body(tensor("a", [1]))], json_output=True)
    assert (list(answer.outputs), json.loads(answer["a"][0])) == (["a"], {"tabby": 0.5, "lynx": 0.25})
