"""How soon `v2serve serve` answers, beside a script that only imports sentence-transformers and loads the model."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from statistics import median

from devtools.ports import free_ports

from .peers.models import MINILM
from .processes import ProcessTree
from .tables import spread, table

_TEXT = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": ["A fine day."]}]}
_SCRIPT = f"import sentence_transformers as s; s.SentenceTransformer({MINILM!r}); print(flush=True)"


def script_seconds() -> float:
    """Times the script until the model has loaded. Python's exit is not counted."""
    started = time.monotonic()
    with subprocess.Popen([sys.executable, "-c", _SCRIPT], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as script:
        assert script.stdout and script.stdout.readline(), "the script failed"
        return time.monotonic() - started


def serve_seconds() -> float:
    """Times the server until every worker has loaded and warmed up, and a request has been answered."""
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    flags = ["--drain-delay=0", *(f"--{role}-port={port}" for role, port in ports.items())]
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        tree = ProcessTree([sys.executable, "-P", "-m", "v2serve.cli", "serve", MINILM, *flags], Path(folder))
        try:
            tree.wait_for_banner()
            url = f"http://127.0.0.1:{ports['http']}/v2/models/{MINILM.rpartition('/')[2]}/infer"
            with urllib.request.urlopen(url, json.dumps(_TEXT).encode()) as reply:
                assert json.load(reply)["outputs"][0]["shape"] == [1, 384]
            return time.monotonic() - started
        finally:
            tree.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    # The first round fills the caches, and is dropped.
    _, *rounds = [(serve_seconds(), script_seconds()) for _ in range(parser.parse_args().rounds + 1)]
    seconds = [f"{median(column):.1f}" for column in zip(*rounds, strict=True)]
    ratios = spread([ours / theirs for ours, theirs in rounds])
    print(table(["v2serve serve, s", "The script, s", "Ratio (range)"], [[*seconds, ratios]]))


if __name__ == "__main__":
    main()
