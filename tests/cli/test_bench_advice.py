"""What `v2serve bench` names as the limit."""

import pytest

from v2serve.cli.bench.advice import Level, advise
from v2serve.cli.bench.clients import Load
from v2serve.cli.readings import Activity, ModelStatus
from v2serve.envelopes.stats import STAGES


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
    model = {
        "devices": ["cpu"],
        "feeders": 0,
        "batch_size": 32,
        "delay_ms": 0,
        "takes_feeders": True,
        "precision": "fp32",
    }
    status = ModelStatus("m", "1.0", "READY", "", **model | settings)
    counts = dict.fromkeys((*STAGES, "feeders"), 0) | {"forwards": 10, "forward_requests": 40} | counts
    level = Level(Load(4, 1, [0.1] * 40, generator_share=generator), Activity(status, counts, 1, front))
    assert said in " ".join(advise([level], is_json=True))
