"""TorchServe's tokens, beside a real TorchServe that has the same config.properties."""

import json
import os
import re
import subprocess
import time
from datetime import datetime
from pathlib import Path

import grpc
import pytest

from support.bodies import body, tensor
from support.grpc_client import call_torchserve
from support.packing import V2SERVE, archive_for_torchserve, pack, v2serve
from support.servers import PlainTorchServe, Process, write_torchserve_config
from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, TORCHSERVE_SERVICE

pytestmark = pytest.mark.slow

PROPERTIES = {
    "disable_token_authorization": "false",
    "token_expiration_min": "30",
    "enable_model_api": "true",
    "load_models": "probe.mar",
    "models": json.dumps({"probe": {"1.0": {"minWorkers": 1, "maxWorkers": 1}}}),
}
TOKENS = ("inference", "management", "API")
KEY, ADMIN = "5c1e97d04b7a83f2", "6e19a0d7c48b3f52"
FOR_INFERENCE = [
    *("POST /v2/models/lab/infer", "POST /v2/models/lab/generate", "POST /v2/models/lab/generate_stream", "GET /"),
    *("GET /v2", "GET /v2/models/lab", "GET /v2/models/lab/config", "GET /v2/models/stats", "POST /v1/embeddings"),
    *("POST /openai/v1/chat/completions", "GET /v1/models", "POST /v1/models/lab:predict", "POST /rerank"),
    *("POST /invocations", "POST /models/lab/invoke", "POST /explanations/lab", "GET /ping"),
    *("POST /embed", "POST /tokenize", "GET /tei/lab/info", "GET /openapi.json"),
]
FOR_READING = ["GET /v2serve/status", "POST /v2/repository/index", "GET /models", "GET /models/lab"]
FOR_CHANGES = [
    *("POST /v2/repository/models/absent/load", "POST /v2/repository/models/absent/unload", "POST /models?url=absent"),
    *("PUT /models/absent", "PUT /models/absent/1.0/set-default", "DELETE /models/absent"),
]


def saved(server):
    return json.loads((server.folder / "key_file.json").read_text())


def keys_of(server):
    return {name: token["key"] for name, token in saved(server).items()}


def ask(server, route, key, port=None):
    return server.request(*route.split(), b"", {"Authorization": f"Bearer {key}"} if key else {}, port)


def is_let_in(answer):
    return answer.status != 403 and b"InvalidKeyException" not in answer.body


def grpc_status(server, method, key):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
        try:
            list(channel.unary_stream(f"/{method}")(b"", 30, [("authorization", f"Bearer {key}")] if key else []))
        except grpc.RpcError as error:
            return error.code().name, error.details()
    return "OK", ""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = pack(tmp_path_factory.mktemp("tokens") / "store", "lab", "lab.py").parent
    archive_for_torchserve(store, "probe", "probe_handler.py")
    return store


@pytest.fixture(scope="module")
def ours(store):
    folder = store.parent
    ports = write_torchserve_config(folder / "config.properties", **PROPERTIES | {"load_models": "probe.mar,lab.mar"})
    (folder / "keys").write_text(KEY)
    (folder / "admins").write_text(ADMIN)
    command = [V2SERVE, "start", "--ncs", "--ts-config", "config.properties", "--model-store", store, "--workers", 1]
    command += ["--model-control", "--api-key-file", "keys", "--admin-key-file", "admins", "--drain-delay", 0]
    with Process([*command, "--access-log", "--log-level=debug"], cwd=folder) as server:
        server.http, server.management, server.metrics, server.grpc = ports
        server.folder, server.command = folder, list(map(str, command))
        server.wait_for(lambda: "Metrics  http" in server.log)
        yield server


@pytest.fixture(scope="module")
def real(java, store):
    with PlainTorchServe(store, wait_for=[], **PROPERTIES) as server:
        server.folder = Path(server._scratch.name)
        server.wait_for(lambda: server.get("/ping"))
        server.wait_for(lambda: ask(server, "POST /predictions/probe", keys_of(server)["inference"]).status == 200)
        yield server


def test_the_key_file_is_torchserves(ours, real):
    for server in (ours, real):
        file, tokens = server.folder / "key_file.json", saved(server)
        assert file.stat().st_mode & 0o777 == 0o600
        expiring = ["key", "expiration time"]
        assert [(name, list(token)) for name, token in tokens.items()] == [
            ("management", expiring),
            ("inference", expiring),
            ("API", ["key"]),
        ]
        assert all(re.fullmatch(r"[\w-]{8}", key) for key in keys_of(server).values())
        assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d+Z", expires := tokens["inference"]["expiration time"])
        assert 1500 < datetime.fromisoformat(expires).timestamp() - time.time() <= 1800


