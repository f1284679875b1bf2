"""What has been counted, as Triton's statistics. perf_analyzer reads every field without looking for it."""

from typing import Any

from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository

_PARTS = ("compute_input", "compute_infer", "compute_output")


def statistics_of(repository: Repository, name: str, version: str) -> dict[str, Any]:
    """With no version, of all the model's; with no name, of all models'."""
    if name:
        models = [repository.find(name, version)] if version else repository.versions(repository.find(name).name)
    else:
        models = repository.models
    return {"model_stats": [_of_a_model(model) for model in models]}


def _of_a_model(model: Model) -> dict[str, Any]:
    metrics, totals = model.metrics, model.metrics.totals
    answered = metrics.outcomes[200]
    durations = {
        "success": _duration(answered, totals.success_seconds),
        "fail": _duration(
            metrics.request_seconds.count - answered, metrics.request_seconds.sum - totals.success_seconds
        ),
        "queue": _duration(answered, totals.queue_seconds),
        **{part: _duration(answered, seconds) for part, seconds in zip(_PARTS, totals.compute_seconds, strict=True)},
        **dict.fromkeys(("cache_hit", "cache_miss"), _duration(0, 0)),
    }
    return {
        "name": model.name,
        "version": model.version,
        "last_inference": int(1000 * totals.last_at),
        "inference_count": totals.rows,
        "execution_count": metrics.forward_rows.count,
        "inference_stats": durations,
        "memory_usage": [
            {"type": "GPU", "id": own.gpu, "byte_size": metrics.gpu_bytes[own.slot]["reserved"]}
            for own in (model.instance.runner.workers if model.instance else ())
            if own.slot in metrics.gpu_bytes and own.gpu is not None
        ],
        "batch_stats": [
            {
                "batch_size": rows,
                **{part: _duration(int(count), own) for part, own in zip(_PARTS, seconds, strict=True)},
            }
            for rows, (count, *seconds) in sorted(totals.by_rows.items())
            if rows
        ],
    }


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": max(0, int(seconds * 1e9)) if count else 0}
