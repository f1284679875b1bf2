"""What an operator chose outlasts a real server. test_pins.py tries many more orders of calls."""

import grpc
import pytest

from support.packing import pack, v2serve
from support.servers import Server
from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, message_class

pytestmark = pytest.mark.slow


def pack_answering(store, name, version):
    handler = store.parent / "answer.py"
    handler.write_text(f"def handle(data, context):\n    return data and ['{name} {version}'] * len(data)\n")
    return pack(store, name, handler, version=version)


@pytest.fixture
def store(tmp_path):
    for name, version in (("m", "1.0"), ("m", "2.0"), ("withdrawn", "1.0")):
        pack_answering(tmp_path / "store", name, version)
    return tmp_path / "store"


def answer(server, name):
    reply = server.request("POST", f"/predictions/{name}", b"x")
    return reply.body.decode() if reply.status == 200 else reply.status


def command(server, *arguments):
    done = v2serve(*arguments, "--url", f"http://127.0.0.1:{server.http}")
    assert done.returncode == 0, done.stderr
    return done


def test_choices_outlast_a_kill_and_are_shown_and_released(store, tmp_path):
    flags = ("--model-control", "--state-dir", tmp_path / "state")
    with Server(store, *flags) as server:
        command(server, "load", "m", "--version", "1", "--batch-size", 3)
        assert server.request("DELETE", "/models/withdrawn").json == {"status": 'Model "withdrawn" unregistered'}
        assert server.request("POST", "/models?url=m-2.0.mar&model_name=added&batch_size=5").status == 200
        assert server.request("PUT", "/models/added?min_worker=0&max_worker=4").status == 202
        server.process.kill()
    files = sorted(store.iterdir())
    with Server(store, *flags) as server:
        assert [answer(server, name) for name in ("m", "withdrawn", "added")] == ["m 1.0", 404, 503]
        assert (server.get("/v2/health/ready").status, "did not load" in server.log) == (200, False)
        described = [server.get(f"/models/{name}").json[0] for name in ("m", "added")]
        assert [(d["batchSize"], d["minWorkers"], d["maxWorkers"]) for d in described] == [(3, 1, 1), (5, 0, 4)]
        for shown in (server.log, command(server, "status", "--seconds", 0.1).stdout):
            assert "m: serves only version 1.0" in shown and "withdrawn: unloaded" in shown
            assert f"v2serve release m --url http://127.0.0.1:{server.http}" in shown
        assert command(server, "release", "m").stdout == "m is released, and serves version 1.0 and 2.0\n"
        assert server.request("POST", "/models/added/release").status == 200
        assert [answer(server, name) for name in ("m", "withdrawn", "added")] == ["m 2.0", 404, 404]
        assert [pin["name"] for pin in server.get("/v2serve/status").json["pinned"]["models"]] == ["withdrawn"]
    assert sorted(store.iterdir()) == files


def test_each_api_says_when_a_change_will_not_last(store, tmp_path):
    (tmp_path / "full").touch()
    with Server(store, "--model-control", "--state-dir", tmp_path / "full/state") as server:
        replies = [
            server.request("PUT", "/models/m/1.0/set-default"),
            server.request("DELETE", "/models/m/2.0"),
            server.request("POST", "/models?url=m-2.0.mar&initial_workers=1&synchronous=false"),
            server.request("PUT", "/models/m?min_worker=1"),
        ]
        assert [reply.status for reply in replies] == [200, 200, 202, 202]
        assert answer(server, "m") == "m 1.0"
        warnings = [reply.json["warning"] for reply in replies]
        warnings += [command(server, *words).stderr for words in (("load", "m", "--version", "2"), ("unload", "m"))]
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
            request = message_class("RepositoryModelUnloadRequest")(model_name="withdrawn").SerializeToString()
            _, call = channel.unary_unary(f"/{SERVICE_NAME}/RepositoryModelUnload").with_call(request, 60)
        warnings.append(dict(call.trailing_metadata())["v2serve-warning"])
        assert all("will not last" in warning and "--state-dir" in warning for warning in warnings), warnings
