"""Validated against KServe's CRDs on a real API server. No KServe controller runs here."""

import itertools
import os
import shlex
import subprocess
from pathlib import Path

import kserve
import kubernetes
import pytest
import yaml
from typer.testing import CliRunner

from support import ROOT
from v2serve.cli.main import app

RUNTIME = yaml.safe_load((ROOT / "deploy/runtime/v2serve.yaml").read_text())
EXAMPLES = sorted((ROOT / "deploy/services").glob("*.yaml"))
SCALINGS = [
    "",
    "--scale-on cpu --max-replicas 3",
    "--scale-on rps --scale-target 50 --min-replicas 0",
    "--scale-on queue --max-replicas 9 --prometheus-url http://prometheus:9090 --namespace default",
    "--canary-percent 20 --scale-on concurrency",
]


def manifest(arguments):
    return CliRunner().invoke(app, ["manifest", *shlex.split(arguments)])


@pytest.fixture(scope="module")
def services():
    """The examples, and every combination of options that is not refused."""
    uris = itertools.cycle(["s3://b/a path: #1", "gs://b/m", "pvc://claim/m", "hf://org/m:rev", "oci://r.example/m:1"])
    sizes = ["", "--gpus 2 --cpu 500m --memory 8Gi --image r.example/v2serve:1 --service-account reader"]
    sizes += ["--kserve-version 0.16 --gpus 1 --api-key-secret keys --admin-key-secret keys:ops.txt"]
    combinations = itertools.product(
        ["rest", "grpc", "both"], ["", "--mode standard", "--mode knative"], SCALINGS, sizes
    )
    results = [
        manifest(f"m{n} --storage-uri '{next(uris)}' --protocol {' '.join(c)}") for n, c in enumerate(combinations)
    ]
    generated = [yaml.safe_load(result.stdout) for result in results if result.exit_code == 0]
    assert len(generated) > 50
    return generated + [yaml.safe_load(path.read_text()) for path in EXAMPLES]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("My_Model", "name 'My_Model'"),
        ("1st", "name '1st'"),
        ("a.b", "name 'a.b'"),
        ("'a\n'", "name 'a\\n'"),
        ("a" * 46, "too long"),
        ("m --namespace Prod", "namespace"),
        ("m --storage-uri /local/path", "s3://"),
        ("m --storage-uri ftp://host/m", "s3://"),
        ("m --storage-uri s3://", "bucket"),
        ("m --storage-uri pvc://My_Claim/m", "PersistentVolumeClaim"),
        ("m --storage-uri https://a.blob.core.windows.net", "CONTAINER"),
        ("m --protocol both --mode knative", "Standard"),
        ("m --min-replicas 3 --max-replicas 2", "--min-replicas"),
        ("m --scale-on queue --max-replicas 2", "--prometheus-url"),
        ("m --storage-secret token", "--service-account"),
        ("m --memory 8GB", "quantity"),
        ("m --memory 8", "unit"),
        ("m --kserve-version latest", "like 0.16"),
        ("m --kserve-version 0.14.1", "0.15 and later"),
        ("m --api-key-secret My_Keys", "a Secret's name"),
        ("m --api-key-secret ''", "a Secret's name"),
        ("m --admin-key-secret keys:a/b", "ENTRY"),
        ("m --admin-key-secret keys:..", "ENTRY"),
    ],
)
def test_what_kubernetes_or_kserve_would_refuse_is_refused(arguments, words):
    result = manifest(f"--storage-uri s3://bucket/m {arguments}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


@pytest.mark.parametrize(
    ("version", "names"),
    [
        ("", ["RawDeployment", "Serverless"]),
        ("--kserve-version 0.15.2", ["RawDeployment", "Serverless"]),
        ("--kserve-version v0.16.0", ["Standard", "Knative"]),
        ("--kserve-version 0.20", ["Standard", "Knative"]),
        ("--kserve-version 1.0", ["Standard", "Knative"]),
    ],
)
def test_a_mode_has_a_name_that_the_clusters_version_knows(version, names):
    for options in (["--mode standard", "--mode knative"], ["--protocol both", "--min-replicas 0"]):
        services = [yaml.safe_load(manifest(f"m --storage-uri s3://b {version} {flag}").stdout) for flag in options]
        assert [service["metadata"]["annotations"]["serving.kserve.io/deploymentMode"] for service in services] == names
    assert ("--kserve-version" in manifest(f"m --storage-uri s3://b {version} --mode standard").stderr) == (not version)


def test_a_gpu_gets_the_tag_that_the_dockerfile_builds_for_cuda_and_the_driver_is_named():
    def model_and_note(options):
        result = manifest(f"m --storage-uri s3://b {options}")
        return yaml.safe_load(result.stdout)["spec"]["predictor"]["model"], result.stderr

    model, note = model_and_note("--gpus 1")
    assert f"-t v2serve:{model['runtimeVersion']} --build-arg VARIANT=cuda" in (ROOT / "deploy/Dockerfile").read_text()
    assert "image" not in model and "driver 580" in note
    assert model["args"] == ["--require-gpus=1"]
    assert model["resources"]["limits"] == {"cpu": "6", "memory": "14Gi", "nvidia.com/gpu": "1"}
    assert "\ntorch==2.13." in (ROOT / "constraints.txt").read_text(), "another torch may need another driver"
    model, note = model_and_note("--gpus 1 --image r.example/mine:7")  # a runtimeVersion would replace its tag
    assert "runtimeVersion" not in model and "VARIANT=cuda" in note
    model, note = model_and_note("")
    assert "runtimeVersion" not in model and not note


def test_keys_come_from_a_secret_that_can_be_rotated():
    printed = manifest("m --storage-uri s3://b --api-key-secret ours --admin-key-secret theirs:ops.txt").stdout
    predictor = yaml.safe_load(printed)["spec"]["predictor"]
    volumes, files = {volume["name"]: volume["secret"] for volume in predictor["volumes"]}, {}
    for mount in predictor["model"]["volumeMounts"]:
        assert "subPath" not in mount
        secret = volumes[mount["name"]]
        files |= {
            f"{mount['mountPath']}/{item['path']}": (secret["secretName"], item["key"]) for item in secret["items"]
        }
    assert {flag: files[file] for flag, file in (flag.split("=") for flag in predictor["model"]["args"])} == {
        "--api-key-file": ("ours", "api-keys"),
        "--admin-key-file": ("theirs", "ops.txt"),
    }


def test_a_name_that_yaml_would_misread_stays_a_string():
    assert yaml.safe_load(manifest("no --storage-uri s3://b --namespace 123").stdout)["metadata"] == {
        "name": "no",
        "namespace": "123",
    }


@pytest.mark.parametrize(
    "path", [path for path in EXAMPLES if "# v2serve manifest" in path.read_text()], ids=lambda path: path.name
)
def test_an_example_is_what_its_command_prints(path):
    command = path.read_text().splitlines()[1].removeprefix("# v2serve manifest")
    assert yaml.safe_load(path.read_text()) == yaml.safe_load(manifest(command).stdout)


def test_the_mistakes_that_the_crds_let_through_in_a_runtime():
    spec = RUNTIME["spec"]
    (container,) = spec["containers"]
    assert (container["name"], spec["protocolVersions"]) == ("kserve-container", ["v2", "grpc-v2"])
    assert "ports" not in container
    assert "PYTHONPATH" not in [variable["name"] for variable in container["env"]]
    assert "server-type" not in yaml.safe_dump(RUNTIME)
    assert f"--metrics-port={spec['annotations']['prometheus.kserve.io/port']}" in container["args"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    # So no priority can clash, and no existing service moves.
    formats = {entry["name"]: entry["autoSelect"] for entry in spec["supportedModelFormats"]}
    assert formats == {"v2serve": True, "pytorch": False}


def test_the_mistakes_that_the_crds_let_through_in_a_service(services):
    for service in services:
        predictor = service["spec"]["predictor"]
        model, annotations = predictor["model"], service["metadata"].get("annotations", {})
        runtime = RUNTIME["spec"]
        assert model["runtime"] == RUNTIME["metadata"]["name"]
        assert model["protocolVersion"] in runtime["protocolVersions"]
        assert model["modelFormat"]["name"] in [entry["name"] for entry in runtime["supportedModelFormats"]]
        mode, ports = annotations.get("serving.kserve.io/deploymentMode"), model.get("ports", [])
        if mode not in ("Standard", "RawDeployment"):
            assert len(ports) <= 1 and "autoScaling" not in predictor
            assert not ports or ports[0]["name"] == "h2c"
        if mode not in ("Knative", "Serverless"):
            assert "canaryTrafficPercent" not in predictor and predictor.get("minReplicas") != 0
        assert ("autoScaling" in predictor) == (annotations.get("serving.kserve.io/autoscalerClass") == "keda")


class Cluster:
    def __init__(self, work):
        self.kubeconfig = work / "run/kubeconfig"
        self._command = [work / "k8s/bin/kubectl", "--kubeconfig", self.kubeconfig, "--cache-dir", work / "run/cache"]

    def kubectl(self, *arguments, documents=()):
        return subprocess.run(
            [*self._command, *arguments], input=yaml.safe_dump_all(documents), capture_output=True, text=True
        )

    def validate(self, *documents):
        return self.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", documents=documents)


@pytest.fixture(scope="module")
def cluster(shared):
    work = Path(os.environ.get("K8S_WORK", ROOT / "build/kubernetes"))
    if not (work / "k8s/bin/kube-apiserver").exists():
        pytest.skip("needs a Kubernetes API server in K8S_WORK, as .ci/run installs it")
    script, environment = ["bash", shared / "apiserver.sh"], {**os.environ, "K8S_WORK": str(work)}
    subprocess.run([*script, "start"], env=environment, check=True)
    yield Cluster(work)
    subprocess.run([*script, "stop"], env=environment, check=True)


@pytest.mark.slow
def test_every_manifest_is_accepted_and_a_misspelt_field_is_not(cluster, services):
    built = list(yaml.safe_load_all(cluster.kubectl("kustomize", ROOT / "deploy").stdout))
    assert len(built) == 1 + len(EXAMPLES)
    done = cluster.validate(*built, *services)
    assert done.returncode == 0, done.stderr
    for document, word in ((services[0], "storageUri"), (RUNTIME, "readinessProbe")):
        done = cluster.validate(yaml.safe_load(yaml.safe_dump(document).replace(word, word.lower())))
        assert done.returncode == 1 and word.lower() in done.stderr


@pytest.mark.slow
def test_the_runtimes_pod_passes_pod_security_restricted(cluster):
    assert cluster.kubectl("create", "namespace", "strict").returncode == 0
    assert (
        cluster.kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted").returncode == 0
    )

    def pod(containers, volumes, **_):
        metadata = {"name": "p", "namespace": "strict"}
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": metadata,
            "spec": {"containers": containers, "volumes": volumes},
        }

    done = cluster.validate(pod(**RUNTIME["spec"]))
    assert done.returncode == 0, done.stderr
    assert "violates PodSecurity" in cluster.validate(pod([{"name": "c", "image": "i"}], [])).stderr


@pytest.mark.slow
def test_a_service_is_created_and_read_back_through_kserves_sdk(cluster):
    service = yaml.safe_load(manifest(f"by-sdk --storage-uri s3://b/m --gpus 1 {SCALINGS[3]}").stdout)
    client = kserve.KServeClient(config_file=str(cluster.kubeconfig))
    metadata = kubernetes.client.V1ObjectMeta(**service["metadata"])
    client.create(
        kserve.V1beta1InferenceService(
            api_version=service["apiVersion"], kind=service["kind"], metadata=metadata, spec=service["spec"]
        )
    )
    assert client.get("by-sdk", namespace="default")["spec"] == service["spec"]


@pytest.mark.slow
def test_plain_deployments_are_accepted_and_their_pods_are_restricted(cluster):
    namespace = {"name": "plain", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    created = cluster.kubectl(
        "create", "-f", "-", documents=[{"apiVersion": "v1", "kind": "Namespace", "metadata": namespace}]
    )
    assert created.returncode == 0, created.stderr
    uris = ["'s3://b/a path: #1'", "https://h.example/m.mar", "pvc://claim", "pvc://claim/a/b", "oci://r.example/m:1"]
    options = [
        "",
        "--protocol grpc --scale-on cpu --scale-target 50 --min-replicas 2 --max-replicas 3 --cpu 500m --memory 8Gi",
        "--protocol both --gpus 2 --service-account reader --api-key-secret keys --admin-key-secret keys:ops.txt",
    ]
    documents = []
    for number, (uri, flags) in enumerate(itertools.product([*uris, "hf://org/m:rev --storage-secret token"], options)):
        printed = manifest(f"d{number} --kind deployment --namespace plain --storage-uri {uri} {flags}").stdout
        deployment, service, autoscaler = yaml.safe_load_all(printed)
        spec = deployment["spec"]["template"]["spec"]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": deployment["metadata"], "spec": spec}
        documents += [deployment, service, autoscaler, pod]
    done = cluster.validate(*documents)
    assert (done.returncode, done.stderr) == (0, "")
