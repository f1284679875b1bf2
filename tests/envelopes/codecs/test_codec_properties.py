import json
from contextlib import suppress
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.bodies import pack_bytes
from v2serve.envelopes import Request, Tensor, V2Error
from v2serve.envelopes.codecs import json_reader, json_writer
from v2serve.envelopes.codecs.descriptors import message_class
from v2serve.envelopes.codecs.v2 import layouts, protobuf, rest
from v2serve.envelopes.datatypes import DTYPES, cast, objects, widen
from v2serve.envelopes.messages import Answer
from v2serve.envelopes.stock.rows import as_sent


@st.composite
def tensors(draw):
    datatype = draw(st.sampled_from(sorted(DTYPES)))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    count = int(np.prod(shape))
    if datatype == "BYTES":
        flat = objects([text.encode() for text in draw(st.lists(st.text(max_size=5), min_size=count, max_size=count))])
    else:
        size = count * DTYPES[datatype].itemsize
        bits = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
        flat = bits % 2 == 1 if datatype == "BOOL" else bits.view(DTYPES[datatype])
    return Tensor("t", datatype, flat.reshape(shape))


def fingerprint(tensor):
    """Equal for equal values: -0.0 is not 0.0, and every NaN is one."""
    return tensor.datatype, tensor.data.dtype, tensor.shape, repr(widen(tensor.data).tolist()), tensor.parameters


def path(fast):
    return mock.patch.object(json_reader, "FAST", fast), mock.patch.object(json_writer, "FAST", fast)


@settings(max_examples=400)
@given(tensors(), st.booleans(), st.booleans(), st.booleans())
def test_rest_round_trips(tensor, binary, fast_writer, fast_reader):
    request = Request({}, parameters={"binary_data_output": binary})
    with path(fast_writer)[1], np.errstate(invalid="ignore"):
        reply = rest.encode_reply(Answer("m", "1", request, [tensor], {}))
        with path(fast_reader)[0]:
            back = rest.decode_reply(reply.body, reply.json_length)[0]["t"]
        assert fingerprint(back)[:4] == fingerprint(tensor)[:4]


@settings(max_examples=300)
@given(tensors(), st.booleans())
def test_grpc_round_trips_raw_and_typed(tensor, large):
    raw = pack_bytes(tensor.data.flat) if tensor.datatype == "BYTES" else tensor.data.tobytes()
    entry = {"name": "t", "datatype": tensor.datatype, "shape": tensor.shape}
    sent = message_class("ModelInferRequest")(
        model_name="m", id="i" * 40_000 * large, inputs=[entry], raw_input_contents=[raw]
    )
    whole = sent.SerializeToString()
    for cut in (1, 2, len(whole) - len(raw) - 1, len(whole) - 1, len(whole)):
        assert protobuf.read_route([whole[:cut], whole[cut:]]) == ("m", "")
        assert protobuf.read_route([whole[:cut], whole[cut:], b"\n\x04last"]) == ("last", "")
    request, encode = protobuf.decode_request(sent.SerializeToString())
    answer = Answer("m", "1", request, [request.inputs["t"]], {})
    assert list(message_class("ModelInferResponse").FromString(encode(answer).body).raw_output_contents) == [raw]

    typed = message_class("ModelInferResponse").FromString(protobuf._encode_reply(answer).body)
    assert bool(typed.raw_output_contents) == (tensor.datatype in ("FP16", "BF16"))
    entry["contents"] = typed.outputs[0].contents
    again = message_class("ModelInferRequest")(inputs=[entry], raw_input_contents=typed.raw_output_contents)
    with np.errstate(invalid="ignore"):
        assert fingerprint(protobuf.decode_request(again.SerializeToString())[0].inputs["t"]) == fingerprint(tensor)


