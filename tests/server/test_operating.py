"""The parts of access, classification, statistics and advice that need no server."""

import json
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.certificates import certify
from v2serve.cli.bench.advice import Level, advise
from v2serve.cli.bench.clients import Load
from v2serve.cli.readings import Work
from v2serve.envelopes import InvalidRequest, Tensor
from v2serve.envelopes.classification import classified
from v2serve.envelopes.codecs.v2.scheduling_parameters import peek_parameters
from v2serve.envelopes.datatypes import DTYPES
from v2serve.envelopes.limits import RequestLimits
from v2serve.envelopes.stats import STAGES
from v2serve.runtime.placement import gpu_bytes
from v2serve.server.api.origins import Origins
from v2serve.server.config.server_config import read_server_config
from v2serve.server.observe.meters import Totals
from v2serve.server.observe.metrics import Metrics
from v2serve.server.options import Options, StartError
from v2serve.server.startup.addresses import choose_addresses
from v2serve.server.transport.certificates import Certificates
from v2serve.server.worker.report import Report


def test_certificates_that_cannot_be_used_are_named(tmp_path):
    (certificate, key), (_, other) = certify(tmp_path, "a"), certify(tmp_path, "b")
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", tmp_path / "locked"], check=True
    )
    for files, problem in [
        ((certificate, tmp_path / "absent"), "absent: No such file"),
        ((certificate, other), "MISMATCH"),
        ((key, certificate), "a.key as a certificate"),
        ((certificate, tmp_path / "locked"), "has a password"),
        ((certificate, key, key), "sign clients"),
    ]:
        with pytest.raises(StartError, match=problem):
            Certificates(*files)
    with pytest.raises(ValueError, match="expected \\* or an origin"):
        Origins(["app.example"])


@pytest.mark.parametrize(
    ("lines", "secured"),
    [
        ("inference_address=https://127.0.0.1:8443", ["TorchServe gRPC", "grpc", "http"]),
        ("inference_address=https://127.0.0.1:8443\nenable_grpc_ssl=false", ["http"]),
        (
            "management_address=https://127.0.0.1:8444\nmetrics_address=https://127.0.0.1:8445",
            ["management", "metrics"],
        ),
        ("management_address=https://127.0.0.1:8081", ["management"]),
        ("inference_address=https://127.0.0.1:8443\nmanagement_address=http://127.0.0.1:8081", ["grpc", "http"]),
        ("", []),
    ],
)
def test_which_ports_have_tls(tmp_path, lines, secured):
    certify(tmp_path, "a")
    (file := tmp_path / "config.properties").write_text(f"certificate_file=a.pem\nprivate_key_file=a.key\n{lines}")
    addresses, _ = choose_addresses(Options(), read_server_config(file))
    assert sorted(role for role, own in addresses.items() if own.tls) == secured


@pytest.mark.parametrize(
    ("datatype", "values", "best"),
    [
        ("UINT8", [0, 255, 7], ["255:1", "7:2", "0:0"]),
        ("INT64", [-(2**63), 2**63 - 1, 0], [f"{2**63 - 1}:1", "0:2", f"{-(2**63)}:0"]),
        ("FP16", [np.nan, -1, 0.5], ["0.500000:2", "-1.000000:1", "nan:0"]),
        ("BF16", [2, 2, 3], ["3.000000:2", "2.000000:0", "2.000000:1"]),
    ],
)
def test_classes_of_each_datatype(datatype, values, best):
    tensor = Tensor("y", datatype, np.array(values, DTYPES[datatype]))
    assert classified(tensor, 5, False, None, True).data.astype(str).tolist() == best


def test_classes_flatten_a_row_and_take_torchserves_labels(tmp_path):
    (tmp_path / "index_to_name.json").write_text('{"0": ["n01", "tench"], "1": "dog", "2": "fox", "3": "cat"}')
    tensor = Tensor("y", "INT32", np.int32([[[5, 1], [2, 9]]]))
    assert classified(tensor, 3, True, str(tmp_path), True).data.tolist() == [[b"9:3:cat", b"5:0:tench", b"2:2:fox"]]
    assert classified(Tensor("y", "INT32", np.zeros((0, 4), np.int32)), 2, True, None, True).shape == (0, 2)
    with pytest.raises(InvalidRequest, match="needs numbers"):
        classified(Tensor("y", "BYTES", np.array([b"a"], object)), 1, False, None, True)