def test_each_token_opens_what_it_does_on_torchserve(ours, real):
    routes = [("http", route) for route in ("GET /ping", "POST /predictions/probe", "POST /predictions/absent")]
    routes += [("management", route) for route in ("GET /models", "GET /models/probe", "DELETE /models/absent")]
    routes += [("management", "PUT /models/absent")]

    def outcomes(server):
        found = {}
        for name, key in (keys_of(server) | {"none": None, "wrong": "wrong"}).items():
            for port, route in routes:
                answer = ask(server, route, key, getattr(server, port))
                found[name, route] = answer.status, answer.status == 400 and answer.json
            found[name, "Ping"] = grpc_status(server, f"{TORCHSERVE_SERVICE}/Ping", key)
            metadata = [("authorization", f"Bearer {key}")] if key else []
            replies = call_torchserve(server, "Predictions", metadata, model_name="probe", input={"data": b"a"})
            found[name, "Predictions"] = replies == ["PERMISSION_DENIED"]
        found["metrics"] = ask(server, "GET /metrics", None, server.metrics).status
        return found

    assert (found := outcomes(ours)) == outcomes(real)
    assert found["inference", "POST /predictions/probe"][0] == found["management", "GET /models"][0] == 200
    assert found["management", "GET /ping"][1]["type"] == "InvalidKeyException"


@pytest.mark.parametrize(("name", "route"), [("inference", "GET /ping"), ("management", "GET /models")])
def test_the_api_token_renews_one_token_as_on_torchserve(ours, real, name, route):
    refusals = []
    for server in (ours, real):
        before, renew = keys_of(server), f"GET /token?type={name}"
        port = server.http if name == "inference" else server.management
        refused = [ask(server, renew, key, server.management) for key in (None, before["management"], ADMIN)]
        refusals.append([(answer.status, answer.json) for answer in refused])
        for query in ("", "?type=API", "?type=token_api"):
            answer = ask(server, f"GET /token{query}", before["API"], server.management)
            assert (answer.status, answer.json["type"]) == (400, "InvalidKeyException")
        assert ask(server, renew, before["API"], server.http).status in (400, 404)
        assert keys_of(server) == before

        answer = ask(server, renew, before["API"], server.management)
        after = keys_of(server)
        assert (answer.status, answer.body.strip()) == (200, b"")
        assert [token for token in TOKENS if after[token] != before[token]] == [name]
        assert [ask(server, route, keys[name], port).status for keys in (before, after)] == [400, 200]
        assert (server.folder / "key_file.json").stat().st_mode & 0o777 == 0o600
    assert refusals[0] == refusals[1]


@pytest.mark.parametrize(
    ("routes", "admitted"),
    [
        (FOR_INFERENCE, {"inference", "key", "admin"}),
        (FOR_READING, {"management", "key", "admin"}),
        (FOR_CHANGES, {"management", "admin"}),
        (["GET /nowhere"], {*TOKENS, "key", "admin"}),
    ],
)
def test_every_route_needs_its_token_or_a_key(ours, routes, admitted):
    keys = keys_of(ours) | {"key": KEY, "admin": ADMIN, "none": None, "wrong": "é"}
    for route in routes:
        port = ours.management if route.split()[1].startswith("/models") and "invoke" not in route else ours.http
        assert {name for name, key in keys.items() if is_let_in(ask(ours, route, key, port))} == admitted, route


def test_every_grpc_method_needs_its_token(ours):
    methods = dict.fromkeys(("ModelInfer", "ModelStreamInfer", "ModelMetadata", "ServerMetadata"), "inference")
    methods |= dict.fromkeys(("RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload"), "management")
    keys = keys_of(ours) | {"none": None}
    for method, needed in methods.items():
        codes = {name: grpc_status(ours, f"{SERVICE_NAME}/{method}", key)[0] for name, key in keys.items()}
        assert [name for name, code in codes.items() if code != "PERMISSION_DENIED"] == [needed], method


def test_v2s_health_probes_need_no_token(ours):
    for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/lab/ready"):
        assert ours.get(path).status == 200
    assert "lab" not in ours.get("/v2/models/absent/ready").error
    for method in (f"{SERVICE_NAME}/ServerLive", f"{SERVICE_NAME}/ServerReady", "grpc.health.v1.Health/Check"):
        assert grpc_status(ours, method, None)[0] == "OK"
    assert "inference key" in ours.infer("lab", body(tensor("x", [21]))).error


def test_the_commands_and_the_banners_line_use_the_key_file(ours):
    url, tokens = f"--url=127.0.0.1:{ours.http}", keys_of(ours)
    with_file = [url, "--api-key-file", ours.folder / "key_file.json"]
    assert "[42]" in v2serve("infer", "lab", "x=21", *with_file).stdout
    assert "lab" in v2serve("status", "--json", *with_file).stdout
    refused = v2serve("status", url, env=os.environ | {"V2SERVE_API_KEY": tokens["inference"]})
    assert "management key" in refused.stderr and "--api-key-file key_file.json" in refused.stderr
    line = re.search("curl .*/lab/infer .*", ours.log)[0]
    assert "outputs" in json.loads(subprocess.check_output(["bash", "-c", line]))


def test_no_token_reaches_a_handler_or_the_log(ours):
    tokens = keys_of(ours)
    shown = ours.request(
        "POST", "/predictions/probe", b"a", {"Authorization": f"Bearer {tokens['inference']}", "X-Tenant": "seen"}
    )
    assert b"seen" in shown.body and tokens["inference"].encode() not in shown.body
    assert not [token for token in tokens.values() if token in ours.log]


def test_a_second_server_that_cannot_bind_leaves_the_key_file_alone(ours):
    before = saved(ours)
    second = subprocess.run(ours.command, cwd=ours.folder, capture_output=True, text=True, timeout=120)
    assert second.returncode and "is taken" in second.stderr
    assert saved(ours) == before
