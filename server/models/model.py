"""One version of a model as the front sees it, and one request's passage through it."""

import asyncio
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

from v2serve.envelopes.compression import too_large
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Reply
from v2serve.server.engines.engine import Payload, Runner, deadline_passed, queue_full

from .metrics import CANCELLED, ModelMetrics
from .model_plan import ModelPlan


@dataclass(eq=False)
class Instance:
    """The result of one load. A reload makes a new one, and retires the old."""

    runner: Runner
    plan: ModelPlan
    scratch: Path
    calls: int = 0

    async def retire(self) -> None:
        try:
            while self.calls:
                await asyncio.sleep(0.02)
        finally:
            await self.runner.close()
        await asyncio.to_thread(shutil.rmtree, self.scratch, ignore_errors=True)


@dataclass(eq=False)
class Model:
    name: str
    version: str
    metrics: ModelMetrics
    instance: Instance | None = None
    loading: bool = True
    failure: str = ""
    held_bytes: int = 0

    @property
    def ready(self) -> bool:
        return self.instance is not None and self.instance.runner.ready

    @property
    def reason(self) -> str:
        """Why it is not ready."""
        if self.instance is None:
            return "it is loading" if self.loading else self.failure
        return "" if self.ready else "its workers are restarting"

    def loaded(self) -> Instance:
        if self.instance is None:
            raise V2Error(Kind.UNAVAILABLE, f"model {self.name!r} is not ready: {self.reason}")
        return self.instance


@dataclass(frozen=True)
class SizeLimits:
    request_bytes: int
    queue_bytes: int


class Passage:
    """Holds a request's bytes against its model's limit while it is open, and counts its outcome when it closes."""

    __slots__ = ("_held", "_limits", "_started", "_status", "model")

    def __init__(self, model: Model, limits: SizeLimits) -> None:
        self.model = model
        self._limits = limits
        self._held = 0
        self._status = 500
        self._started = time.monotonic()

    def __enter__(self) -> "Passage":
        self.model.metrics.in_flight += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        model = self.model
        model.held_bytes -= self._held
        model.metrics.in_flight -= 1
        if isinstance(error, V2Error):
            self._status = error.kind.http
        elif error and isinstance(error, asyncio.CancelledError | ConnectionError):
            self._status = CANCELLED
        model.metrics.count_request(self._status, time.monotonic() - self._started)

    def hold(self, total: int) -> None:
        """The request has grown to `total` bytes. Bytes count as they arrive, so an idle upload holds nothing."""
        if total > self._limits.request_bytes:
            raise too_large(self._limits.request_bytes)
        others = self.model.held_bytes - self._held
        if others and others + total > self._limits.queue_bytes:
            raise queue_full(self.model.name)
        self._held, self.model.held_bytes = total, others + total

    async def call(self, payload: Payload, timeout: float | None = None) -> Reply:
        """`timeout` is in seconds from the request's arrival."""
        instance = self.model.loaded()
        if instance.plan.deadline is not None:
            timeout = instance.plan.deadline if timeout is None else min(timeout, instance.plan.deadline)
        instance.calls += 1
        try:
            if timeout is None:
                reply = await instance.runner.call(payload)
            else:
                payload.deadline = self._started + timeout
                if (left := payload.deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                async with asyncio.timeout(left):
                    reply = await instance.runner.call(payload)
        except TimeoutError:
            raise deadline_passed() from None
        finally:
            instance.calls -= 1
        self._status = reply.status
        return reply