numbers = st.integers(-2, 300) | st.integers(-(2**65), 2**65) | st.floats() | st.sampled_from([0, 1, 2.0, -0.0])
leaves = numbers | st.none() | st.booleans() | st.sampled_from(["NaN", "-Infinity", "[", "a", "\ud800", "\0"])
anything = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=8,
)
nests = st.recursive(numbers, lambda inner: st.lists(inner, max_size=3), max_leaves=8)
entries = st.fixed_dictionaries(
    {
        "name": st.sampled_from("abc"),
        "datatype": st.sampled_from([*DTYPES, "fp32"]),
        "shape": st.sampled_from([-1, [-1], [-1, 1], [-1, 2], [2, -1], [-1, 0], [2], [1, -1, 2], []]),
        "data": nests | st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=2), max_size=3) | anything,
    },
    optional={"parameters": st.dictionaries(st.sampled_from(["p", "binary_data_size"]), anything, max_size=1)},
)
wild_entries = st.dictionaries(st.sampled_from(["name", "datatype", "shape", "data", "parameters"]), anything)
documents = st.fixed_dictionaries({"inputs": st.lists(entries, min_size=1, max_size=2)}) | st.fixed_dictionaries(
    {"inputs": st.lists(st.builds(dict.__or__, entries, wild_entries), max_size=2) | anything},
    optional={"id": anything, "parameters": anything, "outputs": anything | st.lists(wild_entries, max_size=2)},
)


def outcome(sent, length=None):
    try:
        request = rest.decode_request(sent, length)
    except V2Error as error:
        assert error.kind.http == 400
        return error.body()
    return repr([request.id, request.parameters, request.outputs, *map(fingerprint, request.inputs.values())])


@settings(max_examples=1500)
@given(documents)
def test_the_fast_path_the_fallback_and_a_parsed_body_agree(document):
    sent = json.dumps(document).encode()
    fast = outcome(sent)
    with mock.patch.object(json_reader, "_PIECE_BYTES", 1):
        assert outcome(sent) == fast
    with path(False)[0]:
        assert outcome(sent) == fast
    assert outcome(json.loads(sent)) == fast


def outcome_after(earlier, sent, length=None):
    """The outcome for a worker that has read only these before."""
    with mock.patch.object(layouts, "known", {}):
        for body in earlier:
            outcome(body, length)
        return outcome(sent, length)


small = st.lists(st.integers(0, 1), min_size=2, max_size=2)


@settings(max_examples=1000)
@given(st.lists(st.tuples(entries, small | st.lists(small, max_size=2)), min_size=1, max_size=2))
def test_json_reads_the_same_after_a_request_of_its_layout(inputs):
    sent = json.dumps({"inputs": [entry for entry, _ in inputs]}).encode()
    earlier = json.dumps({"inputs": [{**entry, "data": data} for entry, data in inputs]}).encode()
    for first, second in ((earlier, sent), (sent, earlier), (sent, sent)):
        assert outcome_after([first], second) == outcome_after([], second)


@settings(max_examples=400)
@given(st.lists(tensors(), min_size=1, max_size=2), st.data())
def test_binary_reads_the_same_after_a_request_of_its_layout(inputs, data):
    tail = []
    header = json_writer.dumps(
        {"inputs": [rest.encode_tensor(tensor, tail) | {"name": str(n)} for n, tensor in enumerate(inputs)]}
    )
    size = len(b"".join(tail))
    sent, length = header + data.draw(st.binary(min_size=max(0, size - 1), max_size=size + 1)), str(len(header))
    with np.errstate(invalid="ignore"):
        assert outcome_after([header + b"".join(tail)], sent, length) == outcome_after([], sent, length)


@pytest.mark.parametrize(("value", "remembered"), [(1, True), ({"deep": [1]}, False)])
def test_what_a_handler_does_to_its_request_never_reaches_the_next_of_that_layout(monkeypatch, value, remembered):
    monkeypatch.setattr(layouts, "known", {})
    extra = {"parameters": {"p": value}}
    for number in range(3):
        entry = {"name": "a", "datatype": "INT8", "shape": [1], "data": [number], **extra}
        request = rest.decode_request(json.dumps({"inputs": [entry], "outputs": [{"name": "y", **extra}], **extra}))
        levels = [request.parameters, request.inputs["a"].parameters, request.outputs["y"]]
        assert (request["a"].tolist(), request.params, levels) == ([number], {}, [{"p": value}] * 3)
        for level in levels:
            if remembered:
                level["p"] = "changed"
            else:
                level["p"]["deep"].append(2)
        request.params["q"] = request.outputs["z"] = {}
    assert bool(layouts.known) == remembered


