"""ONNX Runtime holds a telemetry address, so its tests run in one process that has only loopback for a network."""

import subprocess
import sys
from pathlib import Path

import pytest

from devtools.ray_cluster import run_without_network
from support.tiny_models import from_the_hub
from v2serve.archives.hub_files import needed_files

XENOVA, ORIGINAL = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
def test_against_onnx_runtime(tmp_path):
    from_the_hub(XENOVA), from_the_hub(ORIGINAL)
    cases = Path(__file__).with_name("with_onnx_runtime.py")
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", str(tmp_path), str(cases)]
    done = run_without_network(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == 0, done.stdout[-20_000:]


@pytest.mark.parametrize(
    ("needed", "spare"),
    [
        ("onnx/model.onnx onnx/model.onnx_data", "onnx/model_fp16.onnx onnx/model_fp16.onnx_data onnx/model_q4.onnx"),
        ("onnx/model_quantized.onnx 2_Dense/model.safetensors", "onnx/model_q4.onnx"),
        ("net.onnx weights.bin", ".gitattributes"),
        ("pytorch_model.bin", "onnx/model.onnx"),
        ("net.pt", "a.onnx b.onnx"),
    ],
)
def test_one_graph_is_downloaded_and_only_where_pytorch_has_no_weights(needed, spare):
    assert needed_files(f"{needed} {spare}".split(), dict) == sorted(needed.split())
