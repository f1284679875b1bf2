"""Each server, in each of the settings that are tried. All listen on loopback."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from devtools import ROOT, released
from devtools.ports import free_ports
from v2serve.archives import writer
from v2serve.archives.properties import format_properties, read_properties

from .installs import install, triton_home
from .peers import models
from .processes import ProcessTree
from .workloads import PROTOCOLS, SHAPES, rows

PEERS = ("Triton", "MLServer", "KServe", "TorchServe")
OURS = "v2serve"
PLAIN_HANDLER = "v2serve, plain Handler"
WITH_FINISH = "v2serve, Handler with finish"
UNTUNED = "v2serve, untuned"
ON_TORCHSERVE = "v2serve archive on TorchServe"
HANDLERS = ROOT / "benchmarks/handlers"
CORES = len(os.sched_getaffinity(0))
_PEER_CODE = ROOT / "benchmarks/peers"
_MLP_HANDLERS = {PLAIN_HANDLER: "plain_mlp.py", WITH_FINISH: "finishing_mlp.py"}
_BATCH_SIZE = 32


@dataclass(eq=False)
class Candidate:
    """One server with one choice of settings."""

    server: str
    protocols: tuple[str, ...]
    launch: Callable[["Candidate"], ProcessTree]
    workload: str
    instances: int = 0
    batching: bool = False
    commit: str | None = None
    """An earlier commit of v2serve, to run in place of today's code."""
    ports: list[int] = field(default_factory=list)
    """The first is for REST and the second for gRPC."""
    folder: Path = Path()
    tree: ProcessTree = field(init=False)

    @property
    def name(self) -> str:
        return at_commit(self.server, self.commit)

    @property
    def settings(self) -> str:
        if not self.instances:
            return "defaults"
        return f"{self.instances} x {'batched' if self.batching else 'unbatched'}"

    @property
    def env(self) -> dict[str, str]:
        return {"WORKLOAD": self.workload, "PYTHONPATH": str(_PEER_CODE), **thread_variables(self.instances)}

    def port(self, protocol: str) -> int:
        return self.ports[1] if protocol == "grpc" else self.ports[0]

    def start(self, folder: Path) -> None:
        self.folder, self.ports = folder, free_ports(5)
        self.tree = self.launch(self)


def at_commit(server: str, commit: str | None) -> str:
    return f"{server} at {commit}" if commit else server


def thread_variables(instances: int) -> dict[str, str]:
    """Shares the cores among a peer's instances, as v2serve does by itself."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, CORES // instances)))


def candidates(workload: str, against: str | None) -> list[Candidate]:
    ours = [OURS, *_MLP_HANDLERS] if workload == "mlp" else [OURS]
    commits = [None, against] if against else [None]
    found = [Candidate(name, PROTOCOLS, _v2serve, workload, commit=commit) for name in ours for commit in commits]
    if workload == "embed":
        found.append(Candidate(UNTUNED, PROTOCOLS, _v2serve, workload))
    for instances in (1, 2):
        for batching in (True, False):
            found.append(Candidate("Triton", PROTOCOLS, _triton, workload, instances, batching))
            found.append(Candidate("MLServer", ("json", "grpc"), _mlserver, workload, instances, batching))
        # KServe and TorchServe cannot batch V2 requests.
        found.append(Candidate("KServe", PROTOCOLS, _kserve, workload, instances))
        found.append(Candidate("TorchServe", ("json",), _stock_torchserve, workload, instances))
        found.append(Candidate(ON_TORCHSERVE, ("json",), _archive_on_torchserve, workload, instances, True))
    return found


def pack(folder: Path, settings: dict[str, Any], commit: str | None = None, name: str = "model", **recipe: Any) -> Path:
    """Packs into the store in `folder`, with today's code or that of `commit`. Returns the store."""
    folder.mkdir(exist_ok=True)
    store, config = folder / "store", folder / "model.yaml"
    config.write_text(json.dumps(settings))
    recipe |= {"name": name, "config": config}
    if commit:
        released.pack(released.check_out(folder / "packer", commit), [recipe], store)
    else:
        writer.pack(writer.Recipe(**recipe), store, lambda _: None)
    return store


def pack_workload(workload: str, folder: Path, settings: dict[str, Any], commit: str | None = None) -> Path:
    """Packs the model that the peers run, under a ready-made handler. Returns the store."""
    if workload == "embed":
        return pack(folder, settings, commit, handler="embedding", model=models.MINILM)
    weights = folder / "weights.pt"
    torch.save(models.build_module(workload).state_dict(), weights)
    inputs = {"x": {"datatype": "FP32", "shape": [-1, *SHAPES[workload][1:]]}}
    settings = {
        **settings,
        "handler": {"model_class": "build_module", "init": {"workload": workload}, "inputs": inputs},
    }
    return pack(folder, settings, commit, handler="module", model=str(weights), model_file=_PEER_CODE / "models.py")


def _v2serve(candidate: Candidate) -> ProcessTree:
    folder, commit = candidate.folder, candidate.commit
    if candidate.server in _MLP_HANDLERS:
        # `pack` takes the modules that a handler imports from the handler's folder.
        (folder / "code").mkdir()
        shutil.copy(_PEER_CODE / "models.py", folder / "code")
        handler = shutil.copy(HANDLERS / _MLP_HANDLERS[candidate.server], folder / "code")
        store = pack(folder, {}, commit, handler=handler)
    else:
        settings = {"handler": {"prepack": False, "unpad": False}} if candidate.server == UNTUNED else {}
        store = pack_workload(candidate.workload, folder, settings, commit)
    return start_v2serve(store, candidate.ports, folder, commit)


