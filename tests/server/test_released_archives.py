"""Each released commit packs each kind of archive, and today's code gives the replies that that commit gives."""

import base64
import json
import os
import re
import runpy
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

from devtools import released
from support import MODELS
from support.bodies import body, tensor
from support.packing import archive_for_torchserve
from support.servers import Server
from support.sounds import WHISPER, as_file, tone
from support.tiny_models import encode, from_the_hub, labels, picture, tiny_bert, tiny_causal, tiny_resnet

pytestmark = pytest.mark.slow

FIRST_RELEASE, SECOND_RELEASE = released.COMMITS
TEXTS = ["A cat.", "", "The quick brown fox jumps over the lazy dog.", "été 猫", "word " * 600]
DIGIT = np.random.default_rng(0).random((1, 1, 28, 28), np.float32)
FILES = [base64.b64encode(encode(picture(*size, 0), "JPEG")).decode() for size in ((500, 375), (60, 333))]
SOUND = base64.b64encode(as_file(tone(1))).decode()
REQUESTS = {
    "handler": [body(tensor("x", [1, 2, 3]), id="a", extra=[1]), body(tensor("x", [1]), act="raise"), b"{"],
    "bundled": [body(tensor("text", TEXTS)), body(tensor("text", [1]))],
    "stock": [body(tensor("input-0", DIGIT[0]), id="a"), body(tensor("x", [1.0]))],
    "wrapped": [body(tensor("a", [3]), tensor("b", [10]), id="a")],
    "module": [body(tensor("x", DIGIT)), body(tensor("x", np.repeat(DIGIT, 5, 0)))],
    "exported": [body(tensor("input", DIGIT[0, 0, :3, :4])), body(tensor("input", DIGIT[0, 0, :1, :5]))],
    "embedding": [body(tensor("text", TEXTS), dimensions=4), body(tensor("text", TEXTS), truncate=False)],
    "pipeline": [body(tensor("text", TEXTS), top_k=2)],
    "generation": [
        body(tensor("text", TEXTS[:3]), max_new_tokens=5),
        body(tensor("text", "A"), top_p=1e-9, seed=3, temperature=1, max_new_tokens=5),
    ],
    "image": [body(tensor("image", FILES), top_k=3), body(tensor("image", ["AAAA"]))],
    "rerank": [body(tensor("query", ["A cat?"]), tensor("document", TEXTS))],
    "speech": [body(tensor("audio", [SOUND]), language="en"), body(tensor("audio", ["AAAA"]))],
}
NOT_IN_FIRST_RELEASE = {"rerank", "speech"}
EMBEDDINGS = [
    {"model": "embedding", "input": TEXTS, "dimensions": 3},
    {"input": "A cat.", "user": {"model": "handler"}, "model": "embedding"},
    {"model": "embedding", "input": [[1]]},
    {"model": "embedding", "input": "a", "encoding_format": "hex"},
    {"model": "handler", "input": "a"},
    {"model": "absent", "input": "a"},
    {"model": 1, "input": "a"},
    b"[]",
    b'{"model": "embedding", ',
]
# The fields and the optional outputs that each release lacks.
ADDED = {SECOND_RELEASE: {"properties", "cached_tokens", "tool_calls", "reasoning_content"}}
ADDED[SECOND_RELEASE] |= {"segment_details", "word", "word_times"}
ADDED[FIRST_RELEASE] = ADDED[SECOND_RELEASE] | {"truncated", "truncated_rows", "text_pair", "logprobs", "tokens"}
# An error lists the formats of pictures or sound that are read, and those have grown.
FORMATS = re.compile("(?<=expected a )(PNG|WAV).*(?=, got)")
# The second release reworded these messages.
REWORDED = {
    'object with "model"': 'object with "model" and "input"',
    ", and 'truncate' is false": "",
    ". LangChain's OpenAIEmbeddings sends them unless it is given check_embedding_ctx_length=False": "",
}


class Pair(NamedTuple):
    commit: str
    then: Server
    now: Server


def tiny_whisper(folder):
    torch.manual_seed(0)
    real = from_the_hub(WHISPER)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig.from_pretrained(real, d_model=16, init_std=0.5, **sizes)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig.from_pretrained(real, max_new_tokens=6)
    model.save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(real).save_pretrained(folder)
    return str(folder)


