"""Archives with `sequenceBatching` and `continuousBatching`, on a real TorchServe and on v2serve."""

import queue
from contextlib import closing
from functools import partial

import grpc
import pytest

from support.bodies import body, tensor
from support.grpc_client import call_torchserve
from support.packing import archive_for_torchserve
from support.servers import InPlaceOfTorchServe, PlainTorchServe, together
from v2serve.envelopes.codecs.descriptors import TORCHSERVE_PACKAGE, TORCHSERVE_SERVICE, message_class

pytestmark = pytest.mark.slow

ID = "X-Conversation"


@pytest.fixture(scope="module")
def both(java, tmp_path_factory):
    store = tmp_path_factory.mktemp("sequences") / "store"
    usual = {"minWorkers": 1, "maxWorkers": 1, "batchSize": 4, "maxBatchDelay": 5}
    sequences = {"sequenceBatching": True, "sequenceMaxIdleMSec": 300, "maxSequenceJobQueueSize": 10}
    sequences |= usual | {"maxNumSequence": 16}
    archive_for_torchserve(store, "sums", "sequence_handler.py", sequences)
    archive_for_torchserve(store, "countdown", "countdown_handler.py", usual | {"continuousBatching": True})
    steered = sequences | {"continuousBatching": True, "sequenceMaxIdleMSec": 60_000}
    archive_for_torchserve(store, "steered", "countdown_handler.py", steered)
    properties = {"load_models": "all", "ts_header_key_sequence_id": ID}
    with (
        InPlaceOfTorchServe(store, **properties) as ours,
        PlainTorchServe(store, env={"TS_REQUEST_SEQUENCE_ID": ID}, **properties) as real,
    ):
        ours.wait_until_loaded()
        yield real, ours


def predict(server, model, text, name=None, **headers):
    return server.request("POST", f"/predictions/{model}", str(text), headers | ({ID: name} if name else {}))


def two_way(server, model, name, texts):
    """Sends the texts at once. The call stays open until each has a reply, as TorchServe needs."""
    request, response = (
        message_class(kind, TORCHSERVE_PACKAGE) for kind in ("PredictionsRequest", "PredictionResponse")
    )
    outbox = queue.Queue()
    for text in texts:
        outbox.put(request(model_name=model, sequence_id=name, input={"data": text.encode()}).SerializeToString())
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
        call = channel.stream_stream(f"/{TORCHSERVE_SERVICE}/StreamPredictions2")(iter(outbox.get, None), 60)
        replies = [response.FromString(next(call)) for _ in texts]
        outbox.put(None)
        assert list(call) == []
    return [reply.prediction or (reply.status.code, reply.status.message) for reply in replies]


def test_sequences_keep_their_totals(both):
    def count(server, name):
        return [
            (answer.body, answer.headers[ID.lower()])
            for answer in (predict(server, "sums", n, name) for n in range(1, 6))
        ]

    real, ours = (together([partial(count, server, name) for name in "abc"]) for server in both)
    assert ours == real == [[(b"%d" % total, name) for total in (1, 3, 6, 10, 15)] for name in "abc"]


def test_a_request_with_no_id_is_given_one(both):
    for server in both:
        name = predict(server, "sums", 2).headers[ID.lower()]
        assert (name[:7], predict(server, "sums", 3, name).body) == ("ts-seq-", b"5")


def test_stream_predictions_2(both):
    for server in both:
        assert two_way(server, "sums", "grpc", ["1", "2", "3", "4"]) == [b"1", b"3", b"6", b"10"]
        assert two_way(server, "sums", "", ["1"]) == [(13, "Parameter sequenceId is required.")]


def test_continuous_batching_streams_each_step(both):
    def seen(server, text):
        answer = predict(server, "countdown", text)
        return answer.status, answer.body, answer.headers.get("ts_stream_next")

    # TorchServe never answers a stream of only one step, so there is none here.
    real, ours = (together([partial(seen, server, n) for n in (6, 1, 3, 5, 2, 4)]) for server in both)
    assert ours == real
    assert ours[2] == (200, b"3 2 1 0 ", "true")
    assert seen(both[1], "bad") == seen(both[0], "bad")
    replies = call_torchserve(both[1], "StreamPredictions", model_name="countdown", input={"data": b"2"})
    assert replies == [b"2 ", b"1 ", b"0 "]


def test_a_request_steers_its_sequences_open_stream(both):
    for server in both:
        with closing(server.connect()) as connection:
            connection.request("POST", "/predictions/steered", "100000", {ID: "s"})
            stream = connection.getresponse()
            assert stream.read(7) == b"100000 "
            assert predict(server, "steered", "stop", "s").body == b"stop "
            assert stream.read().split()[-1] == b"0"
        assert predict(server, "steered", "end", "s").headers["ts_request_sequence_end"] == "s"
    assert "has ended" in predict(both[1], "steered", 1, "s").json["message"]
    assert predict(both[1], "steered", 1, "s", ts_request_sequence_start="true").body == b"1 0 "


def test_v2serve_says_when_a_sequence_is_lost_and_takes_v2s_parameters(both):
    _, ours = both
    assert ours.infer("sums", body(tensor("n", ["4"]), sequence_id="v2"))["n"].tolist() == [4]
    assert predict(ours, "sums", 1, "v2").body == b"5"
    failed, later = predict(ours, "sums", "bad", "v2"), predict(ours, "sums", 1, "v2")
    assert [(answer.status, "was lost" in answer.json["message"]) for answer in (failed, later)] == [
        (503, True),
        (404, True),
    ]
    assert "sequenceBatching: true" in two_way(ours, "countdown", "any", ["1"])[0][1]