ids = st.sampled_from(['"a"', '"b"', '""', '"a?"', '"é"', r'"a\"b"', r'"\u0061"', '"a\tb"', '"a","x":"b"', "7", "null"])
id_places = st.lists(st.sampled_from(['"id":%s', '"id" : %s', '"parameters":{"id":%s}', r'"a\"id":%s']), max_size=3)


@settings(max_examples=1000)
@given(id_places, st.data())
def test_each_request_keeps_its_own_id_after_others_of_its_layout(places, data):
    template = "{" + ",".join([*places, '"inputs":[{"name":"a","datatype":"INT8","shape":[1],"data":[1]}]']) + "}"
    alike = template % (('"a"',) * len(places))
    earlier, sent = (template % tuple(data.draw(ids | st.just('"a"')) for _ in places) for _ in range(2))
    assert outcome_after([alike, earlier], sent) == outcome_after([], sent)


def test_requests_that_differ_in_their_ids_share_a_layout(monkeypatch):
    monkeypatch.setattr(layouts, "known", {})
    entry = {"name": "a", "datatype": "INT8", "shape": [1], "data": [1]}
    rest.decode_request(json.dumps({"id": "first", "inputs": [entry]}))
    monkeypatch.setattr(rest, "_decode_document", None)
    for sent in ("3f2a-9c", "", "with {braces}, and spaces"):
        assert rest.decode_request(json.dumps({"id": sent, "inputs": [entry]})).id == sent


def test_few_layouts_are_remembered(monkeypatch):
    monkeypatch.setattr(layouts, "known", {})
    for number in range(500):
        entry = {"name": f"input {number}", "datatype": "INT8", "shape": [1], "data": [1]}
        assert list(rest.decode_request(json.dumps({"inputs": [entry]})).inputs) == [entry["name"]]
    assert 0 < len(layouts.known) <= layouts.MAX_LAYOUTS


@pytest.mark.parametrize("last", [b"7", b"null", b"[7]", b"", b",7", b"7],[8", b"7]", b"1e999"])
def test_a_long_list_reads_the_same_in_pieces_whatever_it_ends_with(last):
    numbers = json.dumps(np.random.default_rng(0).random(30_000).tolist())[1:-1].encode()
    sent = b'{"inputs":[{"name":"a","datatype":"FP64","shape":[-1],"data":[%s,%s]}]}' % (numbers, last)
    fast = outcome(sent)
    with path(False)[0]:
        assert outcome(sent) == fast
    assert isinstance(fast, str) == (last in (b"7", b"null"))


def test_a_repeated_key_reads_the_same_on_both_paths():
    sent = b'{"inputs":[{"name":"a","datatype":"INT8","shape":[1],"data":[1],"data":[2]}]}'
    assert rest.decode_request(sent)["a"].tolist() == [2]


@pytest.mark.parametrize(
    "sent",
    [
        b'{"parameters":{"data":[1,2]},"inputs":[{"name":"a","datatype":"INT8","shape":[1],"data" : [3]}]}',
        b'{"inputs":[{"data":[3],"name":"a","datatype":"INT8","shape":[1],"parameters":{"data":[[1],{}]}}]}',
        b'{"id":"\\"data\\":[1]","inputs":[{"name":"a","datatype":"INT8","shape":[1],"x\\"data":[1],"data":[3]}]}',
        b'{"inputs":[{"name":"a","datatype":"INT8","shape":[1],"d\\u0061ta":[3]}],"parameters":{"a\\u0000b":1}}',
        b'{"inputs":[{"name":"a","datatype":"INT8","shape":[1],"data":[1],"data":3}]}',
    ],
)
def test_what_only_looks_like_an_inputs_data_is_left_as_it_is(sent):
    assert rest.decode_request(sent)["a"].reshape(-1).tolist() == [3]
    assert outcome(sent) == outcome(json.loads(sent))
    other = sent.replace(b"[1", b"[5")
    assert outcome_after([sent], other) == outcome(json.loads(other))


