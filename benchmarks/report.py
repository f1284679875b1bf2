"""The comparison's tables and chart. `python -m benchmarks.report RESULTS.json` writes them again."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec

from .servers import ON_TORCHSERVE, OURS, PEERS, PLAIN_HANDLER, UNTUNED, WITH_FINISH, at_commit
from .tables import divide, middle, spread, table

CLIENTS, MANY_CLIENTS = 32, 320
_PROTOCOL_NAMES = {"json": "JSON", "binary": "binary", "grpc": "gRPC"}
# Each way of running v2serve, with its label in the tables.
_HANDLERS = {
    OURS: "ready-made",
    PLAIN_HANDLER: "plain `Handler`",
    WITH_FINISH: "`Handler` with `finish`",
    UNTUNED: "ready-made, no `prepack` or `unpad`",
}


class Load(NamedTuple):
    workload: str
    protocol: str
    clients: int = CLIENTS

    def __str__(self) -> str:
        return f"{self.workload}, {_PROTOCOL_NAMES[self.protocol]}"


@dataclass
class Measurement:
    workload: str
    protocol: str
    server: str
    settings: str
    clients: int
    rate: float
    errors: int
    p50_ms: float
    p99_ms: float
    cpu_ms: float
    memory_mb: float

    @property
    def load(self) -> Load:
        return Load(self.workload, self.protocol, self.clients)

    def __str__(self) -> str:
        figures = f"{self.rate:.0f} a second, p50 {self.p50_ms:.2f} ms, {self.errors} errors"
        return f"{self.load}, {self.clients} clients, {self.server} ({self.settings}): {figures}"


@dataclass
class Results:
    machine: str
    against: str | None
    model_rates: dict[str, float] = field(default_factory=dict)
    sweep: list[Measurement] = field(default_factory=list)
    runs: list[Measurement] = field(default_factory=list)
    overload: list[Measurement] = field(default_factory=list)


class BestRuns:
    """Each server's rounds under each load, in the settings that gave it the highest median throughput."""

    def __init__(self, runs: list[Measurement]) -> None:
        by_settings: dict[tuple[Load, str, str], list[Measurement]] = {}
        for run in runs:
            by_settings.setdefault((run.load, run.server, run.settings), []).append(run)
        slowest_first = sorted(by_settings.values(), key=lambda rounds: median(run.rate for run in rounds))
        self.rounds = {(rounds[0].load, rounds[0].server): rounds for rounds in slowest_first}
        self.loads = list(dict.fromkeys(run.load for run in runs))

    def figures(self, load: Load, server: str, figure: str = "rate") -> list[float]:
        return [asdict(run)[figure] for run in self.rounds.get((load, server), [])]

    def median(self, load: Load, server: str, figure: str = "rate") -> float:
        return median(self.figures(load, server, figure) or [0])

    def ratios(self, load: Load, server: str, other: str, figure: str = "rate") -> list[float]:
        return divide(self.figures(load, server, figure), self.figures(load, other, figure))

    def fastest_peer(self, load: Load) -> str:
        return max(PEERS, key=lambda peer: self.median(load, peer))

    def ours(self) -> list[tuple[Load, str]]:
        return [(load, server) for load in self.loads for server in _HANDLERS if (load, server) in self.rounds]


def write(results: Results, folder: Path, chart: Path | None = None) -> str:
    """Writes table.md, which compares with peers only, and against.md if an earlier commit ran. Returns their text."""
    (folder / "results.json").write_text(json.dumps(asdict(results), indent=1))
    best = BestRuns(results.runs)
    rates = ", ".join(f"{workload} {rate:.0f}" for workload, rate in results.model_rates.items())
    paragraphs = [
        results.machine,
        _against_peers(best),
        _lone_requests(best),
        _other_ratios(best, results),
        _details(best, (*_HANDLERS, ON_TORCHSERVE, *PEERS)),
        f"Plain torch on one core, rows a second: {rates}.\n",
    ]
    text = "\n\n".join(filter(None, paragraphs))
    (folder / "table.md").write_text(text)
    (chart or folder / "throughput.svg").write_text(_chart(best))
    if not results.against:
        return text
    against = _against_commit(best, results.against)
    (folder / "against.md").write_text(against + "\n")
    return f"{text}\n{against}"


def _table(rows: list[dict[str, object]]) -> str:
    """Leaves out each column that is empty, as a run may cover only some of the servers."""
    if not rows:
        return ""
    header = [name for name in rows[0] if any(row[name] != "" for row in rows)]
    return table(header, [[row[name] for name in header] for row in rows])


def _against_peers(best: BestRuns) -> str:
    rows = []
    for load, server in best.ours():
        peer = best.fastest_peer(load)
        if load.clients == CLIENTS and best.median(load, peer):
            rows.append(
                {
                    "Workload": load,
                    "Handler": _HANDLERS[server],
                    "Fastest peer": peer,
                    "Throughput, to its (range)": spread(best.ratios(load, server, peer)),
                    "p99": middle(best.ratios(load, server, peer, "p99_ms")),
                    "Memory": middle(best.ratios(load, server, peer, "memory_mb")),
                }
            )
    return _table(rows)


