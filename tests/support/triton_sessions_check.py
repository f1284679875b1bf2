"""Sessions through tritonclient's gRPC client, which cannot share a process with kserve's. Takes the port."""

import queue
import sys
from itertools import accumulate

import numpy as np
import tritonclient.grpc as triton


def inputs(n, padding=0):
    tensors = [triton.InferInput("n", [1], "INT64").set_data_from_numpy(np.int64([n]))]
    if padding:
        tensors.append(
            triton.InferInput("padding", [1, padding], "INT8").set_data_from_numpy(np.zeros((1, padding), np.int8))
        )
    return tensors


with triton.InferenceServerClient(f"127.0.0.1:{sys.argv[1]}") as client:
    config = client.get_model_config("total").config
    assert config.WhichOneof("scheduling_choice") == "sequence_batching", config
    assert config.sequence_batching.max_sequence_idle_microseconds == 60_000_000
    for name in (2**62 + 1, "over gRPC"):
        marks = [{"sequence_id": name, "sequence_start": n == 1, "sequence_end": n == 3} for n in (1, 2, 3)]
        totals = [client.infer("total", inputs(n), **mark).as_numpy("total").item() for n, mark in enumerate(marks, 1)]
        assert totals == [1, 3, 6], totals

    # No request waits for a reply. Each id is used twice, and small requests follow large ones.
    replies, numbers, names = queue.Queue(), [*range(1, 11)] * 2, (901, 902, 903)
    client.start_stream(lambda result, error: replies.put(error or result.as_numpy("total").item()))
    for n in numbers:
        for name in names:
            padding = 5 << 20 if (n, name) == (4, 901) else 0
            marks = {"sequence_id": name, "sequence_start": n == 1, "sequence_end": n == 10}
            client.async_stream_infer("total", inputs(n, padding), **marks)
    client.async_stream_infer("total", inputs(1), sequence_id=901)
    totals = [replies.get(timeout=60) for _ in range(len(numbers) * len(names))]
    assert totals == np.repeat([*accumulate(range(1, 11))] * 2, len(names)).tolist(), totals
    assert "has ended" in str(replies.get(timeout=60))
    client.stop_stream()
