"""Each server, in each of the settings that are tried. All listen on loopback."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from v2serve.archives import writer
from v2serve.archives.properties import format_properties, read_properties

from . import released
from .installs import ROOT, install, triton_home
from .peers import models
from .processes import Family, free_ports
from .workloads import PROTOCOLS, SHAPES, rows

PEERS = ("Triton", "MLServer", "KServe", "TorchServe")
OURS, UNTUNED, ON_TORCHSERVE = "v2serve", "v2serve, plain model", "v2serve archive on TorchServe"
RELEASED = f"v2serve {released.COMMIT}"
_CODE = ROOT / "benchmarks/peers"
CORES = len(os.sched_getaffinity(0))
_WINDOW = 32


@dataclass(eq=False)
class Candidate:
    server: str
    protocols: tuple[str, ...]
    launch: Callable[["Candidate"], Family]
    workload: str
    instances: int = 0
    batching: bool = False
    ports: list[int] = field(default_factory=list)
    """REST, gRPC, and spares."""
    folder: Path = Path()

    @property
    def settings(self) -> str:
        return f"{self.instances} x {'batched' if self.batching else 'unbatched'}" if self.instances else "defaults"

    @property
    def env(self) -> dict[str, str]:
        """The cores are shared out among the instances, as v2serve does by itself."""
        threads = str(max(1, CORES // self.instances))
        return {
            "WORKLOAD": self.workload,
            "PYTHONPATH": str(_CODE),
            "OMP_NUM_THREADS": threads,
            "MKL_NUM_THREADS": threads,
        }

    def start(self, folder: Path) -> None:
        self.folder, self.ports = folder, free_ports(5)
        folder.mkdir()
        self.family = self.launch(self)


def candidates(workload: str) -> list[Candidate]:
    found = [Candidate(name, PROTOCOLS, _v2serve, workload) for name in (OURS, UNTUNED, RELEASED)]
    for instances in (1, 2):
        for batching in (True, False):
            found.append(Candidate("Triton", PROTOCOLS, _triton, workload, instances, batching))
            found.append(Candidate("MLServer", ("json", "grpc"), _mlserver, workload, instances, batching))
        # Neither of these can batch V2 requests.
        found.append(Candidate("KServe", PROTOCOLS, _kserve, workload, instances))
        found.append(Candidate("TorchServe", ("json",), _stock_torchserve, workload, instances))
        found.append(Candidate(ON_TORCHSERVE, ("json",), _archive_on_torchserve, workload, instances, True))
    return found


def pack(workload: str, folder: Path, settings: dict[str, Any]) -> Path:
    """The very modules that the peers run, under the ready-made handlers. Returns the store."""
    config = folder / "model.yaml"
    recipe = writer.Recipe(name="model", handler="embedding", model=models.MINILM, config=config)
    if workload != "embed":
        torch.save(models.build_module(workload).state_dict(), folder / "weights.pt")
        recipe = replace(recipe, handler="module", model=str(folder / "weights.pt"), model_file=_CODE / "models.py")
        inputs = {"x": {"datatype": "FP32", "shape": [-1, *SHAPES[workload][1:]]}}
        handler = {"model_class": "build_module", "init": {"workload": workload}, "inputs": inputs}
        settings = {**settings, "handler": handler | settings.get("handler", {})}
    config.write_text(json.dumps(settings))
    return writer.pack(recipe, folder / "store", lambda _: None).parent


def _v2serve(own: Candidate) -> Family:
    plain = {"prepack": False, "unpad": False} if own.workload == "embed" else {"prepack": False}
    store = pack(own.workload, own.folder, {"handler": plain} if own.server == UNTUNED else {})
    return start_v2serve(store, own.ports, own.folder, released.COMMIT if own.server == RELEASED else None)


def start_v2serve(
    store: Path, ports: list[int], folder: Path, commit: str | None = None, more: Sequence[object] = ()
) -> Family:
    """Today's code, or that `commit`'s."""
    flags = [f"--{role}-port={port}" for role, port in zip(("http", "grpc", "metrics"), ports, strict=False)]
    environment = released.check_out(folder / "released", commit) if commit else {}
    return Family([*released.COMMAND, "start", "--model-store", store, *flags, *more], folder, environment)


def _triton(own: Candidate) -> Family:
    add_triton_model(own.folder, "model", rows(own.workload)[0], own.instances, True, _WINDOW, own.batching)
    return start_triton(install("triton"), own.folder, own.ports, own.env)


def add_triton_model(
    folder: Path,
    name: str,
    row: np.ndarray,
    instances: int,
    on_cpu: bool,
    most_rows: int,
    batching: bool = True,
    plain: str = "",
) -> None:
    """`plain` is the arguments of a `Plain` model, as JSON. Without it, the model is the workload's."""
    (code := folder / "repository" / name / "1").mkdir(parents=True)
    shutil.copy(_CODE / "on_triton.py", code / "model.py")
    shutil.copy(_CODE / ("plain_models.py" if plain else "models.py"), code)  # Triton replaces PYTHONPATH
    kind = "STRING" if row.dtype == object else "FP32"
    (code.parent / "config.pbtxt").write_text(
        f'backend: "python" max_batch_size: {most_rows}\n'
        f'input [{{name: "x" data_type: TYPE_{kind} dims: {[*row.shape[1:]]}}}]\n'
        'output [{name: "y" data_type: TYPE_FP32 dims: [-1]}]\n'
        f'parameters {{key: "plain" value: {{string_value: {json.dumps(plain)}}}}}\n'
        f"instance_group [{{count: {instances} kind: {'KIND_CPU' if on_cpu else 'KIND_MODEL'}}}]\n"
        + "dynamic_batching {}"
        * batching
    )