def mutate(original, edits):
    damaged = bytearray(original)
    for position, replacement in edits:
        position %= len(damaged) + 1
        damaged[position : position + 1] = replacement
    return bytes(damaged)


edits = st.lists(
    st.tuples(st.integers(0, 400), st.binary(max_size=2) | st.sampled_from([b"[", b"]", b"-", b"9e9"])), max_size=3
)


@settings(max_examples=800)
@given(tensors(), st.booleans(), edits, st.none() | st.text("0129-²", max_size=3))
def test_damaged_bodies_raise_only_v2_errors(tensor, binary, edits, wrong_length):
    tail = [] if binary else None
    with np.errstate(invalid="ignore"):
        header = json_writer.dumps({"inputs": [rest.encode_tensor(tensor, tail)]})
        sent = mutate(header + b"".join(tail or []), edits)
        length = wrong_length or (str(len(header)) if binary else None)
        fast = outcome(sent, length)
        with mock.patch.object(json_reader, "_PIECE_BYTES", 2):
            assert outcome(sent, length) == fast
        with path(False)[0]:
            assert outcome(sent, length) == fast


@settings(max_examples=500)
@given(edits, st.booleans())
def test_damaged_protobuf_raises_only_v2_errors(edits, large):
    count = 10_000 if large else 2
    entry = {"name": "t", "datatype": "FP32", "shape": [count], "parameters": {"p": {"int64_param": 1}}}
    sent = message_class("ModelInferRequest")(model_name="m", inputs=[entry], raw_input_contents=[bytes(4 * count)])
    damaged = mutate(sent.SerializeToString(), [(position % 50, text) for position, text in edits])
    with suppress(V2Error):
        protobuf.read_route([damaged[:60], damaged[60:]])
        request, _ = protobuf.decode_request(damaged)
        assert list(request.inputs) == [entry.name for entry in type(sent).FromString(damaged).inputs]


def test_deep_nesting_is_refused():
    assert b"deep" in outcome(b'{"inputs":' + b"[" * 100_000 + b"]" * 100_000 + b"}")
    entry = b'{"name":"a","datatype":"FP32","shape":[1],"data":' + b"[" * 500 + b"1" + b"]" * 500 + b"}"
    assert b"input 'a'" in outcome(b'{"inputs":[' + entry + b"]}")


def test_bf16_rounds_as_ml_dtypes_does():
    values = np.random.default_rng(0).integers(0, 0x7F00_0000, 100_000, np.uint32).view(np.float32)
    values = np.concatenate([values, -values, np.float32([1.00390625, 1.01171875, np.inf])])  # two exact ties
    assert cast(values, "BF16").tobytes() == values.astype(ml_dtypes.bfloat16).tobytes()


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters() | st.sampled_from("\0\ud800"))
)
DOCUMENTS = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(SCALARS.map(str), inner), max_leaves=10
)


@given(DOCUMENTS | st.lists(SCALARS))
def test_a_stock_handlers_json_is_read_and_written_as_the_standard_library_does(document):
    assert repr(json_reader.loads(text := json.dumps(document).encode())) == repr(json.loads(text))
    assert as_sent([document]) == json.dumps([document], indent=2).encode()
    assert isinstance(document, str) or as_sent(document) == json.dumps(document, indent=2).encode()


@pytest.mark.parametrize(
    "text", ['{"a": 1, "a": 2}', "-0", "-0.0", "1e400", "1E-400", "18446744073709551616", "\ufeff[1]", "1" * 30]
)
def test_unusual_json_is_read_as_the_standard_library_does(text):
    assert repr(json_reader.loads(text.encode())) == repr(json.loads(text.encode()))
