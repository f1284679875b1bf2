"""What has been counted, as Triton's statistics. perf_analyzer reads every field without looking for it."""

from typing import Any

from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository

_PARTS = ("compute_input", "compute_infer", "compute_output")


def statistics_of(repository: Repository, name: str, version: str) -> dict[str, Any]:
    """An empty version stands for all versions, and an empty name for all models."""
    models = repository.models
    if name:
        found = repository.find(name, version)
        models = [found] if version else repository.versions(name)
    return {"model_stats": [_of_a_model(model) for model in models]}


def _of_a_model(model: Model) -> dict[str, Any]:
    metrics, totals = model.metrics, model.metrics.totals
    workers = model.instance.pool.workers if model.instance else []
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
            {"type": "GPU", "id": worker.gpu, "byte_size": metrics.gpu_bytes[worker.slot]["reserved"]}
            for worker in workers
            if worker.slot in metrics.gpu_bytes and worker.gpu is not None
        ],
        "batch_stats": [
            {
                "batch_size": rows,
                **{part: _duration(int(count), spent) for part, spent in zip(_PARTS, seconds, strict=True)},
            }
            for rows, (count, *seconds) in sorted(totals.by_rows.items())
            if rows
        ],
    }


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": max(0, int(seconds * 1e9)) if count else 0}
