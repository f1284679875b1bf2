"""A request gets the same reply, byte for byte, whichever layouts the worker has seen before it."""

import json
import struct
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from v2serve.envelopes import Request, Tensor, V2Error
from v2serve.envelopes.codecs import Served, codec_named, json_reader
from v2serve.envelopes.codecs.descriptors import message_class
from v2serve.envelopes.codecs.v2 import layouts, protobuf
from v2serve.envelopes.datatypes import DTYPES, objects
from v2serve.envelopes.limits import RequestLimits, active_limits
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, Answer, ModelInfo

MODEL = Served("m", "1", ModelInfo())
PROTOCOLS = ["json", "binary", "grpc raw", "grpc typed", "grpc_stream raw", "grpc_stream typed"]
TYPED = {"FP32": "fp32_contents", "INT8": "int_contents", "BOOL": "bool_contents", "BYTES": "bytes_contents"}
PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def as_raw(datatype, values):
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in map(str, values))
    return np.array(values).astype(np.uint8 if datatype == "BOOL" else DTYPES[datatype]).tobytes()


def as_grpc_parameters(parameters):
    return {name: {PARAMETER_FIELDS[type(value)]: value} for name, value in parameters.items()}


def encode(protocol, inputs, id=None, parameters=None, outputs=()):
    """Returns a codec's name, a body and headers. Each input is a name, a datatype, a shape and values."""
    entries = [{"name": name, "datatype": datatype, "shape": shape} for name, datatype, shape, _ in inputs]
    raw = [as_raw(datatype, values) for _, datatype, _, values in inputs]
    for entry, contents, (_, datatype, _, values) in zip(entries, raw, inputs, strict=True):
        if datatype == "BYTES":
            values = [str(value) if protocol == "json" else str(value).encode() for value in values]
        if protocol == "json":
            entry["data"] = values
        elif protocol == "binary":
            entry["parameters"] = {"binary_data_size": len(contents)}
        elif protocol.endswith("typed"):
            entry["contents"] = {TYPED[datatype]: list(map(bool, values)) if datatype == "BOOL" else values}
    if protocol.startswith("grpc"):
        message = message_class("ModelInferRequest")(
            id=id,
            inputs=entries,
            parameters=as_grpc_parameters(parameters or {}),
            outputs=[{"name": name, "parameters": as_grpc_parameters({"binary_data": True})} for name in outputs],
            raw_input_contents=raw if protocol.endswith("raw") else [],
        )
        return protocol.split()[0], message.SerializeToString(), {}
    wanted = [{"name": name, "parameters": {"binary_data": True}} for name in outputs]
    text = json.dumps({"id": id, "inputs": entries, "parameters": parameters, "outputs": wanted}).encode()
    if protocol == "json":
        return "rest", text, {}
    return "rest", b"".join([text, *raw]), {JSON_LENGTH_HEADER: str(len(text))}


def decode(codec, body, headers):
    return codec_named(codec).decode(body, headers, MODEL)


def echo(sent):
    """All that a handler could see of the request, and the reply that returns its inputs."""
    try:
        request, encoder = decode(*sent)
        tensors = [Tensor(name, tensor.datatype, tensor.data) for name, tensor in request.inputs.items()]
        reply = encoder(Answer("m", "1", request, tensors, {}))
    except V2Error as error:
        return error.message
    return repr(request), [tensor.data.flags.writeable for tensor in tensors], reply


def echo_after(earlier, sent):
    with mock.patch.object(layouts, "known", {}):
        for request in earlier:
            echo(request)
        return echo(sent)


FIELDS = {
    "name": st.sampled_from(["a", "id", "data"]),
    "datatype": st.sampled_from(sorted(TYPED)),
    "shape": st.sampled_from([[2], [2], [1, 2], [-1], [-1, 1], [3]]),
    "values": st.lists(st.sampled_from([0, 1, 1, 2, 300]), min_size=2, max_size=2) | st.lists(st.just(1), max_size=3),
    "second": st.sampled_from([[], [("b", "FP32", [1], [5])], [("b", "BYTES", [1], ["é"])]]),
    "id": st.none() | st.text(max_size=3) | st.sampled_from(['"data":[1]', "x" * 200]),
    "parameters": st.dictionaries(
        st.sampled_from(["id", "binary_data_output"]), st.sampled_from([1, 1.0, True, "1", 0.0, -0.0]), max_size=2
    ),
    "outputs": st.sampled_from([(), ("a",), ("b", "a")]),
}


def from_fields(protocol, name, datatype, shape, values, second, **others):
    return encode(protocol, [(name, datatype, shape, values), *second], **others)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@settings(max_examples=150)
@given(st.fixed_dictionaries(FIELDS), st.sets(st.sampled_from(sorted(FIELDS)), max_size=2), st.booleans(), st.data())
def test_a_request_that_differs_a_little_gets_its_usual_reply(protocol, first, changed, has_simdjson, data):
    second = first | {name: data.draw(FIELDS[name]) for name in sorted({"values", *changed})}
    earlier, sent = from_fields(protocol, **first), from_fields(protocol, **second)
    with mock.patch.object(json_reader, "FAST", has_simdjson):
        assert echo_after([earlier], sent) == echo_after([], sent)
        assert echo_after([sent, earlier], sent) == echo_after([], sent)