def _lone_requests(best: BestRuns) -> str:
    rows = [
        {
            "One client": load,
            "Handler": _HANDLERS[server],
            "p50 ms": _short(best.median(load, server, "p50_ms")),
            "To Triton's (range)": spread(best.ratios(load, server, "Triton", "p50_ms")),
        }
        for load, server in best.ours()
        if load.clients == 1
    ]
    return _table(rows)


def _other_ratios(best: BestRuns, results: Results) -> str:
    # v2serve runs two workers on two cores, whichever number suits Triton best.
    two_instances = BestRuns([run for run in results.sweep if run.settings.startswith("2 ") or run.server == OURS])
    overload = BestRuns(results.overload)
    rows = [
        {
            "Workload": load,
            "Memory, to Triton's with two instances": middle(two_instances.ratios(load, OURS, "Triton", "memory_mb")),
            f"{MANY_CLIENTS} clients, to {CLIENTS}": middle(
                divide(overload.figures(load._replace(clients=MANY_CLIENTS), OURS), overload.figures(load, OURS))
            ),
            "On TorchServe, to stock": middle(best.ratios(load, ON_TORCHSERVE, "TorchServe")),
        }
        for load in best.loads
        if load.clients == CLIENTS
    ]
    return _table(rows)


def _against_commit(best: BestRuns, commit: str) -> str:
    rows = [
        {
            "Workload": load,
            "Handler": _HANDLERS[server],
            "Clients": load.clients,
            f"Throughput, to {commit}'s (range)": spread(best.ratios(load, server, at_commit(server, commit))),
            "p50": middle(best.ratios(load, server, at_commit(server, commit), "p50_ms")),
            "p99": middle(best.ratios(load, server, at_commit(server, commit), "p99_ms")),
            "Memory": middle(best.ratios(load, server, at_commit(server, commit), "memory_mb")),
        }
        for load, server in best.ours()
        if server != UNTUNED
    ]
    return _table(rows)


def _details(best: BestRuns, servers: tuple[str, ...]) -> str:
    rows = []
    for load in best.loads:
        rates = {server: best.figures(load, server) for server in servers if (load, server) in best.rounds}
        for server, seen in sorted(rates.items(), key=lambda item: median(item[1]), reverse=True):
            rows.append(
                {
                    "Workload": load,
                    "Server": server,
                    "Settings": best.rounds[load, server][0].settings,
                    "Clients": load.clients,
                    "Rounds": len(seen),
                    "Requests/s (range)": f"{median(seen):.0f} ({min(seen):.0f} to {max(seen):.0f})",
                    "p50 ms": _short(best.median(load, server, "p50_ms")),
                    "p99 ms": _short(best.median(load, server, "p99_ms")),
                    "Errors": sum(best.figures(load, server, "errors")),
                    "CPU ms": _short(best.median(load, server, "cpu_ms")),
                    "MB": round(best.median(load, server, "memory_mb")),
                }
            )
    return _table(rows)


def _short(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def _chart(best: BestRuns) -> str:
    """Draws a small bar chart for each workload and protocol, each to its own scale."""
    bars = {OURS: (OURS, "#0969da"), PLAIN_HANDLER: ("plain Handler", "#54aeff")}
    bars |= {peer: (peer, "#afb8c1") for peer in PEERS}
    loads = [load for load in best.loads if load.clients == CLIENTS]
    workloads = list(dict.fromkeys(load.workload for load in loads))
    protocols = list(dict.fromkeys(load.protocol for load in loads))
    rates = {
        load: {server: best.median(load, server) for server in bars if best.median(load, server)} for load in loads
    }
    width, height = 300, 35 + 18 * max(map(len, rates.values()))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{10 + width * len(protocols)}" '
        f'height="{35 + height * len(workloads)}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="22" font-size="15" font-weight="bold">Requests a second, {CLIENTS} clients, on a CPU</text>',
    ]
    for load in loads:
        left = 10 + width * protocols.index(load.protocol)
        top = 52 + height * workloads.index(load.workload)
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{load}</text>')
        for line, (server, rate) in enumerate(rates[load].items(), 1):
            label, colour = bars[server]
            y, length = top + 18 * line, 150 * rate / max(rates[load].values())
            parts.append(f'<text x="{left}" y="{y}">{label}</text>')
            parts.append(f'<rect x="{left + 88}" y="{y - 11}" width="{length:.1f}" height="13" fill="{colour}"/>')
            parts.append(f'<text x="{left + 92 + length:.1f}" y="{y}">{rate:.0f}</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    path = Path(sys.argv[1])
    print(write(msgspec.json.decode(path.read_bytes(), type=Results), path.parent))
