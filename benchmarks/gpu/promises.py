"""What must hold on the device. Each check raises if it does not."""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.peers.plain_models import Plain
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs.v2.rest import decode_reply
from v2serve.envelopes.outputs import to_tensor

from .cases import Case


def ask(port: int, model: str, name: str, row: np.ndarray, output: str, **parameters: float) -> np.ndarray | int:
    """Returns the output, or the status of a failure."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request("POST", f"/v2/models/{model}/infer", *encode_request([to_tensor(name, row)], parameters))
        reply = connection.getresponse()
        if reply.status != 200:
            return reply.status
        return decode_reply(reply.read(), reply.getheader("Inference-Header-Content-Length"))[0][output].data
    finally:
        connection.close()


def same_alone_and_in_a_batch(port: int, case: Case, plain: Plain, tolerance: float) -> str:
    def send(row: np.ndarray) -> np.ndarray | int:
        return ask(port, case.kind, case.input, row, case.output)

    rows = case.rows[:32]
    alone = np.concatenate([send(row) for row in rows])
    with ThreadPoolExecutor(64) as pool:
        batched = np.concatenate(list(pool.map(send, rows * 4))).reshape(4, *alone.shape)
    gaps = [np.abs(answers - alone).max() / np.abs(alone).max() for answers in (batched, plain(np.concatenate(rows)))]
    assert max(gaps) < tolerance, f"{case.title}: answers differ by {gaps}"
    return f"{case.title}: alone, within {gaps[0]:.0e} of the answer in a batch and {gaps[1]:.0e} of transformers'"


def recovers_from_an_assert(port: int) -> str:
    status = ask(port, "faulty", "x", np.array([100]), "y")
    assert status == 500, f"an index out of range gave {status}"
    started = time.monotonic()
    answer = ask(port, "faulty", "x", np.array([7]), "y")  # This waits in the queue for the new worker.
    assert np.array_equal(answer, [21]), f"after the assert: {answer}"
    return f"An index out of range: a {status}, and the next request is answered in {time.monotonic() - started:.1f} s"


def recovers_from_no_memory(port: int) -> str:
    halved = ask(port, "faulty", "x", np.arange(8), "y", share=0.3)
    too_large = ask(port, "faulty", "x", np.array([1]), "y", share=2)
    after = ask(port, "faulty", "x", np.array([7]), "y")
    assert np.array_equal(halved, np.arange(8) * 3) and too_large == 500 and after == 21, (halved, too_large, after)
    return (
        "Out of memory: rows that fit in parts are answered, one that never fits gets a 500, and the next is answered"
    )
