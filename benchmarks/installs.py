"""Installs each peer in a separate environment, with the project's torch and transformers."""

import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from devtools import ROOT

WORK = ROOT / "build" / "bench"

_PIP_CALLS = {
    # Triton's own wheels need a newer glibc than many machines have; PyTriton's carries the same server.
    "triton": [["numpy<2", "sentence-transformers==6.3.0"], ["--no-deps", "nvidia-pytriton==0.7.0"]],
    "mlserver": [["mlserver==1.7.1", "uvloop==0.21.0", "httptools"]],
    "kserve": [["kserve==0.21.0"]],
    "gguf": [["gguf"]],
    "torchserve": [["torchserve==0.12.0", "torch-model-archiver==0.12.0", "PyYAML", "numpy"]],
}


def install(peer: str) -> Path:
    """Returns the environment's folder."""
    folder = WORK / peer
    marker = folder / "installed"
    if not marker.exists() or marker.read_text() != repr(_PIP_CALLS[peer]):
        print(f"installing {peer}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        shared = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
        first, *rest = _PIP_CALLS[peer]
        for arguments in ([*shared, *first], *rest):
            subprocess.run([folder / "bin/pip", "install", "--quiet", *arguments], check=True)
        if peer == "triton":
            server = triton_home(folder)
            stub = f"python_backend_stubs/{sys.version_info.major}.{sys.version_info.minor}/triton_python_backend_stub"
            shutil.copy(server / stub, server / "backends/python")
        marker.write_text(repr(_PIP_CALLS[peer]))
    return folder


def install_llama_cpp() -> Path:
    """Installs conda-forge's build for CPUs, and returns the path of its server."""
    server = WORK / "llama.cpp/bin/llama-server"
    if not server.exists():
        if not shutil.which("micromamba"):
            sys.exit("llama.cpp is installed from conda-forge, which needs micromamba")
        command = ["micromamba", "create", "-y", "-q", "-p", server.parents[1], "-c", "conda-forge", "llama.cpp=*=cpu*"]
        subprocess.run(command, check=True)
    return server


def triton_home(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages/pytriton/tritonserver"))


def require_programs() -> None:
    needed = {"wrk": "wrk", "h2load": "nghttp2-client", "java": "openjdk-17-jre-headless"}
    missing = [package for program, package in needed.items() if not shutil.which(program)]
    if missing:
        sys.exit(f"the benchmark needs programs that pip cannot install: apt-get install {' '.join(missing)}")
