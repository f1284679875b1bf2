"""The ranges in pyproject.toml are true: the commands and the server run on the lowest version of each but torch."""

import os
import subprocess
import sys
import tomllib

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from packaging.requirements import Requirement

from support import MODELS, ROOT, grpc_client
from support.bodies import body, tensor
from support.packing import V2SERVE, v2serve
from support.servers import Server, wait_until

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDED = {needed.name: needed for needed in map(Requirement, PROJECT["dependencies"])}


@pytest.fixture(scope="module")
def lowest(tmp_path_factory):
    """An environment in which they come first. What they need in turn is at its newest, as a user would get it."""
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the lowest versions have wheels for the lowest Python, 3.11")
    folder = tmp_path_factory.mktemp("lowest")
    pins = [f"{name}=={s.version}" for name, needed in NEEDED.items() for s in needed.specifier if s.operator == ">="]
    assert len(pins) == len(NEEDED), "each dependency needs a lower bound"
    # TorchServe's two have one release in their ranges, which is installed already.
    pins = [pin for pin in pins if not pin.startswith("torch")]
    options = ["--quiet", "--only-binary=:all:", "--no-compile", "--no-warn-conflicts", "--target", folder]
    done = subprocess.run([sys.executable, "-m", "pip", "install", *options, *pins], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return folder, os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.mark.slow
def test_the_commands_explain_themselves(lowest):
    assert "--reload" in v2serve("serve", "--help", env=lowest[1]).stdout
    assert "Missing option '--storage-uri'" in v2serve("manifest", "m", env=lowest[1]).stderr


@pytest.mark.slow
def test_the_server_answers_on_each_transport_and_reloads(lowest, tmp_path):
    folder, environment = lowest
    (handler := tmp_path / "words.py").write_text((MODELS / "words.py").read_text())
    (tmp_path / "config.properties").write_text("# café\njob_queue_size = 50\n", encoding="latin-1")
    command = [V2SERVE, "serve", handler, "--reload", "--drain-delay=0", "--ts-config", tmp_path / "config.properties"]
    with Server(None, "--disable-token-auth", command=command, env=environment) as server:
        mapped = " ".join(region.path for process in server.descendants() for region in process.memory_maps())
        assert f"{folder}/numpy" in mapped and f"{folder}/orjson" in mapped
        assert server.infer("words", body(tensor("text", ["four"])))["length"].tolist() == [4]
        form = b'--b\r\nContent-Disposition: form-data; name="text"\r\n\r\nthree\r\n--b--\r\n'
        sent = server.request("POST", "/predictions/words", form, {"Content-Type": "multipart/form-data; boundary=b"})
        assert sent.json["length"] == 5
        inputs = [{"name": "text", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"ab"]}}]
        outputs = grpc_client.call(server, "ModelInfer", model_name="words", inputs=inputs).outputs
        assert [list(output.contents.int64_contents) for output in outputs if output.name == "length"] == [[2]]
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
            status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
            assert status == health_pb2.HealthCheckResponse.SERVING
            assert "inference.GRPCInferenceService" in ProtoReflectionDescriptorDatabase(channel).get_services()
        assert server.metric("requests_total", outcome="ok") == 3
        handler.write_text("def")
        assert wait_until(lambda: "SyntaxError" in server.log, 60)


def test_python_3_14_needs_no_pysimdjson():
    marker = NEEDED["pysimdjson"].marker
    assert [marker.evaluate({"python_version": python}) for python in ("3.11", "3.13", "3.14")] == [True, True, False]
    code = (
        "import sys; sys.modules['simdjson'] = None\n"
        "import v2serve.server.app\n"
        "from v2serve.envelopes.codecs.v2.rest import decode_reply\n"
        "print(decode_reply(sys.argv[1].encode(), None)[0]['y'].data.tolist())"
    )
    reply = '{"outputs": [{"name": "y", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 2]}]}'
    assert subprocess.check_output([sys.executable, "-c", code, reply], text=True) == "[[0.5, 2.0]]\n"
