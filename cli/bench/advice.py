"""What limits a model's throughput, and the setting that would raise it."""

import math
from dataclasses import dataclass

from v2serve.cli.readings import Activity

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
    activity: Activity
    machine_share: float = 0.0
    """How busy this machine's cores were. It is 0 if the server is on another machine."""


def knee(levels: list[Level]) -> Level:
    """Returns the level with the fewest clients that gets about the best rate. More clients would only wait."""
    best = max(level.load.rate for level in levels)
    return next(level for level in levels if level.load.rate >= _TIE * best)


def advise(levels: list[Level], is_json: bool) -> list[str]:
    level = max(reversed(levels), key=lambda level: level.load.rate)
    if level.load.rate * _TIE <= levels[-1].load.rate:  # The limit shows best under the most load.
        level = levels[-1]
    limit, cure = _limit(level, is_json)
    lines = [f"Limited by {limit}.", f"To go faster: {cure}."]
    if level.machine_share >= _SATURATED and level.load.generator_share < _SATURATED:
        taken = f"the load generator takes {level.load.generator_share:.0%} of one"
        lines.append(f"This machine's cores are all busy, and {taken}: more processes need more cores.")
    failing = next((level.load for level in levels if level.load.failures), None)
    if failing:
        counts = ", ".join(f"{count} with {how}" for how, count in failing.failures.items())
        lines.append(f"With {failing.clients} clients, requests failed: {counts}.")
        if "HTTP 503" in failing.failures:
            lines[-1] += " A 503 is a full queue: raise jobQueueSize or --max-queue-bytes."
    return lines


def _limit(level: Level, is_json: bool) -> tuple[str, str]:
    activity, model, generator = level.activity, level.activity.model, level.load.generator_share
    shares, runner, feeders = activity.stage_shares, activity.busy("runner"), activity.busy("feeders")
    if generator >= _SATURATED or generator > max(_BUSY, activity.front_share, runner, feeders):
        limit = f"the load generator itself, which used {generator:.0%} of a core: the server can do more than this"
        return limit, "run several `v2serve bench` at once, from another machine, and add up their rates"
    if activity.front_share > max(_BUSY, runner, feeders) or activity.front_share >= _SATURATED:
        limit = f"the front process, which used {activity.front_share:.0%} of a core"
        return limit, "send more rows in each request, or run more replicas"
    batch = activity.per_forward("requests")
    if max(runner, feeders) < _BUSY:
        if model.delay_ms and batch < _TIE * model.batch_size:
            return f"the wait of {model.delay_ms} ms for batches that do not fill", "lower maxBatchDelay"
        if level.machine_share >= _SATURATED:
            return "this machine's cores, which the front, the workers and the load share", "give it more cores"
        return "the load: the workers are idle for much of the time", "raise --max-clients, or look at the network"
    host_stage, on_host = max(_HOST_STAGES, key=shares.__getitem__), sum(shares[stage] for stage in _HOST_STAGES)
    on_device = shares["fill"] + shares["forward"]
    if feeders > runner or (not model.feeders and on_host > on_device):
        enough = math.ceil(min(64, on_host / (on_device or 1e-9)))
        cure = f"set feeders: {max(model.feeders + 1, 2, enough)} in the model's YAML"
        if not model.takes_feeders:
            cure = "raise minWorkers"
        if is_json and host_stage in ("decode", "encode"):
            cure += ", or send tensors as binary data"
        return f"the stage {host_stage}, with {shares[host_stage]:.0%} of the workers' time", cure
    stage = max(("forward", "fill"), key=shares.__getitem__)
    limit = f"the stage {stage}, with {shares[stage]:.0%} of the workers' time"
    if batch >= _TIE * model.batch_size:
        return f"{limit}, and batches are full", f"raise batchSize from {model.batch_size} to {2 * model.batch_size}"
    if "cpu" in model.devices:
        return limit, "raise minWorkers if cores are idle, or else use a GPU"
    return limit, "set precision: fp16" if model.precision == "fp32" else "set batching.cuda_graphs, or add GPUs"
