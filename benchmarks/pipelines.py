"""A chain of two small models: as a pipeline, as Triton's ensemble and scripting, and as a TorchServe workflow."""

import argparse
import json
import shutil
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from model_archiver import ModelArchiver, ModelArchiverConfig

from devtools import ROOT
from devtools.ports import free_ports
from devtools.workflows import archive_workflow

from . import load, workloads
from .installs import install
from .peers import models
from .processes import ProcessTree
from .servers import HANDLERS, add_triton_model, pack, start_torchserve, start_triton, start_v2serve, thread_variables
from .tables import divide, spread, table

CLIENTS = 32
LINKS = ("first", "second")
ROW = workloads.rows("mlp")[0]
_PEER_CODE = ROOT / "benchmarks/peers"
_JAVA_WARM_UP_SECONDS = 10
_ENSEMBLE = """platform: "ensemble" max_batch_size: 32
input [{name: "x" data_type: TYPE_FP32 dims: [256]}] output [{name: "y" data_type: TYPE_FP32 dims: [-1]}]
ensemble_scheduling {step [
  {model_name: "first" model_version: -1 input_map {key: "x" value: "x"} output_map {key: "y" value: "half"}},
  {model_name: "second" model_version: -1 input_map {key: "x" value: "half"} output_map {key: "y" value: "y"}}]}
"""


@dataclass(eq=False)
class Entrant:
    name: str
    settings: str
    tree: ProcessTree
    port: int
    path: str

    @property
    def is_workflow(self) -> bool:
        return self.path.startswith("/wfpredict")

    @property
    def message(self) -> workloads.Message:
        if self.is_workflow:
            return workloads.Message(ROW.tobytes(), {"Content-Type": "application/octet-stream"})
        return workloads.encode(ROW, "binary")

    def check(self, expected: np.ndarray) -> None:
        reply, headers = post(self.tree, self.port, self.path, self.message)
        if self.is_workflow:
            result = np.frombuffer(reply, np.float32)
        else:
            result = workloads.decode(reply, "binary", headers["Inference-Header-Content-Length"])
        np.testing.assert_allclose(result, expected.reshape(-1), atol=1e-4)

    def rate(self, seconds: int, folder: Path) -> float:
        run = load.by_wrk(self.port, [self.message], CLIENTS, seconds, folder, self.path)
        assert not run.errors, self.tree.log_tail()
        self.tree.wait_until_idle()
        return run.rate


def post(tree: ProcessTree, port: int, path: str, message: workloads.Message) -> tuple[bytes, dict[str, str]]:
    """Tries until the server has started."""
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", message.body, message.headers)
    for _ in range(400):
        with suppress(OSError), urllib.request.urlopen(request, timeout=120) as reply:
            return reply.read(), reply.headers
        time.sleep(0.25)
    sys.exit(f"a server did not start:\n{tree.log_tail()}")


def start_pipeline(folder: Path) -> list[Entrant]:
    (code := folder / "code").mkdir()
    shutil.copy(_PEER_CODE / "models.py", code)
    for name in LINKS:
        pack(folder, {}, name=name, handler=shutil.copy(HANDLERS / "link.py", code))
    store, ports = pack(folder, {}, name="chain", handler=str(HANDLERS / "chain.py")), free_ports(3)
    tree = start_v2serve(store, ports, folder)
    return [Entrant("v2serve pipeline", "defaults", tree, ports[0], "/v2/models/chain/infer")]


def start_on_triton(folder: Path, instances: int) -> list[Entrant]:
    for name in (*LINKS, "bls"):
        add_triton_model(folder, name, ROW, instances, True, CLIENTS)
    shutil.copy(_PEER_CODE / "chain_bls.py", folder / "repository/bls/1/model.py")
    (folder / "repository/ensemble/1").mkdir(parents=True)
    (folder / "repository/ensemble/config.pbtxt").write_text(_ENSEMBLE)
    ports = free_ports(3)
    # Two models are busy at once, so the cores are shared among the instances of both.
    tree = start_triton(install("triton"), folder, ports, {"WORKLOAD": "link", **thread_variables(2 * instances)})
    names = {"ensemble": "Triton ensemble", "bls": "Triton BLS"}
    return [
        Entrant(name, f"{instances} x 32", tree, ports[0], f"/v2/models/{key}/infer") for key, name in names.items()
    ]


def start_workflow(folder: Path, on_torchserve: bool, workers: int, batch_size: int) -> list[Entrant]:
    (store := folder / "store").mkdir()
    handler, code = str(HANDLERS / "stock_link.py"), str(_PEER_CODE / "models.py")
    ModelArchiver.generate_model_archive(
        ModelArchiverConfig("link", handler, "1.0", extra_files=code, export_path=str(store))
    )
    settings = {"max-workers": workers, "batch-size": batch_size, "max-batch-delay": 1}
    spec = {"models": settings | {name: {"url": "link.mar"} for name in LINKS}, "dag": {"first": ["second"]}}
    archive_workflow(store, "chain", json.dumps(spec), "")
    ports = free_ports(5)
    if on_torchserve:
        tree = start_torchserve(
            Path(sys.executable).parent, folder, ports, thread_variables(2 * workers), load_models=""
        )
    else:
        more = ["--management-port", ports[1], "--workers", workers]
        tree = start_v2serve(store, [ports[0], *ports[2:]], folder, more=more)
    post(tree, ports[1], "/workflows?url=chain.war", workloads.Message(b"", {}))
    name = "TorchServe workflow" if on_torchserve else "v2serve workflow"
    return [Entrant(name, f"{workers} x {batch_size}", tree, ports[0], "/wfpredict/chain")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    starts = [(start_pipeline,), (start_workflow, False, 1, 32)]
    if not options.no_peers:
        starts += [(start_on_triton, 1), (start_on_triton, 2)]
        starts += [(start_workflow, True, workers, size) for workers, size in ((1, 32), (1, 1), (2, 1))]
    link = models.load("link")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ExitStack() as running:
        rates: dict[Entrant, list[float]] = {}
        for start, *arguments in starts:
            entrants = start(Path(tempfile.mkdtemp(dir=scratch)), *arguments)
            running.callback(entrants[0].tree.stop)
            for entrant in entrants:
                entrant.check(link(link(ROW)))
                entrant.rate(_JAVA_WARM_UP_SECONDS if "TorchServe" in entrant.name else 1, Path(scratch))
                rates[entrant] = []
        for _ in range(options.rounds):
            for entrant, seen in rates.items():
                seen.append(entrant.rate(options.seconds, Path(scratch)))
    ours = next(iter(rates.values()))
    rows = [[one.name, one.settings, f"{median(seen):.0f}", spread(divide(ours, seen))] for one, seen in rates.items()]
    print(table(["Chain", "Workers x batch", "Requests a second", "The pipeline's throughput, to this"], rows))


if __name__ == "__main__":
    main()
