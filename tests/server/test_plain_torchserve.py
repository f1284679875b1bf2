"""Our archives on a stock TorchServe, with no front."""

import asyncio
import importlib.metadata
import os
import subprocess
import venv
from functools import partial
from pathlib import Path

import kserve
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from packaging.requirements import Requirement
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support import ROOT
from support.bodies import body, tensor
from support.packing import pack
from support.servers import PlainTorchServe, together
from support.tiny_models import SST2
from support.wire import CASES, check_case, encode_case

pytestmark = pytest.mark.slow

TEXTS = [
    "Wonderful.",
    "A dull, plodding film.",
    "I could not stop smiling, from the first scene to the last!",
    "Meh",
    "Ni été ni 猫",
]
ON_TORCHSERVE = [case for case in CASES if case["name"] not in ("curl's default content type", "unknown model")]


@pytest.fixture(scope="module")
def server(java, tmp_path_factory):
    store = tmp_path_factory.mktemp("plain") / "store"
    pack(store, "sentiment", "counted_sentiment.py", model=SST2, extra_files=[ROOT / "examples/sentiment/handler.py"])
    pack(store, "lab", "lab.py")
    pack(store, "speller", "speller.py")
    # As KServe's stock runtime starts it. A low limit shows that the worker reads the server's own.
    properties = {"enable_envvars_config": "true", "max_response_size": "1000000"}
    with PlainTorchServe(store, env={"TS_SERVICE_ENVELOPE": "kservev2"}, **properties) as running:
        yield running


def test_a_streams_chunks_are_joined(server):
    answers = together([partial(server.infer, "speller", body(tensor("word", [text]))) for text in TEXTS])
    assert [answer["letter"].item() for answer in answers] == TEXTS


def by_triton(server, texts, parameters):
    given = triton.InferInput("text", [len(texts)], "BYTES").set_data_from_numpy(np.array(texts, object))
    with triton.InferenceServerClient(f"127.0.0.1:{server.http}") as client:
        result = client.infer("sentiment", [given], parameters=parameters)
    return (
        [label.decode() for label in result.as_numpy("label")],
        result.as_numpy("scores"),
        result.get_response()["parameters"],
    )


def by_kserve(server, texts, parameters):
    async def send():
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        request = kserve.InferRequest(
            "sentiment", [kserve.InferInput("text", [len(texts)], "BYTES", texts)], parameters=parameters
        )
        try:
            return await client.infer(f"http://127.0.0.1:{server.http}", request, model_name="sentiment")
        finally:
            await client.close()

    result = asyncio.run(send())
    return (
        list(result.get_output_by_name("label").data),
        result.get_output_by_name("scores").as_numpy(),
        result.parameters,
    )


def by_json(server, texts, parameters):
    answer = server.infer("sentiment", body(tensor("text", texts), **parameters))
    return answer["label"].tolist(), answer["scores"], answer.json["parameters"]


def test_32_concurrent_clients_each_get_what_the_model_gives_them_alone(server):
    good = [((TEXTS * 2)[n % 5 : n % 5 + 1 + n % 4], {"temperature": 0.5 + n / 4}) for n in range(30)]
    calls = [partial((by_triton, by_kserve, by_json)[n % 3], server, *request) for n, request in enumerate(good)]
    calls.insert(9, lambda: server.infer("sentiment", body({**tensor("text", ["a"]), "shape": [2]})))
    calls.insert(20, lambda: server.infer("sentiment", body(tensor("text", ["a"]), explode=True)))
    results = together(calls)
    exploded, malformed = results.pop(20), results.pop(9)
    assert (malformed.status, exploded.status) == (400, 500)
    assert "'text'" in malformed.error
    assert "RuntimeError" in exploded.error

    tokenizer, model = AutoTokenizer.from_pretrained(SST2), AutoModelForSequenceClassification.from_pretrained(SST2)
    for (texts, parameters), (labels, scores, _) in zip(good, results, strict=True):
        with torch.inference_mode():
            logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        np.testing.assert_allclose(scores, (logits / parameters["temperature"]).softmax(-1), atol=1e-5)
        assert labels == [model.config.id2label[index] for index in logits.argmax(-1).tolist()]
    assert max(reply["company"] for _, _, reply in results) > 1


def test_nothing_kills_the_worker(server):
    def send(**parameters):
        return server.infer("lab", body(tensor("x", [4]), binary_data_output="blob" in parameters, **parameters))

    pid = send()["pid"]
    assert send(blob=999_000).status == 200
    oversized = send(blob=1_000_000)
    assert oversized.status == 413
    assert "limit of 1000000" in oversized.error
    assert [send(act=act).status for act in ("raise", "exit", "surrogate")] == [500] * 3
    assert server.infer("lab", b'{"id": "\\ud800\\n", "inputs": [{"name": "\xff"}]}').status == 400
    assert server.infer("lab", b"[" * 100_000, {"Content-Type": "text/plain"}).status == 400
    lost = server.infer("lab", b'{"inputs": []}', {"Content-Type": "application/x-www-form-urlencoded"})
    assert "Content-Type: application/json" in lost.error
    assert send()["pid"] == pid


def test_the_limit_is_for_each_reply_not_for_the_batch(server):
    calls = [partial(server.infer, "lab", body(tensor("x", [n]), blob=400_000, sleep=0.2)) for n in range(8)]
    assert [answer["y"].tolist() for answer in together(calls)] == [[2 * n] for n in range(8)]


def bare_python(folder):
    """A Python that has TorchServe, torch, numpy and PyYAML, what they require, and nothing else."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    pending, seen = ["torchserve", "torch", "numpy", "PyYAML"], set()
    while pending:
        try:
            found = importlib.metadata.distribution(pending.pop())
        except importlib.metadata.PackageNotFoundError:
            continue
        if found.name not in seen:
            seen.add(found.name)
            needs = map(Requirement, found.requires or ())
            pending += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                source = Path(found.locate_file(top))
                if top == "ts":  # it starts its workers by its own real path
                    subprocess.run(["cp", "-r", source, packages], check=True)
                elif not (packages / top).exists():
                    os.symlink(source, packages / top)
    return folder / "bin/python"


def test_a_bundle_serves_where_only_torch_numpy_and_pyyaml_are_installed(java, tmp_path):
    python = bare_python(tmp_path / "bare")
    absent = "from importlib.util import *; assert not any(map(find_spec, ['v2serve', 'orjson', 'ml_dtypes']))"
    subprocess.run([python, "-I", "-c", absent], check=True)
    for name in ("echo", "words"):
        pack(tmp_path / "store", name, f"{name}.py", bundle=True)
    with PlainTorchServe(tmp_path / "store", python, service_envelope="kservev2") as server:
        answers = together(
            [partial(server.infer, case.get("model", "echo"), *encode_case(case)) for case in ON_TORCHSERVE]
        )
    for case, answer in zip(ON_TORCHSERVE, answers, strict=True):
        check_case(case, answer)
