"""Run as a script with a server's gRPC address: tritonclient.grpc cannot be imported beside kserve."""

import json
import sys

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

scores = triton.InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.float32([[1.1, 3.3, 0.5, 2.4]]))
with triton.InferenceServerClient(sys.argv[1]) as client:
    config = client.get_model_config("scores").config
    assert (config.max_batch_size, config.instance_group[0].count, config.HasField("dynamic_batching")) == (8, 1, True)
    assert [(spec.name, spec.data_type, spec.dims, spec.optional) for spec in config.input] == [
        ("x", 11, [4], False),
        ("unused", 13, [], True),
    ]
    assert [(spec.name, spec.data_type, spec.dims) for spec in config.output] == [
        ("scores", 11, [4]),
        ("whole", 8, [2]),
    ]
    (before,) = client.get_inference_statistics("scores").model_stats
    best = client.infer("scores", [scores], outputs=[triton.InferRequestedOutput("scores", class_count=2)])
    assert best.as_numpy("scores").tolist() == [[b"3.300000:1:pear", b"2.400000:3:fig"]]
    (after,) = client.get_inference_statistics("scores", "1").model_stats
    assert after.inference_stats.success.count - before.inference_stats.success.count == 1
    assert not client.is_model_ready("absent") and not client.is_model_ready("scores", "9")

    shared = triton.InferInput("x", [1, 4], "FP32")
    shared.set_shared_memory("region", 16)
    for name, call in {
        "sequence_id": lambda: client.infer("scores", [scores], sequence_id=7, sequence_start=True),
        "shared_memory_region": lambda: client.infer("scores", [shared]),
        "shared memory": client.get_system_shared_memory_status,
        "trace": client.get_trace_settings,
        "logging": client.get_log_settings,
        "file:1/model.pt": lambda: client.load_model("scores", config="{}", files={"file:1/model.pt": b"x"}),
        "not valid JSON": lambda: client.load_model("scores", config="not JSON"),
    }.items():
        with pytest.raises(InferenceServerException, match=name):
            call()

    # What a client has read, it may change and send back.
    config = client.get_model_config("scores", as_json=True)["config"] | {"max_batch_size": 2}
    client.unload_model("scores", unload_dependents=True)
    assert not client.is_model_ready("scores")
    client.load_model("scores", config=json.dumps(config))
    assert client.get_model_config("scores").config.max_batch_size == 2
