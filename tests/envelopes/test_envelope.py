import copy
import gzip
import json
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from ts.context import RequestProcessor

from support.bodies import body, tensor
from support.torchserve_worker import make_context, run_batch
from v2serve.envelopes import InvalidRequest, KServeV2Envelope, Response
from v2serve.envelopes.codecs.v2 import rest

ONE = body(tensor("x", [1.0]))


def doubling(requests, context):
    return [{"y": request["x"] * 2} for request in requests]


def answer_with(result, request=ONE, **options):
    """The answer to a request whose result is `result`, checked not to have touched its neighbour's."""
    envelope = KServeV2Envelope(lambda requests, _: [result if r.id != "other" else 7 for r in requests], **options)
    answer, other = run_batch(envelope.handle, [request, body(tensor("x", [1.0]), id="other")])
    assert other["predictions"] == 7
    return answer


def test_each_request_keeps_its_id_inputs_and_parameters_at_every_level():
    seen = []
    envelope = KServeV2Envelope(lambda requests, _: seen.extend(requests) or doubling(requests, _))
    bodies = [
        {
            "id": f"r{n}",
            "parameters": {"n": n, "nested": {"list": [n]}},
            "inputs": [tensor("x", [n] * n, parameters={"of_x": n}), tensor("t", ["a", "b"])],
            "outputs": [{"name": "y", "parameters": {"of_y": n}}],
        }
        for n in (1, 2, 3)
    ]
    for n, answer in enumerate(run_batch(envelope.handle, bodies), 1):
        request = seen[n - 1]
        assert request.parameters == {"n": n, "nested": {"list": [n]}}
        assert request.inputs["x"].parameters == {"of_x": n}
        assert request.outputs == {"y": {"of_y": n}}
        assert request["t"].tolist() == [b"a", b"b"]
        assert (answer.json["id"], answer.json["model_name"], answer.json["model_version"]) == (f"r{n}", "model", "1.0")
        assert answer["y"].tolist() == [2 * n] * n


def test_no_state_is_kept_between_calls():
    envelope, context = KServeV2Envelope(doubling), make_context()
    before = copy.copy(vars(envelope)), set(vars(context))
    failed = run_batch(envelope.handle, [body(tensor("wrong", [1]), id="first")], context=context)[0]
    after = run_batch(envelope.handle, [ONE], context=context)[0]
    assert (failed.status, after.status) == (500, 200)
    assert "id" not in after.json
    assert (vars(envelope), set(vars(context))) == before


def test_one_batch_may_mix_every_form_of_body():
    context = make_context()
    rows = [{"body": ONE}, {"body": json.dumps(ONE)}, {"data": json.dumps(ONE).encode()}, {}, {"body": [1]}]
    context.request_processor = [RequestProcessor({}) for _ in rows]
    replies = [json.loads(reply) for reply in KServeV2Envelope(doubling).handle(rows, context)]
    assert [reply["outputs"][0]["data"] for reply in replies[:3]] == [[2.0]] * 3
    assert "Content-Type: application/json" in replies[3]["error"]
    assert [context.get_response_status(index)[0] for index in range(5)] == [200, 200, 200, 400, 400]


def test_the_call_at_load_is_passed_through():
    assert KServeV2Envelope(lambda data, context: (data, context)).handle(None, "context") == (None, "context")


