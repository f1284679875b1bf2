"""Which files of a repository are downloaded."""

import json

import pytest

from v2serve.archives.errors import ArchiveError
from v2serve.archives.hub import download
from v2serve.archives.hub_files import needed_files

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
CONFIG = {"model_type": "any"}


def index_of(*shards):
    return {"weight_map": {f"layer{number}": shard for number, shard in enumerate(shards)}}


@pytest.mark.parametrize(
    ("needed", "spare", "contents"),
    [
        pytest.param(
            "model.safetensors tokenizer.json",
            "model.fp32-00001-of-00002.safetensors model.fp32-00002-of-00002.safetensors flax_model.msgpack "
            "model.safetensors.index.fp32.json pytorch_model.bin pytorch_model.bin.index.fp32.json "
            "pytorch_model.fp32-00001-of-00002.bin .gitattributes",
            {},
            id="whisper's variants",
        ),
        pytest.param(
            f"{INDEX} {' '.join(SHARDS)} params.json tokenizer.model.v3",
            "consolidated.safetensors consolidated.00.pth original/consolidated.00.pth original/model.safetensors "
            "metal/model.bin model-00001-of-00003.safetensors pytorch_model.bin.index.json "
            "pytorch_model-00001-of-00002.bin",
            {INDEX: index_of(*SHARDS)},
            id="shards, stale shards and the authors' format",
        ),
        pytest.param(
            "model.safetensors 2_Dense/pytorch_model.bin 3_Dense/model.safetensors colbert_linear.pt model.head.bin",
            "model_fp16.safetensors model.pt 3_Dense/pytorch_model.bin onnx/model.onnx checkpoint-500/model.safetensors"
            " optimizer.pt tf_model.h5",
            {},
            id="other layers stay",
        ),
        pytest.param("pytorch_model.bin adapter_model.safetensors", "adapter_model.bin", {}, id="an adapter"),
        pytest.param("pytorch_model.bin", "model.fp16.safetensors", {}, id="safetensors only as a variant"),
        pytest.param("model.safetensors", "pytorch_model.bin", {"config.json": [1]}, id="an unusual config"),
        pytest.param("consolidated.safetensors", "", {}, id="only consolidated"),
        pytest.param("original/model.safetensors", "", {}, id="only original"),
        pytest.param("model.fp16.safetensors", "", {}, id="only a variant"),
        pytest.param("model.safetensors model.pt", "", {"config.json": {}}, id="a program beside weights"),
        pytest.param(
            f"{INDEX} consolidated-1-of-2.safetensors model.safetensors-2-of-2.safetensors",
            "consolidated.safetensors",
            {INDEX: index_of("consolidated-1-of-2.safetensors", "model.safetensors-2-of-2.safetensors")},
            id="the index decides",
        ),
        pytest.param(
            "model.safetensors model.bf16.safetensors",
            "pytorch_model.bin",
            {"config.json": {**CONFIG, "transformers_weights": "model.bf16.safetensors"}},
            id="the config names the weights",
        ),
    ],
)
def test_weights_are_taken_once_and_nothing_needed_is_left_out(needed, spare, contents):
    needed = ["config.json", *needed.split()]
    assert needed_files([*spare.split(), *needed], {"config.json": CONFIG, **contents}.__getitem__) == sorted(needed)


def test_a_cached_model_that_lacks_a_shard_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    commit = "0" * 40
    snapshot = tmp_path / "models--org--cut/snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(CONFIG))
    (snapshot / INDEX).write_text(json.dumps(index_of(*SHARDS)))
    (snapshot / SHARDS[0]).touch()
    with pytest.raises(ArchiveError, match="did not serve it"):
        download("org/cut", commit)
    (snapshot / SHARDS[1]).touch()
    assert download("org/cut", commit) == (snapshot, sorted(["config.json", INDEX, *SHARDS]))
