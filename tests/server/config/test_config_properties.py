"""Running servers follow a config.properties."""

import http.client
import os

import grpc
import psutil
import pytest

from support.bodies import body, tensor
from support.packing import archive_for_torchserve
from support.servers import InPlaceOfTorchServe, Server

pytestmark = pytest.mark.slow

TELLS_WHAT_IT_SEES = """
import http.client
import os

def handle(data, context):
    seen = [name for name in sorted(os.environ) if name.startswith("CASE_")]
    return data and [" ".join([*seen, context.get_request_header(0, "Authorization")])]
"""
CONFIG = """
disable_token_authorization=true
load_models=tells.mar, stateful.mar
blacklist_env_vars=.*SECRET.*|CASE_OTHER
enable_metrics_api=false
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, engine):
    folder = tmp_path_factory.mktemp("configured")
    (handler := folder / "tells.py").write_text(TELLS_WHAT_IT_SEES)
    for name, settings in (("tells", None), ("unlisted", None), ("stateful", {"asyncCommunication": True})):
        archive_for_torchserve(folder / "store", name, handler, settings)
    (folder / "c.properties").write_text(CONFIG)
    variables = dict.fromkeys(("CASE_SECRET_KEY", "CASE_OTHER", "CASE_OTHERS"), "x")
    variables["TS_CONFIG_FILE"] = str(folder / "c.properties")
    with Server(folder / "store", engine=engine, env=os.environ | variables) as running:
        yield running


def test_a_handler_gets_its_callers_header_and_no_blacklisted_variable(server):
    sent = body(tensor("x", [1]))
    answer = server.request("POST", "/v2/models/tells/infer", sent, {"Authorization": "Bearer mine"})
    assert answer.json["outputs"][0]["data"] == ["CASE_OTHERS Bearer mine"]


def test_only_listed_models_that_can_be_honoured_are_served(server):
    index = server.index()
    assert [index[name]["state"] for name in ("tells", "unlisted", "stateful")] == ["READY", *["UNAVAILABLE"] * 2]
    assert "asyncCommunication is refused" in index["stateful"]["reason"]


def test_metrics_can_be_switched_off(server):
    assert server.request("GET", "/metrics", port=server.metrics).status == 404
    assert server.request("GET", "/v2/health/live", port=server.metrics).status == 200


def test_the_engines_torchserve_takes_no_call_but_ours(server, engine):
    family = {child.pid for child in server.descendants()}
    sockets = [found for found in psutil.net_connections("tcp") if found.pid in family]
    ports = [found.laddr.port for found in sockets if found.status == "LISTEN"]
    assert len(ports) == (2 if engine == "torchserve" else 0)
    for port in ports:
        codes = set()
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            for method in ("inference.InferenceAPIsService/Ping", "management.ManagementAPIsService/ListModels"):
                with pytest.raises(grpc.RpcError) as refusal:
                    channel.unary_unary(f"/org.pytorch.serve.grpc.{method}")(b"", timeout=30)
                codes.add(refusal.value.code())
        assert codes == {grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNIMPLEMENTED}


def test_each_protocol_answers_only_at_its_address_and_no_list_loads_every_model(tmp_path):
    archive_for_torchserve(tmp_path / "store", "pairs", "pairs_handler.py")

    def answers(host, port):
        connection = http.client.HTTPConnection(host, port, timeout=30)
        connection.request("GET", "/ping")
        over_rest = connection.getresponse().status == 200
        connection.close()
        with grpc.insecure_channel(f"{host}:{port}") as channel:
            call = channel.unary_unary("/inference.GRPCInferenceService/ServerLive").future(b"", timeout=30)
            return over_rest, call.exception() is None

    with InPlaceOfTorchServe(tmp_path / "store", grpc_inference_address="127.0.0.2", load_models="") as server:
        server.wait_until_loaded()
        assert answers("127.0.0.1", server.http) == (True, False)
        assert answers("127.0.0.2", server.grpc) == (False, True)
        listed = server.request("GET", "/models", port=server.management).json["models"]
        assert [model["modelName"] for model in listed] == ["pairs"]
