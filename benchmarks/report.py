"""The comparison's tables and chart: `python -m benchmarks.report RESULTS.json` writes them again."""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from .servers import ON_TORCHSERVE, OURS, PEERS, UNTUNED

_NAMES = {"json": "JSON", "binary": "binary", "grpc": "gRPC"}


class Results:
    def __init__(self, runs: list[dict[str, Any]]) -> None:
        self.groups: dict[tuple[str, str, str, int], list[dict[str, Any]]] = {}
        for run in runs:
            self.groups.setdefault((run["workload"], run["protocol"], run["server"], run["clients"]), []).append(run)
        self.cases = list(dict.fromkeys(key[:2] for key in self.groups))

    def median(self, case: tuple[str, str], server: str, figure: str = "rate", clients: int = 32) -> float:
        return median([run[figure] for run in self.groups.get((*case, server, clients), [])] or [0])

    def fastest_peer(self, case: tuple[str, str]) -> str:
        return max(PEERS, key=lambda peer: self.median(case, peer))

    def ratio(self, case: tuple[str, str], server: str, other: str, figure: str = "rate") -> str:
        ours, theirs = self.median(case, server, figure), self.median(case, other, figure)
        return f"{ours / theirs:.2f}" if ours and theirs else ""


def write(raw: dict[str, Any], folder: Path) -> str:
    results = Results(raw["runs"])
    rates = ", ".join(f"{workload} {rate:.0f}" for workload, rate in raw["model_rates"].items())
    text = "\n\n".join(
        [raw["machine"], _ratios(results), _details(results), f"Plain torch on one core, rows a second: {rates}.\n"]
    )
    (folder / "table.md").write_text(text)
    (folder / "throughput.svg").write_text(_chart(results))
    return text


def _table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def _ratios(results: Results) -> str:
    header = [
        "Workload",
        "Fastest peer",
        "Throughput",
        "Without prepacking",
        "p99",
        "Memory, to Triton's",
        "320 clients, to 32",
        "On TorchServe, to stock",
    ]
    rows = []
    for case in results.cases:
        peer = results.fastest_peer(case)
        rows.append(
            [
                f"{case[0]}, {_NAMES[case[1]]}",
                peer,
                results.ratio(case, OURS, peer),
                results.ratio(case, UNTUNED, peer),
                results.ratio(case, OURS, peer, "p99_ms"),
                results.ratio(case, OURS, "Triton", "memory_mb"),
                f"{results.median(case, OURS, clients=320) / results.median(case, OURS):.2f}",
                results.ratio(case, ON_TORCHSERVE, "TorchServe"),
            ]
        )
    return _table(header, rows)


def _details(results: Results) -> str:
    header = [
        "Workload",
        "Server",
        "Settings",
        "Clients",
        "Requests/s (range)",
        "p50 ms",
        "p99 ms",
        "Errors",
        "CPU ms",
        "MB",
    ]
    rows = []
    for key in sorted(results.groups, key=lambda key: (results.cases.index(key[:2]), key[3])):
        workload, protocol, server, clients = key
        runs = results.groups[key]
        rates = [run["rate"] for run in runs]
        p50, p99, cpu, memory = (
            median(run[name] for run in runs) for name in ("p50_ms", "p99_ms", "cpu_ms", "memory_mb")
        )
        spread = f"{median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"
        figures = [spread, _short(p50), _short(p99), sum(run["errors"] for run in runs), _short(cpu), f"{memory:.0f}"]
        rows.append([f"{workload}, {_NAMES[protocol]}", server, runs[0]["settings"], clients, *figures])
    return _table(header, rows)


def _short(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _chart(results: Results) -> str:
    """A small bar chart for each case, each to its own scale."""
    width, height = 290, 125
    workloads, protocols = (list(dict.fromkeys(case[axis] for case in results.cases)) for axis in (0, 1))
    parts = ['<text x="10" y="22" font-size="15" font-weight="bold">Requests a second, 32 clients, on a CPU</text>']
    for case in results.cases:
        left, top = 10 + width * protocols.index(case[1]), 52 + height * workloads.index(case[0])
        rates = {server: rate for server in (OURS, *PEERS) if (rate := results.median(case, server))}
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{case[0]}, {_NAMES[case[1]]}</text>')
        for line, (server, rate) in enumerate(rates.items(), 1):
            y, length = top + 18 * line, 150 * rate / max(rates.values())
            colour = "#0969da" if server == OURS else "#afb8c1"
            parts.append(f'<text x="{left}" y="{y}">{server}</text>')
            parts.append(f'<rect x="{left + 76}" y="{y - 11}" width="{length:.1f}" height="13" fill="{colour}"/>')
            parts.append(f'<text x="{left + 80 + length:.1f}" y="{y}">{rate:.0f}</text>')
    size = f'width="{10 + width * len(protocols)}" height="{35 + height * len(workloads)}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    path = Path(sys.argv[1])
    print(write(json.loads(path.read_text()), path.parent))