@pytest.mark.parametrize("protocol", PROTOCOLS[:4])
@pytest.mark.parametrize("datatype", ["FP32", "BOOL", "BYTES"])
@pytest.mark.parametrize("id", [None, "r"])
def test_damage_to_any_byte_of_a_known_layout_gets_the_usual_reply(protocol, datatype, id):
    earlier = codec, body, headers = encode(protocol, [("a", datatype, [1, 2], [0, 1])], id, {"p": 1}, ["a"])
    for position in range(len(body) + 1):
        for replacement in (b"", b"2", b"]", b'"', b"\x02", b"\xff"):
            sent = codec, body[:position] + replacement + body[position + 1 :], headers
            assert echo_after([earlier], sent) == echo_after([], sent)


@pytest.mark.parametrize(
    "ending",
    [
        '"id":{"data":[oops]},"id":"a"',
        '"id":"\\ud800"',
        '"id":["a"]',
        '"id":7',
        '"id":"b","id":"a"',
        '"parameters":{"id":"a"},"id":"a"',
        '"id":"a","id":"b"',
        '"id":"a","inputs":[]',
    ],
)
def test_nothing_hides_in_the_place_of_the_id(ending):
    template = '{"inputs":[{"name":"a","datatype":"INT8","shape":[1],"data":[1]}],%s}'
    earlier, sent = (("rest", (template % text).encode(), {}) for text in ('"id":"a"', ending))
    assert echo_after([earlier], sent) == echo_after([], sent)
    changed = "rest", sent[1].replace(b'"id":"', b'"id":"new ', 1), {}
    assert echo_after([earlier, sent], changed) == echo_after([], changed)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("datatype", sorted(TYPED))
def test_like_requests_share_a_layout_but_no_id_or_parameters(protocol, datatype):
    numbers = set()
    for index, id in enumerate(["first", None, 'a "quoted" é', "x" * 300, None]):
        request, _ = decode(*encode(protocol, [("a", datatype, [1, 2], [index % 2, 1])], id, {"p": 1}, ["a"]))
        assert (request.id, request.parameters, request.outputs) == (id, {"p": 1}, {"a": {"binary_data": True}})
        assert int(request["a"][0, 0]) == index % 2
        assert "changed" not in request.inputs["a"].parameters
        for level in (request.parameters, request.outputs["a"], request.inputs["a"].parameters):
            level["changed"] = True
        numbers.add(request.layout)
    other, _ = decode(*encode(protocol, [("a", datatype, [1, 2], [0, 1])], None, {"p": 2}, ["a"]))
    assert len(numbers) == 1
    assert numbers.isdisjoint([None, other.layout])


@pytest.mark.parametrize("protocol", ["binary", "grpc raw"])
def test_a_large_tensor_of_a_known_layout_is_not_copied(protocol):
    sent = [encode(protocol, [("a", "FP32", [1, 20_000], [value] * 20_000)], str(value)) for value in (1, 2)]
    first, second = (decode(*request)[0] for request in sent)
    assert first.layout == second.layout is not None
    assert (second["a"] == 2).all()
    assert np.shares_memory(second["a"], np.frombuffer(sent[1][1], np.uint8))


@pytest.mark.parametrize("protocol", PROTOCOLS[:4])
def test_a_layout_does_not_get_past_another_models_limits(protocol):
    sent = encode(protocol, [("a", "FP32", [1], [1]), ("b", "FP32", [1], [1])])
    decode(*sent)
    token = active_limits.set(RequestLimits(tensors=1))
    try:
        assert "limit of 1 tensors" in echo(sent)
    finally:
        active_limits.reset(token)


@pytest.mark.parametrize("is_raw", [True, False])
@pytest.mark.parametrize("count", [0, 1, 32, 5000])
@pytest.mark.parametrize("id", [None, "é" * 100])
def test_a_grpc_reply_has_the_bytes_that_protobuf_would_write(is_raw, count, id):
    tensors = [Tensor("y", "FP32", np.arange(count, dtype=np.float32)), Tensor("z", "BYTES", objects([b"ab"]))]
    outputs = [{"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape} for tensor in tensors]
    expected = {"model_name": "m", "model_version": "1", "id": id, "outputs": outputs}
    if is_raw:
        expected["raw_output_contents"] = [tensors[0].data.tobytes(), b"\x02\0\0\0ab"]
    else:
        outputs[0]["contents"] = {"fp32_contents": range(count)}
        outputs[1]["contents"] = {"bytes_contents": [b"ab"]}
    answer = Answer("m", "1", Request({}, id), tensors, {})
    form = "raw" if is_raw else "typed"
    _, unary = decode(*encode(f"grpc {form}", [("a", "FP32", [1], [1])]))
    assert unary(answer).body == message_class("ModelInferResponse")(**expected).SerializeToString()

    _, streamed = decode(*encode(f"grpc_stream {form}", [("a", "FP32", [1], [1])]))
    expected["parameters"] = as_grpc_parameters({"triton_final_response": True})
    whole = message_class("ModelStreamInferResponse")(infer_response=expected)
    assert streamed(answer).body == whole.SerializeToString()


def test_a_grpc_request_with_large_parameters_is_not_remembered(monkeypatch):
    monkeypatch.setattr(layouts, "known", {})
    _, body, _ = encode("grpc raw", [("a", "FP32", [1], [1])], None, {"p": "x" * layouts.MAX_KEY_BYTES})
    assert protobuf.decode_request(body)[0].layout is None
    assert not layouts.known
