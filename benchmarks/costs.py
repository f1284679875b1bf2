"""What keys, TLS and the access log cost the smallest model, where they show most. `make bench` runs it too."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from . import load, workloads
from .certificates import certify
from .processes import Family, free_ports
from .report import spread, table
from .servers import pack, start_v2serve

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
        store, (certificate, key) = pack("mlp", folder, {}), certify(folder, "server")
        (folder / "keys").write_text(_KEY)
        cases: dict[str, list[object]] = {
            "Nothing": [],
            "Keys": ["--api-key-file", folder / "keys"],
            "TLS": ["--tls-cert-file", certificate, "--tls-key-file", key],
            "The access log": ["--access-log"],
            **({options.against: []} if options.against else {}),
        }
        running: dict[str, tuple[Family, int]] = {}
        rates: dict[str, list[float]] = {name: [] for name in cases}
        try:
            for name, flags in cases.items():
                ports, own = free_ports(3), Path(tempfile.mkdtemp(dir=folder))
                commit = options.against if name == options.against else None
                running[name] = start_v2serve(store, ports, own, commit, flags), ports[0]
                running[name][0].wait_for_banner()
            for _ in range(options.rounds + 1):  # the first warms up
                for name, (family, port) in running.items():
                    sent, scheme = with_key if name == "Keys" else message, "https" if name == "TLS" else "http"
                    run = load.by_wrk(port, [sent], CLIENTS, options.seconds, folder, scheme=scheme)
                    assert not run.errors, family.log.read_text()[-3000:]
                    rates[name].append(run.answered / run.seconds)
                    family.wait_until_idle()
        finally:
            for family, _ in running.values():
                family.stop()
    plain = rates["Nothing"][1:]
    rows = [
        [name, f"{median(seen[1:]):.0f}", spread([own / other for own, other in zip(seen[1:], plain, strict=True)])]
        for name, seen in rates.items()
    ]
    print(table(["Switched on", "Requests a second", "To nothing (range)"], rows))


if __name__ == "__main__":
    main()
