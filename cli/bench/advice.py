"""What limits a model's throughput, and the setting that would raise it."""

import math
from dataclasses import dataclass

from v2serve.cli.readings import Work

from .clients import Load

_SATURATED = 0.85
# A process also spends time on its messages, which no stage counts.
_BUSY = 0.6
# A ratio within this of the best is as good.
_TIE = 0.9
_HOST_STAGES = ("decode", "prepare", "finish", "encode")


@dataclass(frozen=True)
class Level:
    load: Load
    work: Work
    machine_share: float = 0.0
    """Of this machine's cores, if the server is on it too."""


def knee(levels: list[Level]) -> Level:
    """The fewest clients that get about the best rate. More would only wait."""
    best = max(level.load.rate for level in levels)
    return next(level for level in levels if level.load.rate >= _TIE * best)


def advise(levels: list[Level], is_json: bool) -> list[str]:
    level = max(reversed(levels), key=lambda own: own.load.rate)
    if level.load.rate * _TIE <= levels[-1].load.rate:  # under the most load, the limit shows best
        level = levels[-1]
    limit, cure = _limit(level, is_json)
    lines = [f"Limited by {limit}.", f"To go faster: {cure}."]
    if level.machine_share >= _SATURATED and level.load.generator_share < _SATURATED:
        taken = f"the load generator takes {level.load.generator_share:.0%} of one"
        lines.append(f"This machine's cores are all busy, and {taken}: more processes need more cores.")
    if failures := next((own for own in levels if own.load.failures), None):
        counts = ", ".join(f"{count} with {how}" for how, count in failures.load.failures.items())
        hint = " A 503 is a full queue: raise jobQueueSize or --max-queue-bytes." * ("HTTP 503" in counts)
        lines.append(f"With {failures.load.clients} clients, requests failed: {counts}.{hint}")
    return lines


def _limit(level: Level, is_json: bool) -> tuple[str, str]:
    work, model, generator = level.work, level.work.model, level.load.generator_share
    shares, runner, feeders = work.stage_shares, work.busy("runner"), work.busy("feeders")
    if generator >= _SATURATED or generator > max(_BUSY, work.front_share, runner, feeders):
        limit = f"the load generator itself, which used {generator:.0%} of a core: the server can do more than this"
        return limit, "run several `v2serve bench` at once, from another machine, and add up their rates"
    if work.front_share > max(_BUSY, runner, feeders) or work.front_share >= _SATURATED:
        limit = f"the front process, which used {work.front_share:.0%} of a core"
        return limit, "send more rows in each request, or run more replicas"
    batch = work.per_forward("requests")
    if max(runner, feeders) < _BUSY:
        if model["delay_ms"] and batch < _TIE * model["window"]:
            return f"the wait of {model['delay_ms']} ms for batches that do not fill", "lower maxBatchDelay"
        if level.machine_share >= _SATURATED:
            return "this machine's cores, which the front, the workers and the load share", "give it more cores"
        return "the load: the workers are idle for much of the time", "raise --max-clients, or look at the network"
    host_stage, on_host = max(_HOST_STAGES, key=shares.__getitem__), sum(shares[own] for own in _HOST_STAGES)
    on_device = shares["fill"] + shares["forward"]
    if feeders > runner or (not model["feeders"] and on_host > on_device):
        enough = math.ceil(min(64, on_host / (on_device or 1e-9)))
        cure = f"set feeders: {max(model['feeders'] + 1, 2, enough)} in the model's YAML"
        cure = cure if model["takes_feeders"] else "raise minWorkers"
        binary = ", or send tensors as binary data" * (is_json and host_stage in ("decode", "encode"))
        return f"the stage {host_stage}, with {shares[host_stage]:.0%} of the workers' time", cure + binary
    stage = max(("forward", "fill"), key=shares.__getitem__)
    limit = f"the stage {stage}, with {shares[stage]:.0%} of the workers' time"
    if batch >= _TIE * model["window"]:
        return f"{limit}, and batches are full", f"raise batchSize from {model['window']} to {2 * model['window']}"
    if "cpu" in model["devices"]:
        return limit, "raise minWorkers if cores are idle, or else use a GPU"
    return limit, "set precision: fp16" if model["precision"] == "fp32" else "set batching.cuda_graphs, or add GPUs"
