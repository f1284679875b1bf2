"""The curve of latency against throughput."""

from pathlib import Path

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from .advice import Level

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())


def draw(levels: list[Level], title: str, path: Path) -> None:
    loads = [level.load for level in levels if level.load.latencies]
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, rates = figure.subplots(), [load.rate for load in loads]
    for percentile in (99, 50):
        latencies = [1000 * float(np.percentile(load.latencies, percentile)) for load in loads]
        axes.plot(rates, latencies, marker="o", label=f"p{percentile}")
    for load, rate, latency in zip(loads, rates, latencies, strict=True):
        axes.annotate(str(load.clients), (rate, latency), xytext=(6, -10), textcoords="offset points")
    axes.set(xlabel="Requests a second (each point has its number of clients)", ylabel="Latency, ms", xlim=0, ylim=0)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