TRICKY = st.sampled_from(["parameters", "priority", '"parameters": {', "}", "{", "\\", '\\"', "é"])
NESTED = st.recursive(
    TRICKY | st.integers(0, 3), lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=8
)


@given(NESTED, NESTED, st.dictionaries(TRICKY, NESTED))
def test_the_front_finds_the_requests_own_parameters(before, after, own):
    text = json.dumps({"inputs": before, "parameters": own | {"priority": 1}, "outputs": after}).encode()
    assert peek_parameters("rest", text + b'"{', str(len(text)), RequestLimits()) == own | {"priority": 1}
    assert peek_parameters("rest", json.dumps({"inputs": before}).encode(), None, RequestLimits()) == {}
    flat = json.dumps({"text": [before], "timeout": 5, "parameters": {"priority": 1}}).encode()
    assert peek_parameters("generate", flat, None, RequestLimits()) == {"timeout": 5, "priority": 1}


def test_a_forwards_time_counts_for_each_request_in_it():
    totals = Totals()
    totals.add({"prepare": 4}, [])
    totals.add({"forward": 8, "encode": 2}, [(3, 6, 6, 6), (1, 2, 2, 2)])
    assert (totals.compute_seconds, dict(totals.by_rows)) == ([4, 20, 2], {6: [1, 3, 6, 1.5], 2: [1, 1, 2, 0.5]})


def test_gpu_memory_goes_from_a_worker_to_the_metrics(monkeypatch):
    for name, value in {"mem_get_info": (70, 80), "memory_allocated": 3, "memory_reserved": 4}.items():
        monkeypatch.setattr(torch.cuda, name, lambda gpu_id, value=value: value)
    report, metrics = Report(lambda: gpu_bytes(0)), Metrics()
    own = metrics.of("m", "1.0")
    own.gpu_bytes[0], own.processes = report.take().gpu_bytes, lambda: {(0, "runner"): 1}
    assert report.take().gpu_bytes is None  # at most once a second
    shown = {s.labels["kind"]: s.value for f in metrics.collect() for s in f.samples if "gpu_memory" in s.name}
    assert shown == {"allocated": 3, "reserved": 4, "device_used": 10, "device_total": 80}


@pytest.mark.gpu
def test_gpu_memory_on_a_gpu():
    held = torch.empty(1 << 24, dtype=torch.uint8, device="cuda")
    seen = gpu_bytes(0)
    assert held.numel() <= seen["allocated"] <= seen["reserved"] <= seen["device_total"]


@pytest.mark.parametrize(
    ("generator", "front", "counts", "settings", "said"),
    [
        (0.97, 0.5, {"runner": 0.9, "forward": 0.9}, {}, "load generator itself"),
        (0.3, 0.95, {"runner": 0.4, "forward": 0.4}, {}, "front process"),
        (0.1, 0.1, {"runner": 0.1, "forward": 0.1}, {"delay_ms": 100}, "lower maxBatchDelay"),
        (0.1, 0.1, {"runner": 0.1, "forward": 0.1}, {}, "--max-clients"),
        (
            0.1,
            0.1,
            {"runner": 0.9, "decode": 0.8, "forward": 0.1},
            {},
            "feeders: 8 in the model's YAML, or send tensors as binary",
        ),
        (0.1, 0.1, {"runner": 0.9, "finish": 0.8}, {"takes_feeders": False}, "raise minWorkers"),
        (0.1, 0.1, {"runner": 0.4, "feeders": 1.9, "prepare": 1.9, "forward": 0.4}, {"feeders": 2}, "feeders: 5"),
        (0.1, 0.1, {"runner": 0.9, "forward": 0.9}, {"devices": ["cuda:0"]}, "precision: fp16"),
    ],
)
def test_advice(generator, front, counts, settings, said):
    model = {"devices": ["cpu"], "feeders": 0, "window": 32, "delay_ms": 0, "takes_feeders": True, "precision": "fp32"}
    counts = dict.fromkeys((*STAGES, "feeders"), 0) | {"forwards": 10, "forward_requests": 40} | counts
    level = Level(Load(4, 1, [0.1] * 40, generator_share=generator), Work(model | settings, counts, 1, front))
    assert said in " ".join(advise([level], is_json=True))
