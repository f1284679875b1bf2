"""Each kind of archive, packed by the released commit, gets from today's code the replies that it got from that one."""

import base64
import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from model_archiver import ModelArchiver, ModelArchiverConfig

from benchmarks import released
from support import MODELS
from support.bodies import body, tensor
from support.servers import Server
from support.tiny_models import encode, labels, picture, tiny_bert, tiny_causal, tiny_resnet

pytestmark = pytest.mark.slow

PACK = """
import json, sys
from pathlib import Path
from v2serve.archives import writer
assert writer.__file__.startswith(sys.argv[1])
for recipe in json.load(sys.stdin):
    paths = {key: Path(recipe[key]) for key in ("config", "model_file") if key in recipe}
    writer.pack(writer.Recipe(**recipe | paths), Path(sys.argv[2]), lambda _: None)
"""
TEXTS = ["A cat.", "", "The quick brown fox jumps over the lazy dog.", "été 猫", "word " * 600]
DIGIT = np.random.default_rng(0).random((1, 1, 28, 28), np.float32)
FILES = [base64.b64encode(encode(picture(*size, 0), "JPEG")).decode() for size in ((500, 375), (60, 333))]
REQUESTS = {
    "own": [body(tensor("x", [1, 2, 3]), id="a", extra=[1]), body(tensor("x", [1]), act="raise"), b"{"],
    "bundled": [body(tensor("text", TEXTS)), body(tensor("text", [1]))],
    "subclassed": [body(tensor("text", TEXTS))],
    "stock": [body(tensor("input-0", DIGIT[0]), id="a"), body(tensor("x", [1.0]))],
    "wrapped": [body(tensor("a", [3]), tensor("b", [10]), id="a")],
    "module": [body(tensor("x", DIGIT)), body(tensor("x", np.repeat(DIGIT, 5, 0)))],
    "embedding": [body(tensor("text", TEXTS), dimensions=4), body(tensor("text", TEXTS), truncate=False)],
    "pipeline": [body(tensor("text", TEXTS), top_k=2)],
    "generation": [
        body(tensor("text", TEXTS[:3]), max_new_tokens=5),
        body(tensor("text", "A"), top_p=0.9, seed=3, temperature=1),
    ],
    "image": [body(tensor("image", FILES), top_k=3), body(tensor("image", ["AAAA"]))],
}
EMBEDDINGS = [
    {"model": "embedding", "input": TEXTS, "dimensions": 3},
    {"input": "A cat.", "user": {"model": "own"}, "model": "embedding"},
    {"model": "embedding", "input": [[1]]},
    {"model": "embedding", "input": "a", "encoding_format": "hex"},
    {"model": "own", "input": "a"},
    {"model": "absent", "input": "a"},
    {"model": 1, "input": "a"},
    b"[]",
    b'{"model": "embedding", ',
]
ADDED = {"truncated", "truncated_rows", "text_pair", "logprobs", "tokens"}
REWORDED = {
    'object with "model"': 'object with "model" and "input"',
    "PNG, JPEG, WebP, GIF, BMP or TIFF": "PNG, JPEG or WebP",
    ", and 'truncate' is false": "",
    ". LangChain's OpenAIEmbeddings sends them unless it is given check_embedding_ctx_length=False": "",
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    if not released.is_in_history():
        pytest.skip(f"needs commit {released.COMMIT} in the clone's history")
    folder = tmp_path_factory.mktemp("released")
    store, environment = folder / "store", os.environ | released.check_out(folder / "code")
    digits, weights = str(MODELS / "stock/digits_model.py"), str(folder / "digits.pt")
    torch.save(runpy.run_path(digits)["Digits"]().state_dict(), weights)
    inputs = {"x": {"datatype": "FP32", "shape": [-1, 1, 28, 28]}}
    config = folder / "model.yaml"
    config.write_text(json.dumps({"precision": "fp16", "batching": {"buckets": [1, 4]}, "handler": {"inputs": inputs}}))
    bert = tiny_bert(folder / "bert", "BertModel")
    recipes = {
        "own": {"handler": str(MODELS / "lab.py")},
        "bundled": {"handler": str(MODELS / "words.py"), "bundle": True},
        "subclassed": {"handler": str(MODELS / "subclassed.py"), "model": bert},
        "wrapped": {"handler": str(MODELS / "stock/pairs_handler.py"), "batch_multi_input": True},
        "module": {"model": weights, "model_file": digits, "config": str(config)},
        "embedding": {"model": bert},
        "pipeline": {"model": tiny_bert(folder / "sst", "BertForSequenceClassification", **labels("no", "yes"))},
        "generation": {"model": tiny_causal(folder / "gpt", "GPT2")},
        "image": {"model": tiny_resnet(folder / "resnet")},
    }
    listed = json.dumps([{"name": name, "handler": name, **recipe} for name, recipe in recipes.items()])
    command = [sys.executable, "-P", "-c", PACK, folder, store]
    subprocess.run(command, input=listed, text=True, env=environment, check=True)
    stock = {"handler": str(MODELS / "stock/digits_handler.py"), "model_file": digits, "serialized_file": weights}
    ModelArchiver.generate_model_archive(
        ModelArchiverConfig(model_name="stock", version="1.0", export_path=str(store), **stock)
    )
    with Server(store, command=[*released.COMMAND, "start"], env=environment) as then, Server(store) as now:
        yield then, now


def assert_same(now, then):
    """Equal, but for float rounding and the id of the worker's process."""
    assert type(now) is type(then)
    if isinstance(then, dict) and then.get("name") != "pid":
        assert list(now) == list(then)
        assert_same(list(now.values()), list(then.values()))
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_same(*pair)
    elif not isinstance(then, dict):
        assert now == (pytest.approx(then, abs=1e-4) if isinstance(then, float) else then)


def as_released(value):
    """A reply without what has been added since."""
    if isinstance(value, list):
        return [as_released(own) for own in value if not (isinstance(own, dict) and own.get("name") in ADDED)]
    if isinstance(value, dict):
        kept = {key: as_released(own) for key, own in value.items() if key not in ADDED}
        return {key: own for key, own in kept.items() if own or not value[key]}
    for added, was in REWORDED.items() if isinstance(value, str) else ():
        value = value.replace(added, was)
    return value


def ask_both(servers, method, path, sent=None):
    then, now = (server.request(method, path, sent) for server in servers)
    assert_same([now.status, as_released(now.json)], [then.status, then.json])
    return now.status


@pytest.mark.parametrize("name", REQUESTS)
def test_a_released_archive_gives_the_released_replies(servers, name):
    assert ask_both(servers, "GET", f"/v2/models/{name}") == 200
    statuses = [ask_both(servers, "POST", f"/v2/models/{name}/infer", sent) for sent in REQUESTS[name]]
    assert statuses[0] == 200


def test_openais_route_gives_the_released_replies(servers):
    statuses = [ask_both(servers, "POST", "/v1/embeddings", sent) for sent in EMBEDDINGS]
    assert statuses == [200, 200, 400, 400, 400, 404, 400, 400, 400]