@pytest.mark.parametrize(
    ("value", "datatype", "shape", "data"),
    [
        (torch.ones(2, 3, dtype=torch.int16).T, "INT16", [3, 2], [1] * 6),
        (torch.tensor([1.5], dtype=torch.bfloat16), "BF16", [1], [1.5]),
        (torch.tensor([0.5], requires_grad=True), "FP32", [1], [0.5]),
        (np.arange(6, dtype=">u2").reshape(2, 3)[:, ::2], "UINT16", [2, 2], [0, 2, 3, 5]),
        (np.array([["a"], ["é"]]), "BYTES", [2, 1], ["a", "é"]),
        (np.float32(0.1), "FP32", [], [0.1]),
        ([[1, 2], [3, 4]], "INT64", [2, 2], [1, 2, 3, 4]),
        ([[1], [2**64 - 1]], "UINT64", [2, 1], [1, 2**64 - 1]),
        ([1, 2.5], "FP64", [2], [1, 2.5]),
        ([torch.zeros(2), torch.ones(2)], "FP32", [2, 2], [0, 0, 1, 1]),
        ([{"cat": np.float32(0.5)}], "BYTES", [1], ['{"cat": 0.5}']),
        (True, "BOOL", [], [True]),
        (3, "INT64", [], [3]),
        ("text\0", "BYTES", [], ["text\0"]),
        (b"bytes", "BYTES", [], ["bytes"]),
    ],
)
def test_results_keep_their_true_shape_and_datatype(value, datatype, shape, data):
    expected = {"datatype": datatype, "shape": shape, "data": data}
    assert answer_with({"out": value}).outputs == {"out": {"name": "out", **expected}}
    assert answer_with(value).outputs == {"predictions": {"name": "predictions", **expected}}


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "result",
    [
        None,
        {"out": object()},
        {"out": "\ud800"},
        {"\ud800": 1},
        {("a", "b"): 1},
        {"out": [[1], [2, 3]]},
        {"out": [1, "a"]},
        {"out": 2**70},
        {"out": np.array([1j])},
        {"out": torch.eye(2).to_sparse()},
        {"out": circular()},
        Response({"out": 1}, {"note": object()}),
        ValueError("line one\nline two é"),
    ],
    ids=lambda result: ascii(result)[:30],
)
def test_a_result_that_cannot_be_sent_fails_alone(result):
    assert answer_with(result).status == 500


def test_an_oversized_reply_is_refused_with_the_limit():
    answer = answer_with({"out": np.zeros(1000)}, max_response_bytes=500)
    assert answer.status == 413
    assert "limit of 500" in answer.error


def test_outputs_come_in_the_order_and_form_asked_for():
    request = {**ONE, "outputs": [{"name": "c", "parameters": {"binary_data": True}}, {"name": "a"}]}
    answer = answer_with(Response({"a": 1, "b": object(), "c": np.uint8([5, 6])}, {"took": 0.5}), request)
    assert list(answer.outputs) == ["c", "a"]
    assert answer.body.endswith(b"}\x05\x06")
    assert answer.json["parameters"] == {"took": 0.5}


def test_bytes_that_are_not_text_say_to_ask_for_binary():
    answer = answer_with({"out": b"\xff"})
    assert answer.status == 400
    assert "binary_data_output" in answer.error


def test_a_function_that_raises_fails_only_the_cause(caplog):
    def picky(requests, context):
        for request in requests:
            if request["x"] == 2:
                raise InvalidRequest("no twos")
            if request["x"] == 5:
                raise KeyError("/secret/path")
        return doubling(requests, context)

    bodies = [body(tensor("x", [n]), id=f"id\n{n}") for n in range(7)]
    answers = run_batch(KServeV2Envelope(picky).handle, bodies)
    assert [answer.status for answer in answers] == [200, 200, 400, 200, 200, 500, 200]
    assert answers[2].error == "no twos"
    assert "secret" not in answers[5].error
    assert "/secret/path" in caplog.text
    assert "'id%0A5'" in caplog.text


def test_the_context_lines_up_with_the_requests_that_the_handler_sees():
    def reading(requests, context):
        context.set_response_status(422, "née\nbad", 1)
        return [context.get_request_header(i, "Who") + context.get_request_id(i) for i in range(len(requests))]

    answers = run_batch(KServeV2Envelope(reading).handle, [b"{", ONE, ONE], [{"Who": who} for who in "abc"])
    assert answers[1]["predictions"] == "bts-1"
    assert (answers[2].status, answers[2].error) == (400, "née\nbad")


def raw_deflate(data):
    compressor = zlib.compressobj(wbits=-15)
    return compressor.compress(data) + compressor.flush()


@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        ("GZIP", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
        ("deflate", raw_deflate),
        ("identity", bytes),
    ],
)
def test_compressed_bodies(coding, compress):
    values = np.random.default_rng(0).integers(9, size=300_000)
    packed = compress(json.dumps(body(tensor("x", values))).encode())
    (answer,) = run_batch(KServeV2Envelope(doubling).handle, [packed], [{"CONTENT-encoding": coding}])
    np.testing.assert_array_equal(answer["y"], values * 2)


