"""Keys, TLS and web pages. One server has them all."""

import json
import os
import signal
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import grpc
import httpx
import numpy as np
import openai
import psutil
import pytest
import tritonclient.http as triton

from devtools.certificates import certify
from support.bodies import body, tensor
from support.packing import archive_for_torchserve, pack, v2serve
from support.servers import InPlaceOfTorchServe, Server, events, together, wait_until
from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, TORCHSERVE_SERVICE, message_class

pytestmark = pytest.mark.slow

KEY, ADMIN, PAGE = "user-secret-1", "admin-secret-2", "https://app.example"
SECOND = "7d1c09be52a4f683"
ONE = body(tensor("x", [21]))
X = {"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [21]}}
INFER = message_class("ModelInferRequest")(model_name="lab", inputs=[X]).SerializeToString()
USES = [
    *("POST /v2/models/lab/infer", "POST /v2/models/lab/generate", "POST /v2/models/lab/generate_stream"),
    *("GET /v2", "GET /v2/models/lab", "GET /v2/models/lab/config", "GET /v2/models/stats", "GET /v2serve/status"),
    *("POST /v2/repository/index", "POST /v1/embeddings", "POST /openai/v1/chat/completions", "GET /v1/models"),
    *("POST /v1/models/lab:predict", "POST /predictions/lab", "GET /invocations", "GET /models", "GET /nowhere"),
    *("POST /embed", "POST /tokenize", "GET /info", "GET /tei/lab/info", "POST /tei/lab/rerank", "GET /openapi.json"),
]
CHANGES = [
    *("POST /v2/repository/models/absent/load", "POST /v2/repository/models/absent/unload", "POST /models?url=absent"),
    *("PUT /models/absent", "PUT /models/absent/1.0/set-default", "DELETE /models/absent"),
]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    store = pack(folder / "store", "lab", "lab.py").parent
    pack(store, "speller", "speller.py")
    archive_for_torchserve(store, "probe", "probe_handler.py")
    (certificate, key), (client, client_key) = certify(folder, "server"), certify(folder, "client")
    (folder / "keys").write_text(f"# the web shop\n{KEY}\n")
    (folder / "admins").write_text(ADMIN)
    flags = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-client-ca-file", client]
    flags += ["--api-key-file", folder / "keys", "--admin-key-file", folder / "admins", "--cors-origin", f"{PAGE}:443/"]
    with Server(
        store, *flags, "--model-control", "--access-log", "--log-level=debug", "--max-queue-bytes", 64 << 20
    ) as running:
        running.folder, running.headers = folder, bearer(KEY)
        running.tls = ssl.create_default_context(cafile=certificate)
        running.tls.load_cert_chain(client, client_key)
        yield running


def channel(server):
    files = [(server.folder / name).read_bytes() for name in ("server.pem", "client.key", "client.pem")]
    options = [("grpc.max_receive_message_length", -1)]
    return grpc.secure_channel(f"127.0.0.1:{server.grpc}", grpc.ssl_channel_credentials(*files), options)


def code_of(call, key):
    try:
        list(call(iter([b""]), 30, [("authorization", f"Bearer {key}")] if key else []))
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def secured_socket(server):
    plain = socket.create_connection(("127.0.0.1", server.http), timeout=30)
    return server.tls.wrap_socket(plain, server_hostname="localhost")


def post(sent, key=KEY):
    head = f"POST /v2/models/lab/infer HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n"
    head += f"Content-Length: {len(sent)}\r\n\r\n"
    return head.encode() + sent


@pytest.mark.parametrize("route", USES + CHANGES)
def test_every_route_needs_its_key(server, route):
    for header in ("", "Bearer", "Bearer wrong", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer \xe9"):
        answer = server.request(*route.split(), headers={"Authorization": header})
        assert (answer.status, answer.headers["www-authenticate"]) == (401, "Bearer"), header
        assert b"key" in answer.body
    for header in (f"Bearer {KEY}", f"bearer  {ADMIN} "):
        status = server.request(*route.split(), headers={"Authorization": header}).status
        assert status == 403 if route in CHANGES and KEY in header else status not in (401, 403)


def test_every_grpc_method_needs_its_key_but_the_probes(server):
    probes = [f"{SERVICE_NAME}/{name}" for name in ("ServerLive", "ServerReady", "ModelReady")]
    probes += ["grpc.health.v1.Health/Check", f"{TORCHSERVE_SERVICE}/Ping"]
    uses = [f"{SERVICE_NAME}/{name}" for name in ("ModelInfer", "ModelStreamInfer", "ModelConfig", "RepositoryIndex")]
    uses += [f"{TORCHSERVE_SERVICE}/Predictions", "grpc.reflection.v1.ServerReflection/ServerReflectionInfo"]
    with channel(server) as link:
        for method in probes:
            assert code_of(link.stream_stream(f"/{method}"), None) == "OK"
        for method in uses:
            codes = [code_of(link.stream_stream(f"/{method}"), key) for key in (None, "wrong", KEY)]
            assert [code == "UNAUTHENTICATED" for code in codes] == [True, True, False], method
        for action in ("Load", "Unload"):
            codes = [
                code_of(link.stream_stream(f"/{SERVICE_NAME}/RepositoryModel{action}"), key)
                for key in (None, KEY, ADMIN)
            ]
            assert codes == ["UNAUTHENTICATED", "PERMISSION_DENIED", "INVALID_ARGUMENT"]


def test_probes_and_metrics_are_open(server):
    for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/lab/ready", "/ping", "/", "/health"):
        assert server.request("GET", path, headers={"Authorization": ""}).status == 200
    assert "lab" not in server.request("GET", "/v2/models/absent/ready", headers={"Authorization": ""}).error
    for path in ("/metrics", "/v2/health/ready"):  # with no certificate either
        assert server.request("GET", path, headers={"Authorization": ""}, port=server.metrics).status == 200


def test_a_refusal_comes_before_the_body_and_outlasts_it(server):
    with secured_socket(server) as connection:
        connection.sendall(
            b"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 999999\r\n\r\n"
        )
        assert connection.recv(1000).startswith(b"HTTP/1.1 401")
    with secured_socket(server) as connection:  # this client reads only once it has sent all
        connection.sendall(post(bytes(20_000_000), "wrong"))
        assert connection.makefile("rb").read().endswith(b'{"error": "the key is not valid"}')


def test_real_clients(server):
    url, files = (
        f"https://127.0.0.1:{server.http}",
        [server.folder / name for name in ("server.pem", "client.pem", "client.key")],
    )
    with openai.DefaultHttpxClient(verify=server.tls) as client:
        assert "lab" in [
            model.id for model in openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=client).models.list()
        ]
        with pytest.raises(openai.AuthenticationError, match="the key is not valid"):
            openai.OpenAI(base_url=f"{url}/v1", api_key="wrong", http_client=client).models.list()
    # It offers HTTP/2 as well.
    curl = ["curl", "-sS", "--cacert", files[0], "--cert", files[1], "--key", files[2], "--oauth2-bearer", KEY]
    printed = subprocess.check_output([*curl, "-d", json.dumps(ONE), f"{url}/v2/models/lab/infer"])
    assert json.loads(printed)["outputs"][0]["data"] == [42]
    flags = ["--url", url, "--ca-file", files[0], "--client-cert", files[1], "--client-key", files[2]]
    assert "[42]" in v2serve("infer", "lab", "x=21", *flags, env=os.environ | {"V2SERVE_API_KEY": KEY}).stdout
    assert "--api-key-file" in v2serve("status", *flags).stderr
    done = v2serve("bench", "lab", *flags, "--seconds=0.1", "--max-clients=2", "--api-key-file", server.folder / "keys")
    assert "Limited by" in done.stdout and "failed:" not in done.stdout, done.stderr


def test_large_bodies_of_concurrent_clients_stay_their_own(server):
    import gevent.ssl

    def context():
        context = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(server.folder / "server.pem")
        context.load_cert_chain(server.folder / "client.pem", server.folder / "client.key")
        return context

    def round_trip(n):
        values = np.arange(40_000 * n + 1) + n
        if n % 2:
            entry = {"name": "x", "datatype": "INT64", "shape": values.shape}
            request = message_class("ModelInferRequest")(
                model_name="lab", inputs=[entry], raw_input_contents=[values.tobytes()]
            )
            with channel(server) as link:
                reply = link.unary_unary(f"/{SERVICE_NAME}/ModelInfer")(
                    request.SerializeToString(), 60, [("authorization", f"Bearer {KEY}")]
                )
            return (
                message_class("ModelInferResponse").FromString(reply).raw_output_contents[0] == (2 * values).tobytes()
            )
        with triton.InferenceServerClient(f"localhost:{server.http}", ssl=True, ssl_context_factory=context) as client:
            given = triton.InferInput("x", list(values.shape), "INT64").set_data_from_numpy(values)
            return np.array_equal(client.infer("lab", [given], headers=bearer(KEY)).as_numpy("y"), 2 * values)

    assert together([partial(round_trip, n) for n in range(6)]) == [True] * 6


def test_a_client_with_no_certificate_or_no_tls_is_refused(server):
    stranger = ssl.create_default_context(cafile=server.folder / "server.pem")
    with pytest.raises(httpx.TransportError):
        httpx.get(f"https://127.0.0.1:{server.http}/v2/health/live", verify=stranger)
    for port in (server.http, server.grpc):
        answer = httpx.get(f"http://127.0.0.1:{port}/v2/health/live")
        assert (answer.status_code, "https://" in answer.text) == (400, True)


def test_replies_that_are_not_read_count_against_the_limit(server):
    front = psutil.Process(server.process.pid)
    before, sent = (
        front.memory_info().rss,
        json.dumps(body(tensor("x", [1]), blob=16 << 20, binary_data_output=True)).encode(),
    )
    answered = server.metric("request_seconds_count", model="lab")
    idle = [secured_socket(server) for _ in range(20)]
    for connection in idle:
        connection.sendall(post(sent))
    wait_until(lambda: server.metric("request_seconds_count", model="lab") == answered + 20)
    assert front.memory_info().rss - before < 200e6
    assert server.infer("lab", ONE)["y"].tolist() == [42]
    for connection in idle:
        connection.close()


def test_a_page_may_change_models_only_if_it_is_named_or_the_servers_own(server):
    itself = f"127.0.0.1:{server.http}"
    for route in CHANGES:
        for origin, host, is_refused in [
            *(
                (other, itself, True)
                for other in ("https://evil.example", "null", "http://127.0.0.1:1", f"{PAGE}.evil.example")
            ),
            ("http://rebound.example:8080", "rebound.example:8080", True),
            (f"https://{itself}", itself, False),
            (PAGE, itself, False),
        ]:
            answer = server.request(*route.split(), headers=bearer(ADMIN) | {"Origin": origin, "Host": host})
            assert (answer.status == 403) == is_refused, (route, origin)


def test_cors(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    allowed = server.request("OPTIONS", "/v2/models/lab/infer", headers=asking | {"Origin": PAGE, "Authorization": ""})
    assert (allowed.status, allowed.headers["access-control-allow-headers"]) == (200, "authorization,content-type")
    for answer in (
        allowed,
        server.infer("lab", ONE, {"Origin": PAGE}),
        server.infer("lab", ONE, {"Origin": PAGE} | bearer("x")),
    ):
        assert answer.headers["access-control-allow-origin"] == PAGE
    for method in ("OPTIONS", "POST"):
        other = server.request(method, "/v2/models/lab/infer", ONE, asking | {"Origin": "https://evil.example"})
        assert "access-control-allow-origin" not in other.headers


def test_keys_are_read_again_and_an_open_stream_loses_its_own(server):
    keys, later = server.folder / "keys", []
    keys.write_text(f"{KEY}\r\n{SECOND}\r\n", "utf-16")

    def requests():
        yield INFER
        wait_until(lambda: later)
        yield INFER

    with channel(server) as link:
        replies = link.stream_stream(f"/{SERVICE_NAME}/ModelStreamInfer")(
            requests(), 30, [("authorization", f"Bearer {SECOND}")]
        )
        assert message_class("ModelStreamInferResponse").FromString(next(replies)).infer_response.outputs
        keys.write_text("")  # as in the middle of saving it
        assert server.infer("lab", ONE).status == 200
        keys.write_text(KEY)
        later.append(True)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(replies)
    assert [server.infer("lab", ONE, bearer(key)).status for key in (KEY, SECOND)] == [200, 401]


def test_no_key_reaches_a_handler_or_the_log(server):
    assert KEY.encode() not in (shown := server.request("POST", "/predictions/probe", b"a", {"X-Tenant": "seen"}).body)
    assert b"seen" in shown
    server.get(f"/v2?key={KEY}")
    assert "GET /v2 200" in server.log and KEY not in server.log and ADMIN not in server.log


def test_a_client_authority_that_is_gone_admits_nobody(server):
    authority = server.folder / "client.pem"
    moved = authority.rename(server.folder / "moved.pem")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        server.get("/v2")
    moved.rename(authority)
    assert server.infer("lab", ONE)["y"].tolist() == [42]


def test_a_new_certificate_is_taken_without_a_restart(server):
    certificate, _ = certify(server.folder, "server")
    with pytest.raises(ssl.SSLCertVerificationError):
        server.get("/v2")
    server.tls = ssl.create_default_context(cafile=certificate)
    server.tls.load_cert_chain(server.folder / "client.pem", server.folder / "client.key")
    assert server.infer("lab", ONE)["y"].tolist() == [42]


def test_streams_and_then_the_drain(server):
    """It stops the server, so it comes last."""
    letters = [event["letter"] for event in events(server, "/v2/models/speller/generate_stream", {"word": "abc"})]
    assert "".join(letters) == "abc"
    gate = server.folder / "gate"
    request = message_class("ModelInferRequest")(
        model_name="lab",
        inputs=[X],
        parameters={"hold": {"string_param": str(gate)}, "blob": {"int64_param": 3_000_000}},
    )
    slow = body(tensor("x", [21]), hold=str(gate), blob=20_000_000, binary_data_output=True)
    with channel(server) as link, ThreadPoolExecutor() as pool, closing(server.connect()) as connection:
        call = link.stream_stream(f"/{SERVICE_NAME}/ModelStreamInfer")
        streamed = pool.submit(
            list, call(iter([request.SerializeToString()]), 60, [("authorization", f"Bearer {KEY}")])
        )
        connection.request("POST", "/v2/models/lab/infer", json.dumps(slow), bearer(KEY))
        wait_until(lambda: server.metric("requests_in_flight", model="lab") == 2)
        server.process.send_signal(signal.SIGTERM)
        time.sleep(0.3)
        gate.touch()
        time.sleep(1)  # its reply waits, unread
        assert connection.getresponse().read().endswith(bytes(20_000_000))
        (last,) = map(message_class("ModelStreamInferResponse").FromString, streamed.result())
        assert list(last.infer_response.outputs[0].contents.int64_contents) == [42]
        assert server.process.wait(30) == 0
    assert "Traceback" not in server.log


def test_torchserves_properties_and_a_plain_management_address(tmp_path):
    (store := tmp_path / "store").mkdir()
    certificate, key = certify(tmp_path, "server")
    files = {"certificate_file": certificate.name, "private_key_file": str(key), "cors_allowed_origin": "*"}
    with InPlaceOfTorchServe(store, secured=["inference"], enable_model_api="true", **files) as server:
        server.wait_until_loaded()
        trusting = ssl.create_default_context(cafile=certificate)
        answer = httpx.get(f"https://127.0.0.1:{server.http}/ping", verify=trusting, headers={"Origin": PAGE})
        assert (answer.json(), answer.headers["access-control-allow-origin"]) == ({"status": "Healthy"}, "*")
        with grpc.secure_channel(
            f"127.0.0.1:{server.grpc}", grpc.ssl_channel_credentials(certificate.read_bytes())
        ) as link:
            assert b"Healthy" in link.unary_unary(f"/{TORCHSERVE_SERVICE}/Ping")(b"", 30)
        manage = partial(server.request, port=server.management)
        assert (manage("GET", "/models").json, manage("GET", "/ping").status) == ({"models": []}, 404)
        assert manage("DELETE", "/models/absent", headers={"Origin": PAGE}).status == 403
