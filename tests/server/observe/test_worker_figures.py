"""A worker's times and GPU memory, as the metrics show them."""

import pytest
import torch

from v2serve.runtime.placement import gpu_bytes
from v2serve.server.observe.meters import Totals
from v2serve.server.observe.metrics import Metrics
from v2serve.server.worker.report import Report


def test_a_forwards_time_counts_for_each_request_in_it():
    totals = Totals()
    totals.add({"prepare": 4}, [])
    totals.add({"forward": 8, "encode": 2}, [(3, 6, 6, 6), (1, 2, 2, 2)])
    assert (totals.compute_seconds, dict(totals.by_rows)) == ([4, 20, 2], {6: [1, 3, 6, 1.5], 2: [1, 1, 2, 0.5]})


def test_gpu_memory_goes_from_a_worker_to_the_metrics(monkeypatch):
    for name, value in {"mem_get_info": (70, 80), "memory_allocated": 3, "memory_reserved": 4}.items():
        monkeypatch.setattr(torch.cuda, name, lambda gpu_id, value=value: value)
    report, metrics = Report(lambda: gpu_bytes(0)), Metrics()
    meters = metrics.of("m", "1.0")
    meters.gpu_bytes[0], meters.processes = report.take().gpu_bytes, lambda: {(0, "runner"): 1}
    assert report.take().gpu_bytes is None  # at most once a second
    shown = {s.labels["kind"]: s.value for f in metrics.collect() for s in f.samples if "gpu_memory" in s.name}
    assert shown == {"allocated": 3, "reserved": 4, "device_used": 10, "device_total": 80}


@pytest.mark.gpu
def test_gpu_memory_on_a_gpu():
    held = torch.empty(1 << 24, dtype=torch.uint8, device="cuda")
    seen = gpu_bytes(0)
    assert held.numel() <= seen["allocated"] <= seen["reserved"] <= seen["device_total"]