def start_v2serve(
    store: Path, ports: list[int], folder: Path, commit: str | None = None, more: Sequence[object] = ()
) -> ProcessTree:
    """Starts today's code, or that of `commit`."""
    flags = [f"--{role}-port={port}" for role, port in zip(("http", "grpc", "metrics"), ports, strict=False)]
    variables = released.check_out(folder / "released", commit) if commit else {}
    command = [*released.COMMAND, "start", "--host=127.0.0.1", "--drain-delay=0", "--model-store", store]
    return ProcessTree([*command, *flags, *more], folder, variables)


def _triton(candidate: Candidate) -> ProcessTree:
    add_triton_model(
        candidate.folder,
        "model",
        rows(candidate.workload)[0],
        candidate.instances,
        True,
        _BATCH_SIZE,
        candidate.batching,
    )
    return start_triton(install("triton"), candidate.folder, candidate.ports, candidate.env)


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
    code = folder / "repository" / name / "1"
    code.mkdir(parents=True)
    shutil.copy(_PEER_CODE / "on_triton.py", code / "model.py")
    shutil.copy(_PEER_CODE / ("plain_models.py" if plain else "models.py"), code)  # Triton replaces PYTHONPATH.
    datatype = "STRING" if row.dtype == object else "FP32"
    lines = [
        f'backend: "python" max_batch_size: {most_rows}',
        f'input [{{name: "x" data_type: TYPE_{datatype} dims: {[*row.shape[1:]]}}}]',
        'output [{name: "y" data_type: TYPE_FP32 dims: [-1]}]',
        f'parameters {{key: "plain" value: {{string_value: {json.dumps(plain)}}}}}',
        f"instance_group [{{count: {instances} kind: {'KIND_CPU' if on_cpu else 'KIND_MODEL'}}}]",
    ]
    if batching:
        lines.append("dynamic_batching {}")
    (code.parent / "config.pbtxt").write_text("\n".join(lines))


def start_triton(environment: Path, folder: Path, ports: list[int], variables: dict[str, str]) -> ProcessTree:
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
    return ProcessTree(command, folder, variables | paths)


def _mlserver(candidate: Candidate) -> ProcessTree:
    ports = dict(zip(("http_port", "grpc_port", "metrics_port"), candidate.ports, strict=False))
    # One instance runs in the server's candidate process, which spares it a queue.
    workers = candidate.instances if candidate.instances > 1 else 0
    server = {"host": "127.0.0.1", "debug": False, "parallel_workers": workers, "gzip_enabled": False, **ports}
    batching = {"max_batch_size": _BATCH_SIZE, "max_batch_time": 0.002} if candidate.batching else {}
    (candidate.folder / "settings.json").write_text(json.dumps(server))
    (candidate.folder / "model-settings.json").write_text(
        json.dumps({"name": "model", "implementation": "on_mlserver.Model", **batching})
    )
    return ProcessTree([install("mlserver") / "bin/mlserver", "start", "."], candidate.folder, candidate.env)


def _kserve(candidate: Candidate) -> ProcessTree:
    quiet = {"version": 1, "disable_existing_loggers": False, "root": {"level": "WARNING"}}
    (candidate.folder / "logging.json").write_text(json.dumps(quiet))
    flags = [
        f"--http_port={candidate.ports[0]}",
        f"--grpc_port={candidate.ports[1]}",
        f"--workers={candidate.instances}",
        "--log_config_file=logging.json",
    ]
    return ProcessTree(
        [install("kserve") / "bin/python", _PEER_CODE / "on_kserve.py", *flags], candidate.folder, candidate.env
    )


def _stock_torchserve(candidate: Candidate) -> ProcessTree:
    programs = install("torchserve") / "bin"
    (candidate.folder / "store").mkdir()
    archiver = [programs / "torch-model-archiver", "--model-name=model", "-v1", "--export-path=store"]
    subprocess.run([*archiver, "--handler", _PEER_CODE / "on_torchserve.py"], cwd=candidate.folder, check=True)
    properties = {"service_envelope": "kservev2", "default_workers_per_model": str(candidate.instances)}
    return start_torchserve(programs, candidate.folder, candidate.ports, candidate.env, **properties)


def _archive_on_torchserve(candidate: Candidate) -> ProcessTree:
    pack_workload(candidate.workload, candidate.folder, {"minWorkers": candidate.instances})
    return start_torchserve(Path(sys.executable).parent, candidate.folder, candidate.ports, candidate.env)


def start_torchserve(
    programs: Path, folder: Path, ports: list[int], env: dict[str, str], **properties: str
) -> ProcessTree:
    http, *spares = ports
    for api, port in (("inference", http), ("management", spares[0]), ("metrics", spares[1])):
        properties[f"{api}_address"] = f"http://127.0.0.1:{port}"
    properties |= {"grpc_inference_port": str(spares[2]), "grpc_management_port": str(spares[3])}
    (folder / "config.properties").write_text(
        format_properties(read_properties(ROOT / "config.properties") | properties)
    )
    command = [programs / "torchserve", "--foreground", "--ncs", "--ts-config=config.properties", "--model-store=store"]
    scratch = {"TEMP": str(folder), "TMPDIR": str(folder)}
    return ProcessTree([*command, "--log-config", ROOT / "server/pool/java/log4j2.xml"], folder, env | scratch)
