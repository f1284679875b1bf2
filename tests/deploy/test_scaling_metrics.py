"""The gauges that an autoscaler reads count the requests that workers and feeders hold."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.bodies import body, tensor
from support.packing import pack
from support.servers import Server, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("feeders", [0, 2])
def test_queue_depth_counts_all_that_has_not_begun(tmp_path, feeders):
    trace, gate = tmp_path / "trace", tmp_path / "gate"
    pack(tmp_path / "store", "lab", "lab.py", {"batchSize": 8, "feeders": feeders, "handler": {"trace": str(trace)}})
    with Server(tmp_path / "store") as server, ThreadPoolExecutor(7) as pool:

        def send(value):
            return server.infer("lab", body(tensor("x", [value]), id=f"call-{value}", hold=str(gate)))["y"][0]

        def gauges():
            return server.metric("requests_in_flight", model="lab"), server.metric("queue_depth", model="lab")

        try:
            calls = [pool.submit(send, 0)]
            wait_until(lambda: trace.exists() and "call-0" in trace.read_text())
            assert gauges() == (1, 0)
            calls += [pool.submit(send, value) for value in range(1, 7)]
            wait_until(lambda: gauges() == (7, 6), 30)
        finally:
            gate.touch()
        assert [call.result() for call in calls] == [0, 2, 4, 6, 8, 10, 12]
        assert gauges() == (0, 0)