def test_bad_compression_is_refused_by_cause():
    packed = gzip.compress(b" " * 2000)
    answers = run_batch(
        KServeV2Envelope(doubling, max_request_bytes=1000).handle,
        [packed, gzip.compress(b"{}")[:-4], b"\x1f\x8bnonsense", b"{}"],
        [{"Content-Encoding": coding} for coding in ("gzip", "gzip", "gzip", "br")],
    )
    assert [answer.status for answer in answers] == [413, 400, 400, 400]
    for answer, word in zip(answers, ["1000", "cut short", "damaged", "'br'"], strict=True):
        assert word in answer.error


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ('"datatype":"FP32","shape":[3],"data":[1,[2],3]', "uneven"),
        ('"datatype":"FP32","shape":[2,2],"data":[[1,[2]],[3,4]]', "uneven"),
        ('"datatype":"FP32","shape":[2],"data":[1,[],2]', "uneven"),
        ('"datatype":"FP32","shape":[3,2],"data":[[1,2,3],[4,5,6]]', "nesting [2, 3]"),
        ('"datatype":"FP32","shape":[-1,-1],"data":[1]', "one -1"),
        ('"datatype":"FP32","shape":[-1,2],"data":[1,2,3]', "multiple of 2"),
        ('"datatype":"FP32","shape":[1000000000000,0],"data":[]', "empty tensor"),
        ('"datatype":"FP32","shape":[true],"data":[1]', "shape"),
        ('"datatype":"FP32","data":[1]', "shape"),
        ('"datatype":"FP32","shape":[1]', '"data"'),
        ('"datatype":"FP32","shape":[1],"data":[1e39]', "1e+39"),
        ('"datatype":"FP16","shape":[1],"data":[70000]', "70000"),
        ('"datatype":"BF16","shape":[1],"data":[1e39]', "1e+39"),
        ('"datatype":"FP64","shape":[1],"data":[1e999]', "1e999"),
        ('"datatype":"FP32","shape":[1],"data":[true]', "True"),
        ('"datatype":"FP32","shape":[1],"data":["1.5"]', "'1.5'"),
        ('"datatype":"INT64","shape":[1],"data":[9223372036854775808]', "9223372036854775808"),
        ('"datatype":"UINT64","shape":[1],"data":[-1]', "-1"),
        ('"datatype":"INT8","shape":[1],"data":[NaN]', "nan"),
        ('"datatype":"BOOL","shape":[1],"data":[2]', "2"),
        ('"datatype":"BYTES","shape":[1],"data":[7]', "strings"),
        ('"datatype":"BYTES","shape":[1],"data":["\\ud800"]', "Unicode"),
    ],
)
def test_refusals_name_the_tensor_and_the_cause(entry, words):
    with pytest.raises(InvalidRequest) as refusal:
        rest.decode_request(f'{{"inputs":[{{"name":"x",{entry}}}]}}')
    assert "input 'x'" in str(refusal.value)
    assert words in str(refusal.value)


def binary(datatype, shape, tail, size=None):
    entry = {"name": "x", "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size or len(tail)}}
    header = json.dumps({"inputs": [entry]}).encode()
    return bytearray(header + tail), str(len(header))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("FP32", [1], b"123"), "4 bytes"),
        (("FP32", [2], b"1234"), "2 elements"),
        (("UINT8", [1], b"12", 1), "left over"),
        (("UINT8", [1], b"1", -1), "binary_data_size"),
        (("BOOL", [1], b"\x02"), "0 or 1"),
        (("BYTES", [1], b"\xff\xff\xff\xffab"), "runs past"),
    ],
)
def test_wrong_binary_sizes(arguments, words):
    with pytest.raises(InvalidRequest, match=words):
        rest.decode_request(*binary(*arguments))


def test_binary_tensors_are_not_copied():
    sent, length = binary("FP32", [1000], np.arange(1000, dtype=np.float32).tobytes())
    decoded = rest.decode_request(sent, length)["x"]
    assert np.shares_memory(decoded, np.frombuffer(sent, np.uint8))
    assert decoded[999] == 999


@pytest.mark.parametrize("nested", [False, True])
def test_json_numbers_never_become_python_objects(nested):
    values = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    entry = tensor("x", values) | ({"data": values.tolist()} if nested else {})
    sent = json.dumps(body(entry, note="a [bracket]" * nested)).encode()
    tracemalloc.start()
    decoded = rest.decode_request(sent)["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(decoded, values)
    # A Python float and its place in a list are 32 bytes; the nested case also re-reads its text, at 20 a number.
    assert peak < values.size * (31 + 20 * nested)
