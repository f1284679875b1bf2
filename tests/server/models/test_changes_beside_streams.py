"""Loads, unloads, scaling, crashes and shutdown on a real server, while endless streams are open."""

import http.client
import json
import signal
from contextlib import ExitStack, closing

import pytest

from support.bodies import body, tensor
from support.packing import archive_for_torchserve, pack
from support.servers import Server, events, is_running, wait_until

pytestmark = pytest.mark.slow

STOCK = """
from ts.handler_utils.utils import send_intermediate_predict_response

def handle(data, context):
    if data is None:
        return None
    for _ in range(800):
        send_intermediate_predict_response([bytes(100_000)] * len(data), context.request_ids, "ok", 200, context)
    return [b""] * len(data)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    pack(folder / "store", "m", "counting.py:Stepping", {"batchSize": 2, "batching": {"max_wait": 1}})
    pack(folder / "store", "fed", "moody.py:Moody", {"batchSize": 2, "feeders": 1})
    (folder / "stock.py").write_text(STOCK)
    archive_for_torchserve(folder / "store", "stock", folder / "stock.py", {"responseTimeout": 1})
    with Server(folder / "store", "--model-control", "--stream-grace", 2) as running:
        yield running


def endless(server):
    chunks = events(server, "/v2/models/m/generate_stream", {"start": 0, "count": 1 << 60, "sleep": 0.02})
    assert next(chunks)["n"] == 0
    return chunks


def ending(chunks):
    *counted, last = chunks
    assert [chunk["n"] for chunk in counted] == list(range(1, len(counted) + 1))
    return last["error"]


def finite(server):
    return server.infer("m", body(tensor("start", [5]), tensor("count", [2])))


def scale(server, count):
    assert server.request("PUT", f"/models/m?min_worker={count}&synchronous=true").status == 200


def test_a_request_that_streams_keep_out_is_told_so(server):
    with closing(endless(server)), closing(endless(server)):
        refused = finite(server)
    assert refused.status == 503 and "open streams hold every place" in refused.error


def test_requests_that_a_feeders_runner_has_set_aside_hold_up_no_other(server):
    path, asked = "/v2/models/fed/generate_stream", {"start": 0, "count": 1 << 60, "sleep": 0.002}
    with ExitStack() as stack:
        next(stack.enter_context(closing(events(server, path, asked))))
        for _ in range(12):  # twice the feeder's places
            stack.enter_context(closing(server.connect())).request("POST", path, json.dumps(asked | {"mood": "other"}))
        wait_until(lambda: server.metric("requests_in_flight", model="fed") == 13)
        assert server.infer("fed", body(tensor("start", [5]), tensor("count", [2])))["n"].tolist() == [[5, 6]]
        assert server.metric("requests_in_flight", model="fed") == 13


def test_a_change_applies_at_once_and_old_streams_end_with_its_cause(server):
    replaced, old_processes = endless(server), set(server.descendants())
    assert server.control("m", "load").status == 200
    unloaded = endless(server)
    assert server.control("m", "unload").status == 200
    assert finite(server).status == 404
    assert server.control("m", "load").status == 200
    assert finite(server)["n"].tolist() == [[5, 6]]
    assert "it was replaced" in ending(replaced) and "it was unloaded" in ending(unloaded)
    wait_until(lambda: len(list(filter(is_running, server.descendants()))) == len(old_processes))


def test_scaling_down_and_up_again_does_not_wait_for_streams(server):
    with ExitStack() as stack:
        for _ in range(2):  # they fill the first worker
            stack.enter_context(closing(endless(server)))
        scale(server, 2)
        dismissed = endless(server)
        scale(server, 1)
        scale(server, 2)
        assert finite(server)["n"].tolist() == [[5, 6]]
        assert "it was scaled down" in ending(dismissed)


def test_a_stock_handlers_only_stream_waits_for_its_reader_and_is_not_taken_for_hung(server):
    with closing(http.client.HTTPConnection("127.0.0.1", server.http, timeout=60)) as connection:
        connection.request("POST", "/predictions/stock", b"x")
        reply = connection.getresponse()
        with pytest.raises(AssertionError):
            wait_until(lambda: server.metric("requests_in_flight", model="stock") == 0, seconds=2)
        assert len(reply.read()) == 80_000_000


def test_sigterm_ends_an_endless_stream_with_its_cause(server):
    chunks = endless(server)
    server.process.send_signal(signal.SIGTERM)
    assert "the server is stopping" in ending(chunks) and server.process.wait(15) == 0
