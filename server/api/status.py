"""The routes of `v2serve status`, `bench` and `release`. Counts run from the start, so two readings give rates."""

import time
from dataclasses import asdict
from typing import Any

from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.observe.meters import OUTCOMES
from v2serve.server.options import STATUS_PATH
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, json_response

from .auth import Access
from .routing import Route


class StatusApi:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._started = time.monotonic()

    def routes(self) -> list[Route]:
        return [
            Route("GET", STATUS_PATH, self._status),
            Route("POST", "/v2serve/models/([^/]+)/release", self._release, access=Access.CHANGE),
        ]

    async def _release(self, request: HttpRequest, name: str) -> HttpResponse:
        self._repository.allow_control(name)
        return json_response({"name": name, **await self._repository.release(name)})

    async def _status(self, request: HttpRequest) -> HttpResponse:
        repository = self._repository
        loaded = {(model.name, model.version): model for model in repository.models}
        models = []
        for row in await repository.index(only_ready=False):
            model = loaded.get((row["name"], row["version"]))
            details = _described(model, model is repository.default_of(model.name)) if model else {}
            models.append(row | details)
        server = {"ready": repository.ready, "seconds": time.monotonic() - self._started}
        server["front_seconds"] = time.thread_time()
        return json_response(server | {"models": models, "pinned": repository.pinned(), "memory": repository.memory})


def _described(model: Model, is_default: bool) -> dict[str, Any]:
    if model.instance is None:
        return {}
    info, plan, metrics = model.instance.pool.info, model.instance.plan, model.metrics
    workers = model.instance.pool.workers
    counts = {
        **{OUTCOMES[status]: count for status, count in metrics.outcomes.items()},
        **{stage: seconds.sum for stage, seconds in metrics.stage_seconds.items()},
        "request_seconds": metrics.request_seconds.sum,
        "queue": metrics.queue_wait.sum,
        "forwards": metrics.forward_rows.count,
        "forward_rows": metrics.forward_rows.sum,
        "forward_requests": metrics.forward_requests.sum,
        **{
            role: sum(busy.total for (_, whose), busy in metrics.busy.items() if whose == role)
            for role in ("runner", "feeders")
        },
    }
    return {
        "is_default": is_default,
        "is_loaded": not model.instance.is_cold,
        "memory": model.instance.memory,
        "loads": metrics.loads,
        "evictions": sum(metrics.evictions.values()),
        "devices": ["cpu" if w.gpu is None or info.device == "cpu" else f"cuda:{w.gpu}" for w in workers],
        "precision": info.precision,
        "feeders": plan.feeders,
        "batch_size": plan.batch_size,
        "unbatched_reason": info.unbatched_reason,
        "delay_ms": plan.delay_ms,
        "queued": metrics.queued(),
        "inputs": info.inputs,
        "optional": info.optional,
        "example": info.example,
        "takes_feeders": not (info.is_stock or info.uses),
        "uses": info.uses,
        "calls": {name: asdict(times) for name, times in metrics.calls.items()},
        "counts": counts,
    }
