"""The comparison's tables and chart: `python -m benchmarks.report RESULTS.json` writes them again."""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from .servers import ON_TORCHSERVE, OURS, PEERS, RELEASED, UNTUNED

_NAMES = {"json": "JSON", "binary": "binary", "grpc": "gRPC"}


Case = tuple[str, str]


class Results:
    """Of a server that ran in several settings, those with the best median."""

    def __init__(self, runs: list[dict[str, Any]]) -> None:
        by_settings: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
        for run in runs:
            key = (run["workload"], run["protocol"], run["server"], run["clients"], run["settings"])
            by_settings.setdefault(key, []).append(run)
        self.cases: list[Case] = list(dict.fromkeys(key[:2] for key in by_settings))
        ranked = sorted(by_settings.items(), key=lambda item: median(run["rate"] for run in item[1]))
        self.groups = {key[:4]: own for key, own in ranked}

    def figures(self, case: Case, server: str, figure: str = "rate", clients: int = 32) -> list[float]:
        return [run[figure] for run in self.groups.get((*case, server, clients), [])]

    def median(self, case: Case, server: str) -> float:
        return median(self.figures(case, server) or [0])

    def ratio(self, case: Case, server: str, other: str, figure: str = "rate", clients: int = 32) -> list[float]:
        return _divide(self.figures(case, server, figure, clients), self.figures(case, other, figure, clients))


def write(raw: dict[str, Any], folder: Path) -> str:
    results = Results(raw["runs"])
    rates = ", ".join(f"{workload} {rate:.0f}" for workload, rate in raw["model_rates"].items())
    lone = spread(results.ratio(("mlp", "json"), OURS, "Triton", "p50_ms", clients=1))
    paragraphs = [
        raw["machine"],
        _ratios(results, Results(raw["crowd"]), raw["sweep"]),
        *([f"One client on mlp, p50 to Triton's: {lone}."] if lone else []),
        *([_against_released(results)] if any(key[2] == RELEASED for key in results.groups) else []),
        _details(results),
        f"Plain torch on one core, rows a second: {rates}.\n",
    ]
    (folder / "table.md").write_text(text := "\n\n".join(paragraphs))
    (folder / "throughput.svg").write_text(_chart(results))
    return text


def _divide(ours: list[float], theirs: list[float]) -> list[float]:
    """Round by round: the machine's own speed drifts between rounds."""
    return [own / other for own, other in zip(ours, theirs, strict=False) if other]


def _middle(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}" if ratios else ""


def spread(ratios: list[float]) -> str:
    return f"{_middle(ratios)} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def _ratios(results: Results, crowd: Results, sweep: list[dict[str, Any]]) -> str:
    # v2serve runs two workers on two cores, whichever number suits Triton best.
    twofold = Results([run for run in sweep if run["settings"].startswith("2 ") or run["server"] == OURS])
    rows = []
    for case in results.cases:
        peer = max(PEERS, key=lambda peer, case=case: results.median(case, peer))
        rows.append(
            {
                "Workload": f"{case[0]}, {_NAMES[case[1]]}",
                "Fastest peer": peer,
                "Throughput (range)": spread(results.ratio(case, OURS, peer)),
                "With the plain model": _middle(results.ratio(case, UNTUNED, peer)),
                "p99": _middle(results.ratio(case, OURS, peer, "p99_ms")),
                "Memory, to Triton's": _middle(results.ratio(case, OURS, "Triton", "memory_mb")),
                "To Triton's with two instances": _middle(twofold.ratio(case, OURS, "Triton", "memory_mb")),
                "320 clients, to 32": _middle(
                    _divide(crowd.figures(case, OURS, clients=320), crowd.figures(case, OURS))
                ),
                "On TorchServe, to stock": _middle(results.ratio(case, ON_TORCHSERVE, "TorchServe")),
            }
        )
    return table(list(rows[0]), [list(row.values()) for row in rows])


def _against_released(results: Results) -> str:
    rows = []
    for workload, protocol, server, clients in results.groups:
        if server == RELEASED:
            figures = ("rate", "p50_ms", "p99_ms", "memory_mb")
            rate, *rest = (results.ratio((workload, protocol), OURS, server, figure, clients) for figure in figures)
            rows.append([f"{workload}, {_NAMES[protocol]}", clients, spread(rate), *map(_middle, rest)])
    return table([f"Over {RELEASED}", "Clients", "Throughput (range)", "p50", "p99", "Memory"], sorted(rows))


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
    for key in sorted(results.groups, key=lambda k: (results.cases.index(k[:2]), k[3], -results.median(k[:2], k[2]))):
        workload, protocol, server, clients = key
        runs = results.groups[key]
        rates = [run["rate"] for run in runs]
        p50, p99, cpu, memory = (
            median(run[name] for run in runs) for name in ("p50_ms", "p99_ms", "cpu_ms", "memory_mb")
        )
        ranged = f"{median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"
        figures = [ranged, _short(p50), _short(p99), sum(run["errors"] for run in runs), _short(cpu), f"{memory:.0f}"]
        rows.append([f"{workload}, {_NAMES[protocol]}", server, runs[0]["settings"], clients, *figures])
    return table(header, rows)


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