def exported_program(file):
    rows = {"input": {0: torch.export.Dim("rows")}}
    torch.export.save(torch.export.export(torch.nn.Linear(4, 2), (torch.ones(2, 4),), dynamic_shapes=rows), file)
    return str(file)


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    digits, weights = str(MODELS / "stock/digits_model.py"), str(folder / "digits.pt")
    torch.save(runpy.run_path(digits)["Digits"]().state_dict(), weights)
    inputs = {"x": {"datatype": "FP32", "shape": [-1, 1, 28, 28]}}
    config = folder / "model.yaml"
    config.write_text(json.dumps({"precision": "fp16", "batching": {"buckets": [1, 4]}, "handler": {"inputs": inputs}}))
    fields = {
        "handler": {"handler": str(MODELS / "lab.py")},
        "bundled": {"handler": str(MODELS / "words.py"), "bundle": True},
        "wrapped": {"handler": str(MODELS / "stock/pairs_handler.py"), "batch_multi_input": True},
        "module": {"model": weights, "model_file": digits, "config": str(config)},
        "exported": {"handler": "module", "model": exported_program(folder / "linear.pt2")},
        "embedding": {"model": tiny_bert(folder / "bert", "BertModel")},
        "pipeline": {"model": tiny_bert(folder / "sst", "BertForSequenceClassification", **labels("no", "yes"))},
        "generation": {"model": tiny_causal(folder / "gpt", "GPT2")},
        "image": {"model": tiny_resnet(folder / "resnet")},
        "rerank": {"model": tiny_bert(folder / "reranker", "BertForSequenceClassification", num_labels=1)},
        "speech": {"model": tiny_whisper(folder / "whisper")},
    }
    return {name: {"name": name, "handler": name, **recipe} for name, recipe in fields.items()}


def kinds_of(commit):
    return [name for name in REQUESTS if commit != FIRST_RELEASE or name not in NOT_IN_FIRST_RELEASE]


@pytest.fixture(scope="module", params=released.COMMITS)
def servers(request, recipes, tmp_path_factory):
    commit = request.param
    if not released.is_in_history(commit):
        pytest.skip(f"needs commit {commit} in the clone's history")
    folder = tmp_path_factory.mktemp(commit)
    store, variables = folder / "store", released.check_out(folder / "code", commit)
    released.pack(variables, [recipes[name] for name in kinds_of(commit) if name != "stock"], store)
    files = {"model_file": recipes["module"]["model_file"], "serialized_file": recipes["module"]["model"]}
    archive_for_torchserve(store, "stock", "digits_handler.py", {"batchSize": 4, "maxBatchDelay": 1}, **files)
    command = [*released.COMMAND, "start", "--drain-delay", 0]
    with (
        Server(store, command=command, env=os.environ | variables, wait=False) as then,
        Server(store, wait=False) as now,
    ):
        for server in (then, now):  # The two servers load at the same time.
            server.wait_for(server.has_loaded, seconds=400)
        yield Pair(commit, then, now)


def assert_same(now, then):
    """Only the rounding of floats and the id of the worker's process may differ."""
    assert type(now) is type(then)
    if isinstance(then, dict) and then.get("name") != "pid":
        assert list(now) == list(then)
        assert_same(list(now.values()), list(then.values()))
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_same(*pair)
    elif not isinstance(then, dict):
        assert now == (pytest.approx(then, abs=1e-4) if isinstance(then, float) else then)


def as_released(value, commit):
    """Takes out of a reply what later releases added."""
    added = ADDED[commit]
    if isinstance(value, list):
        kept = [item for item in value if not (isinstance(item, dict) and item.get("name") in added)]
        return [as_released(item, commit) for item in kept]
    if isinstance(value, dict):
        kept = {key: as_released(item, commit) for key, item in value.items() if key not in added}
        return {key: item for key, item in kept.items() if item or not value[key]}
    if isinstance(value, str):
        for new, old in REWORDED.items() if commit == FIRST_RELEASE else ():
            value = value.replace(new, old)
        return FORMATS.sub("file", value)
    return value


def ask_both(servers, method, path, sent=None):
    then, now = servers.then.request(method, path, sent), servers.now.request(method, path, sent)
    released_reply = json.loads(FORMATS.sub("file", then.body.decode()))
    assert_same([now.status, as_released(now.json, servers.commit)], [then.status, released_reply])
    return now.status


@pytest.mark.parametrize("name", REQUESTS)
def test_a_released_archive_gives_the_released_replies(servers, name):
    status = ask_both(servers, "GET", f"/v2/models/{name}")
    if name not in kinds_of(servers.commit):
        assert status == 404
        return
    assert status == 200
    statuses = [ask_both(servers, "POST", f"/v2/models/{name}/infer", sent) for sent in REQUESTS[name]]
    assert statuses[0] == 200


def test_openais_route_gives_the_released_replies(servers):
    statuses = [ask_both(servers, "POST", "/v1/embeddings", sent) for sent in EMBEDDINGS]
    assert statuses == [200, 200, 400, 400, 400, 404, 400, 400, 400]
