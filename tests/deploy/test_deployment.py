"""`manifest --kind deployment`. test_manifests.py gives its output to a real API server."""

import re
import shlex
from dataclasses import fields

import pytest
import yaml
from typer.testing import CliRunner

from support import ROOT
from v2serve.cli.main import app
from v2serve.cli.manifest.options import Service

RUNTIME = yaml.safe_load((ROOT / "deploy/runtime/v2serve.yaml").read_text())["spec"]
KEDA = "--scale-on queue --max-replicas 3 --prometheus-url http://prometheus:9090"


def manifest(options, name="m"):
    arguments = f"manifest {name} --kind deployment --storage-uri s3://b/m {options}"
    return CliRunner().invoke(app, shlex.split(arguments))


def documents(options="", name="m"):
    result = manifest(options, name)
    assert result.exit_code == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))


def pod(options=""):
    return documents(options)[0]["spec"]["template"]["spec"]


def test_the_pod_is_the_runtimes_and_the_other_objects_find_it():
    deployment, service, autoscaler = documents("--protocol both --min-replicas 2 --max-replicas 5")
    template = deployment["spec"]["template"]
    (ours,), (theirs,) = template["spec"]["containers"], RUNTIME["containers"]
    for key in theirs.keys() - {"name", "env", "volumeMounts"}:
        assert ours[key] == theirs[key], key
    assert all(entry in ours[key] for key in ("env", "volumeMounts") for entry in theirs[key])
    assert template["metadata"]["annotations"].items() <= RUNTIME["annotations"].items()
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert [port["port"] for port in service["spec"]["ports"]] == [8080, 8081]
    scaling = autoscaler["spec"]
    assert (scaling["scaleTargetRef"]["name"], scaling["minReplicas"], scaling["maxReplicas"]) == ("m", 2, 5)
    assert "replicas" not in deployment["spec"]


@pytest.mark.parametrize("option", [field.name for field in fields(Service) if field.name not in ("name", "kind")])
def test_each_option_changes_the_output_or_is_refused(option):
    values = {"storage_uri": "gs://b/m", "memory": "3Gi", "protocol": "grpc", "mode": "standard", "scale_on": "rps"}
    flag = f"--{option.replace('_', '-')}"
    result = manifest(f"{flag} {values.get(option, 2)}")
    if option in ("mode", "scale_on", "scale_target", "prometheus_url", "canary_percent", "kserve_version"):
        assert result.exit_code == 2 and flag in result.stderr
    else:
        assert result.exit_code == 0 and result.stdout != manifest("").stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--min-replicas 0", "needs KServe"),
        ("--storage-uri file:///models", "needs KServe"),
        ("--storage-uri pvc://claim/a/../b", "'..'"),
        ("--storage-uri pvc://claim --storage-secret token", "does nothing"),
        ("--storage-uri hf://bert", "OWNER/MODEL"),
        ("--storage-uri 'oci://r.example/a b'", "expected an image"),
        ("--gpus 1 --cpu 4Gi", "expected cores"),
        ("--cpu 0", "more than none"),
    ],
)
def test_what_a_deployment_cannot_follow_is_refused(options, words):
    result = manifest(options)
    assert (result.exit_code, result.stdout) == (2, "") and words in result.stderr


def test_each_storage_reaches_the_store():
    claimed = pod("--storage-uri pvc://claim/team/m/")
    assert claimed["volumes"][1]["persistentVolumeClaim"] == {"claimName": "claim", "readOnly": True}
    assert claimed["containers"][0]["volumeMounts"][1]["subPath"] == "team/m" and "initContainers" not in claimed
    (copy,) = pod("--storage-uri oci://r.example/m:1")["initContainers"]
    assert (copy["image"], copy["command"][0]) == ("r.example/m:1", "cp")
    (download,) = pod("--storage-uri 's3://b/$(AWS_SECRET_ACCESS_KEY)' --storage-secret aws")["initContainers"]
    assert download["args"] == ["s3://b/$$(AWS_SECRET_ACCESS_KEY)", "/mnt/models"]
    assert download["envFrom"] == [{"secretRef": {"name": "aws"}}]


@pytest.mark.parametrize(
    ("options", "cpu", "memory"),
    [("--gpus 1", "6", "14Gi"), ("--gpus 2", "11", "25Gi"), ("--gpus 1 --cpu 2500m", "2500m", "11Gi")],
)
def test_a_gpu_is_required_and_brings_cores_and_memory(options, cpu, memory):
    (server,), gpus = pod(options)["containers"], options.split()[1]
    assert server["resources"]["limits"] == {"cpu": cpu, "memory": memory, "nvidia.com/gpu": gpus}
    assert server["args"][-1] == f"--require-gpus={gpus}" and server["image"].endswith("-cuda")


@pytest.mark.parametrize("name", ["m", "a" * 46, "a" * 47, "a" * 54])
def test_keda_counts_all_unanswered_requests_of_these_pods_only(name):
    (trigger,) = documents(f"{KEDA} --namespace team", name)[2]["spec"]["triggers"]
    query = trigger["metadata"]["query"]
    pods = re.fullmatch(r'sum\(v2serve_requests_in_flight\{pod=~"(.*)",namespace="team"\}\)', query)[1]

    def pod_of(deployment):
        return f"{deployment}-7c5ddbdf54-"[:58] + "x2x9k"

    assert re.fullmatch(pods, pod_of(name)) and not re.fullmatch(pods, pod_of(f"{name}-b"))
