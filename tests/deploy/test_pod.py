"""The pod, rehearsed as a process: the runtime's own command, args, env and probes, on read-only storage."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import transformers
import yaml
from kserve_storage import Storage

from support import MODELS, ROOT, grpc_client
from support.bodies import body, tensor
from support.packing import pack, v2serve
from support.servers import PlainTorchServe, Server, wait_until
from support.tiny_models import tiny_bert
from v2serve.archives.properties import read_properties
from v2serve.envelopes import V2Error
from v2serve.server.api.origins import Origins
from v2serve.server.models.state_file import StateFile

pytestmark = pytest.mark.slow
(CONTAINER,) = yaml.safe_load((ROOT / "deploy/runtime/v2serve.yaml").read_text())["spec"]["containers"]


@pytest.fixture
def node():
    """A folder that another user can enter, with the pod's scratch volume."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "tmp").mkdir()
        Path(folder, "tmp").chmod(0o1777)
        yield Path(folder)


def start_pod(node, *service_args, env=None, **options):
    command = [*CONTAINER["command"], *(a.replace("/mnt/models", str(node / "models")) for a in CONTAINER["args"])]
    if os.geteuid() == 0:
        # A UID with no name. It may read everything, as Python may be installed in root's home, but write only scratch.
        capability = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        command = [shutil.which("setpriv"), "--reuid=12345", "--regid=12345", "--clear-groups", *capability, *command]
    environment = {
        variable["name"]: variable["value"].replace("/tmp", str(node / "tmp")) for variable in CONTAINER["env"]
    }
    environment |= {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "INFERENCE_SERVICE_NAME": "other",
        **{name: os.environ[name] for name in os.environ.keys() & {"PYTHONPATH"}},  # a checkout that is not installed
        **(env or {}),
    }
    # The host and the ports follow the runtime's own, as a service's args do, and must win.
    return Server(None, *service_args, command=command, env=environment, workers=None, cwd="/", **options)


def probe(server, kind):
    action = CONTAINER[f"{kind}Probe"]["httpGet"]
    assert f"--http-port={action['port']}" in CONTAINER["args"]
    return server.get(action["path"]).status


def make_read_only(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)


def double(server, model, value):
    return server.infer(model, body(tensor("x", [value])))["y"][0]