def start_triton(environment: Path, folder: Path, ports: list[int], variables: dict[str, str]) -> Family:
    home = triton_home(environment)
    command = [home / "bin/tritonserver", "--model-repository=repository", f"--backend-directory={home / 'backends'}"]
    command.append("--disable-auto-complete-config")
    for role, port in zip(("http", "grpc", "metrics"), ports, strict=False):
        command += [f"--{role}-address=127.0.0.1", f"--{role}-port={port}"]
    libraries = [
        sysconfig.get_config_var("LIBDIR"),
        home.parents[1] / "nvidia_pytriton.libs",
        os.getenv("LD_LIBRARY_PATH"),
    ]
    paths = {
        "LD_LIBRARY_PATH": ":".join(map(str, filter(None, libraries))),
        "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
    }
    return Family(command, folder, variables | paths)


def _mlserver(own: Candidate) -> Family:
    ports = dict(zip(("http_port", "grpc_port", "metrics_port"), own.ports, strict=False))
    # One instance runs in the server's own process, which spares it a queue.
    workers = own.instances if own.instances > 1 else 0
    server = {"host": "127.0.0.1", "debug": False, "parallel_workers": workers, "gzip_enabled": False, **ports}
    batching = {"max_batch_size": _WINDOW, "max_batch_time": 0.002} if own.batching else {}
    (own.folder / "settings.json").write_text(json.dumps(server))
    (own.folder / "model-settings.json").write_text(
        json.dumps({"name": "model", "implementation": "on_mlserver.Model", **batching})
    )
    return Family([install("mlserver") / "bin/mlserver", "start", "."], own.folder, own.env)


def _kserve(own: Candidate) -> Family:
    quiet = {"version": 1, "disable_existing_loggers": False, "root": {"level": "WARNING"}}
    (own.folder / "logging.json").write_text(json.dumps(quiet))
    flags = [
        f"--http_port={own.ports[0]}",
        f"--grpc_port={own.ports[1]}",
        f"--workers={own.instances}",
        "--log_config_file=logging.json",
    ]
    return Family([install("kserve") / "bin/python", _CODE / "on_kserve.py", *flags], own.folder, own.env)


def _stock_torchserve(own: Candidate) -> Family:
    programs = install("torchserve") / "bin"
    (own.folder / "store").mkdir()
    archiver = [programs / "torch-model-archiver", "--model-name=model", "-v1", "--export-path=store"]
    subprocess.run([*archiver, "--handler", _CODE / "on_torchserve.py"], cwd=own.folder, check=True)
    properties = {"service_envelope": "kservev2", "default_workers_per_model": str(own.instances)}
    return start_torchserve(programs, own.folder, own.ports, own.env, **properties)


def _archive_on_torchserve(own: Candidate) -> Family:
    pack(own.workload, own.folder, {"minWorkers": own.instances})
    return start_torchserve(Path(sys.executable).parent, own.folder, own.ports, own.env)


def start_torchserve(programs: Path, folder: Path, ports: list[int], env: dict[str, str], **properties: str) -> Family:
    http, *spares = ports
    for api, port in (("inference", http), ("management", spares[0]), ("metrics", spares[1])):
        properties[f"{api}_address"] = f"http://127.0.0.1:{port}"
    properties |= {"grpc_inference_port": str(spares[2]), "grpc_management_port": str(spares[3])}
    (folder / "config.properties").write_text(
        format_properties(read_properties(ROOT / "config.properties") | properties)
    )
    command = [programs / "torchserve", "--foreground", "--ncs", "--ts-config=config.properties", "--model-store=store"]
    scratch = {"TEMP": str(folder), "TMPDIR": str(folder)}
    return Family([*command, "--log-config", ROOT / "server/pool/java/log4j2.xml"], folder, env | scratch)
