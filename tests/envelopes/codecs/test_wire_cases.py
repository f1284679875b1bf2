import json
import runpy

import numpy as np
import pytest

from support import MODELS
from support.torchserve_worker import Loaded, run_batch
from support.wire import CASES, check_case, encode_case
from v2serve.envelopes import KServeV2Envelope
from v2serve.envelopes.codecs import json_reader, json_writer
from v2serve.handlers import Handler, Spec

FOR_THE_ENVELOPE = [case for case in CASES if case["name"] not in ("curl's default content type", "unknown model")]


@pytest.fixture(params=["fast", "fallback"])
def models(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(json_reader, "FAST", False)
        monkeypatch.setattr(json_writer, "FAST", False)
    return {name: Loaded(runpy.run_path(MODELS / f"{name}.py")[name.title()]) for name in ("echo", "words")}


@pytest.mark.parametrize("case", FOR_THE_ENVELOPE, ids=lambda case: case["name"])
def test_alone(models, case):
    body, headers = encode_case(case)
    check_case(case, models[case.get("model", "echo")](body, headers=[headers])[0])


def test_all_in_one_batch(models):
    for name, model in models.items():
        cases = [case for case in FOR_THE_ENVELOPE if case.get("model", "echo") == name]
        bodies, headers = zip(*map(encode_case, cases), strict=True)
        for case, answer in zip(cases, model(*bodies, headers=headers), strict=True):
            check_case(case, answer)


def test_our_copy_has_every_shared_case(shared):
    assert all(json.loads(line) in CASES for line in (shared / "wire/cases.jsonl").read_text().splitlines())


def decode(path):
    seen = []
    envelope = KServeV2Envelope(lambda requests, _: [seen.append(request) or 0 for request in requests])
    assert run_batch(envelope.handle, [path.read_bytes()])[0].status == 200
    return seen[0]


def test_samples_decode_as_their_senders_meant(shared):
    samples = shared / "samples"
    iris = decode(samples / "iris-input.json")["input-0"]
    assert iris.dtype == np.float32
    np.testing.assert_allclose(iris, [[6.8, 2.8, 4.8, 1.4], [6.0, 3.4, 4.5, 1.6]])

    mnist = decode(samples / "mnist_v2_tensor.json")
    sent = json.loads((samples / "mnist_v2_tensor.json").read_text())
    assert mnist.id == sent["id"]
    np.testing.assert_array_equal(mnist["input-0"], np.float32(sent["inputs"][0]["data"]).reshape(1, 28, 28))

    bert = decode(samples / "bert_tensor_v2.json")
    assert [tensor.shape for tensor in bert.inputs.values()] == [(150,), (150,)]
    assert bert["input_ids"][:8].tolist() == [101, 2023, 2095, 2449, 2003, 2204, 102, 0]


@pytest.mark.parametrize(
    ("file", "encoding", "start"),
    [
        ("bert_bytes_v2.json", "utf-8", "this year business is good"),
        ("text_embedding_input_v2.json", "utf-8", "This is an example sentence."),
        ("mnist_v2_bytes.json", "base64", b"\x89PNG\r\n"),
    ],
)
def test_samples_of_bytes_reach_a_sole_input_as_one_row(shared, file, encoding, start):
    class Sole(Handler):
        inputs = {"data": Spec("BYTES", [-1], encoding=encoding)}

        def forward(self, batch):
            return {"matches": [row.startswith(start) for row in batch["data"]]}

    assert Loaded(Sole)((shared / "samples" / file).read_bytes())[0]["matches"].tolist() == [True]