def test_a_torchserve_users_storage_under_the_runtime(node, shared):
    bucket = node / "bucket"
    pack(bucket / "model-store", "mnist", "lab.py")
    (bucket / "config").mkdir()
    shutil.copy(shared / "samples/kserve_config.properties", bucket / "config/config.properties")
    (node / "models").mkdir()
    Storage.download(f"file://{bucket}", str(node / "models"))
    make_read_only(node / "models")
    with start_pod(node) as server:
        assert server.descendants()[-1].uids().real != 0
        assert [probe(server, kind) for kind in ("startup", "liveness", "readiness")] == [200] * 3
        # Knative points the liveness probe at the service's one port, even if that is gRPC's.
        assert server.request("GET", CONTAINER["livenessProbe"]["httpGet"]["path"], port=server.grpc).status == 200
        assert "ignoring inference_address" in server.log
        assert double(server, "mnist", 4) == 8
        inputs = [{"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [5]}}]
        assert grpc_client.call(server, "ModelInfer", model_name="mnist", inputs=inputs).outputs[
            0
        ].contents.int64_contents == [10]

        def keep_sending(client):
            """Until it is turned away at the door. A request that was let in and then lost raises."""
            for count in range(2000):
                try:
                    assert server.infer("mnist", body(tensor("x", [client]), sleep=0.05))["y"][0] == 2 * client
                except ConnectionRefusedError:
                    return count
            raise AssertionError("the server never stopped accepting")

        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(keep_sending, client) for client in range(8)]
            time.sleep(0.5)
            server.process.terminate()
            wait_until(lambda: probe(server, "readiness") == 503)
            assert probe(server, "liveness") == 200
        assert min(client.result() for client in clients) > 3
        assert server.process.wait(30) == 0


def test_a_plain_hugging_face_folder_is_served_under_the_services_name_with_keys_from_a_secret(node):
    """The folder is as `hf://` leaves it, and the Secret as the kubelet mounts and swaps it."""
    folder = tiny_bert(node / "models", "BertForSequenceClassification")
    (node / "models/transformers.py").write_text("raise SystemExit('the code of the model was run')")
    (node / "models/.cache/huggingface").mkdir(parents=True)
    (expected,) = transformers.pipeline("text-classification", folder)("A fine film.")
    make_read_only(node / "models")
    service = yaml.safe_load((ROOT / "deploy/services/hub-with-keys.yaml").read_text())["spec"]["predictor"]
    (mount,), (item,) = service["model"]["volumeMounts"], service["volumes"][0]["secret"]["items"]

    def set_secret(key):
        (node / f"secret/..{key}").mkdir(parents=True)
        (node / f"secret/..{key}" / item["path"]).write_text(key)
        (node / "secret/..next").symlink_to(f"..{key}")
        (node / "secret/..next").replace(node / "secret/..data")

    def ask(key):
        return server.infer("other", body(tensor("text", ["A fine film."])), {"Authorization": f"Bearer {key}"})

    first, second = secrets.token_hex(32), secrets.token_hex(32)
    set_secret(first)
    (node / "secret" / item["path"]).symlink_to(f"..data/{item['path']}")
    flags = [flag.replace(mount["mountPath"], str(node / "secret")) for flag in service["model"]["args"]]
    with start_pod(node, *flags, "--drain-delay=0", "--workers=1") as server:
        assert (probe(server, "readiness"), ask(second).status) == (200, 401)
        answer = ask(first)
        assert (answer["label"].item(), answer["score"].item()) == (expected["label"], pytest.approx(expected["score"]))
        set_secret(second)
        wait_until(lambda: ask(second).status == 200, 20)
        assert ask(first).status == 401


def test_kserves_agent_loads_and_unloads_from_an_empty_store(node):
    (node / "models").mkdir()
    with start_pod(node, "--model-control", "--drain-delay=0") as server:
        assert probe(server, "readiness") == 200
        folder = node / "models/trained"
        folder.mkdir()
        Storage.download(f"file://{pack(node / 'bucket', 'lab', 'lab.py').parent}", str(folder))
        (folder / "SUCCESS.0123").touch()
        assert server.control("trained", "load").status == 200
        assert double(server, "trained", 4) == 8
        shutil.rmtree(folder)
        assert double(server, "trained", 5) == 10
        assert server.control("trained", "unload").status == 200
        assert (server.get("/v2/models/trained/ready").status, probe(server, "readiness")) == (404, 200)
        assert server.get("/v2serve/status").json["pinned"]["models"] == []
        shutil.copytree(node / "bucket", folder)
        assert server.control("trained", "load").json == {"name": "trained", "load": True}
        assert double(server, "trained", 6) == 12


def test_a_container_that_restarts_keeps_a_rollback_and_a_services_args_pin_a_version(node):
    for version in ("1.0", "2.0"):
        pack(node / "models", "lab", "lab.py", version=version)
    make_read_only(node / "models")

    def answering(server):
        return server.infer("lab", body(tensor("x", [1]))).json["model_version"]

    with start_pod(node, "--model-control", "--drain-delay=0", "--models=lab.mar") as server:
        assert answering(server) == "1.0"
        assert "warning" not in server.control("lab", "load", config='{"version_policy": {"latest": {}}}').json
    with start_pod(node, "--drain-delay=0", "--models=lab.mar") as server:
        assert answering(server) == "2.0"


def test_a_store_that_appears_late_as_a_symlink(node):
    with start_pod(node, "--drain-delay=0", env={"MODEL_INIT_MODE": "async"}, wait=False) as server:
        time.sleep(1.5)
        assert [probe(server, kind) for kind in ("startup", "readiness")] == [200, 503]
        (node / "models").symlink_to(pack(node / "image", "lab", "lab.py").parent)
        server.wait_for(lambda: probe(server, "readiness") == 200)
        assert double(server, "lab", 4) == 8


@contextmanager
def modelcar(node, contents):
    """As KServe does for oci://, links the store to files that exist only in another process's mount namespace."""
    mount = node / "only-in-the-sidecar"
    mount.mkdir(exist_ok=True)
    script = 'mount -t tmpfs tmpfs "$1" && cp -R "$2/." "$1" && ln -sfn "/proc/$$/root$1" "$3" && echo linked && cat'
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    command = [*unshare, "sh", "-c", script, "sh", mount, contents, node / "models"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sidecar:
        if not sidecar.stdout.readline():
            pytest.skip("needs a mount namespace")
        assert not list((node / "models").resolve().iterdir())
        yield


def test_a_store_inside_a_sidecar_is_served_and_outlives_the_sidecars_restart(node):
    folder = tiny_bert(node / "image", "BertForSequenceClassification")
    (expected,) = transformers.pipeline("text-classification", folder)("A fine film.")
    environment = {**os.environ, "MODEL_INIT_MODE": "async", "INFERENCE_SERVICE_NAME": "films"}

    def score():
        return server.infer("films", body(tensor("text", ["A fine film."])))["score"].item()

    with Server(node / "models", "--enable-model-api", "--model-control", env=environment, wait=False) as server:
        with modelcar(node, folder):
            server.wait_for(server.has_loaded)
            assert score() == pytest.approx(expected["score"])
        with modelcar(node, folder):  # A new worker reads the weights through the link as it is now.
            scaled = server.request("PUT", "/models/films?min_worker=2&synchronous=true", port=server.grpc)
            assert scaled.status == 200, scaled.body
            assert score() == pytest.approx(expected["score"])


def test_a_sidecars_store_keeps_its_state_file_and_another_user_is_told_the_cure(node):
    store = pack(node / "image", "lab", "lab.py").parent
    before = StateFile(node / "state", node / "models").path
    with modelcar(node, store):
        assert StateFile(node / "state", node / "models").path == before
        if os.geteuid() == 0:
            with pytest.raises(AssertionError, match="set uidModelcar"):
                start_pod(node, env={"MODEL_INIT_MODE": "async"})


def test_a_deployments_init_container_fills_the_store_from_hugging_face(node):
    uri = "hf://sentence-transformers/all-MiniLM-L6-v2:main"
    printed = v2serve("manifest", "search", "--kind", "deployment", "--storage-uri", uri).stdout
    (download,) = next(yaml.safe_load_all(printed))["spec"]["template"]["spec"]["initContainers"]
    for _ in range(2):  # Kubernetes may run it again.
        done = v2serve(*(word.replace("/mnt", str(node)) for word in download["command"][1:]))
        assert done.returncode == 0, done.stderr
    weights = sorted(path.name for path in (node / "models").iterdir() if path.suffix in (".safetensors", ".bin"))
    assert weights == ["model.safetensors"]
    with start_pod(node, "--drain-delay=0", "--workers=1") as server:
        assert server.infer("other", body(tensor("text", ["A fine film."])))["embedding"].shape == (1, 384)


def test_a_port_that_docker_publishes_on_loopback_refuses_web_pages():
    """In a container the server's own address is not loopback. No socket is opened here."""
    page = {b"origin": b"https://page.example", b"host": b"localhost:8080"}
    Origins([]).check_keyless(page, "172.18.0.2")
    with pytest.raises(V2Error, match="--cors-origin"):
        Origins([], everywhere=True).check_keyless(page, "172.18.0.2")


def test_an_upload_folder_serves_under_both_runtimes(java, node):
    done = v2serve("pack", "lab", "--handler", MODELS / "lab.py", "--upload-folder", node / "models")
    assert done.returncode == 0, done.stderr
    with start_pod(node, "--drain-delay=0") as server:
        assert double(server, "lab", 4) == 8
    snapshot = read_properties(node / "models/config/config.properties")["model_snapshot"]
    with PlainTorchServe(
        node / "models/model-store", snapshots=True, model_snapshot=snapshot, load_models=""
    ) as server:
        assert double(server, "lab", 4) == 8


def test_requirements_are_installed_only_when_asked_and_outside_the_store(engine, tmp_path):
    with zipfile.ZipFile(tmp_path / "factor-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("factor.py", "FACTOR = 7\n")
        wheel.writestr(
            "factor-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: factor\nVersion: 1\nRequires-Dist: torch\n"
        )
        wheel.writestr("factor-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("factor-1.dist-info/RECORD", "")
    (tmp_path / "requirements.txt").write_text("--no-index\n./factor-1-py3-none-any.whl\n")
    (tmp_path / "needy.py").write_text(
        "import factor\ndef handle(data, context):\n    return data and [{'y': factor.FACTOR}]\n"
    )
    recipe = {"requirements": tmp_path / "requirements.txt", "extra_files": [Path(wheel.filename)]}
    store = pack(tmp_path / "store", "needy", tmp_path / "needy.py", **recipe).parent
    with Server(store, engine=engine) as server:
        reason = server.index()["needy"]["reason"]
        assert "No module named 'factor'" in reason and "install_py_dep_per_model" in reason
    (tmp_path / "config.properties").write_text("install_py_dep_per_model=true\nload_models=all\n")
    with Server(store, "--ts-config", tmp_path / "config.properties", "--disable-token-auth", engine=engine) as server:
        assert double(server, "needy", 1) == 7
    assert [path.name for path in store.iterdir()] == ["needy.mar"]
