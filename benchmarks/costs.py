"""What keys, TLS and the access log cost the smallest model, where they show most. `make bench` runs it too."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from devtools.certificates import certify
from devtools.ports import free_ports

from . import load, workloads
from .processes import ProcessTree
from .servers import pack_workload, start_v2serve
from .tables import divide, spread, table

CLIENTS = 32
_KEY = "5c1e97d04b7a83f26e19a0d7c48b3f52"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also run this commit, with nothing switched on")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=int, default=2)
    options = parser.parse_args()
    message = workloads.encode(workloads.rows("mlp")[0], "binary")
    with_key = replace(message, headers=message.headers | {"Authorization": f"Bearer {_KEY}"})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        certificate, key = certify(folder, "server")
        (folder / "keys").write_text(_KEY)
        cases: dict[str, list[object]] = {
            "Nothing": [],
            "Keys": ["--api-key-file", folder / "keys"],
            "TLS": ["--tls-cert-file", certificate, "--tls-key-file", key],
            "The access log": ["--access-log"],
        }
        if options.against:
            cases[options.against] = []
        running: dict[str, tuple[ProcessTree, int]] = {}
        rates: dict[str, list[float]] = {name: [] for name in cases}
        try:
            for name, flags in cases.items():
                ports, place = free_ports(3), Path(tempfile.mkdtemp(dir=folder))
                commit = options.against if name == options.against else None
                store = pack_workload("mlp", place, {}, commit)
                running[name] = start_v2serve(store, ports, place, commit, flags), ports[0]
                running[name][0].wait_for_banner()
            for _ in range(options.rounds + 1):  # The first round warms up.
                for name, (tree, port) in running.items():
                    sent = with_key if name == "Keys" else message
                    scheme = "https" if name == "TLS" else "http"
                    run = load.by_wrk(port, [sent], CLIENTS, options.seconds, folder, scheme=scheme)
                    assert not run.errors, tree.log_tail()
                    rates[name].append(run.rate)
                    tree.wait_until_idle()
        finally:
            for tree, _ in running.values():
                tree.stop()
    plain = rates["Nothing"][1:]
    rows = [[name, f"{median(seen[1:]):.0f}", spread(divide(seen[1:], plain))] for name, seen in rates.items()]
    print(table(["Switched on", "Requests a second", "To nothing (range)"], rows))


if __name__ == "__main__":
    main()
