"""Run as a script with a server's gRPC address, like triton_grpc_check.py."""

import sys
from queue import Queue

import numpy as np
import tritonclient.grpc as triton

replies = Queue()
client = triton.InferenceServerClient(sys.argv[1])
client.start_stream(lambda result, error: replies.put(error or result))


def send(model, request_id, closing=False, parameters=None, **values):
    inputs = [
        triton.InferInput(name, [1], "INT64").set_data_from_numpy(np.array([value])) for name, value in values.items()
    ]
    client.async_stream_infer(
        model, inputs, request_id=request_id, enable_empty_final_response=closing, parameters=parameters
    )


def take(output="n"):
    result = replies.get(timeout=30)
    if isinstance(result, Exception):
        return str(result)
    response, array = result.get_response(), result.as_numpy(output)
    return response.id, None if array is None else array.item(), response.parameters["triton_final_response"].bool_param


send("yielding", "a", closing=True, start=5, count=2)
assert [take() for _ in range(3)] == [("a", 5, False), ("a", 6, False), ("a", None, True)]

send("fed", "b", parameters={"act": "refuse", "at": 1}, start=1, count=5)
assert [take(), take()] == [("b", 1, False), "no more of 1"]
send("absent", "c", start=1)
assert "no model named 'absent'" in take()

send("echo", "d", closing=True, in_INT64=9)  # a model that does not stream, on the call that is still open
assert take("out_INT64") == ("d", 9, True)

send("stepping", "e", start=1, count=2)
client.stop_stream()
assert [take(), take()] == [("e", 1, False), ("e", 2, False)] and replies.empty()

client.start_stream(lambda result, error: replies.put(error or result), headers={"triton_grpc_error": "true"})
send("absent", "f", start=1)
assert "NOT_FOUND" in take()
client.close()
