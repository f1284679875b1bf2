"""The engine that forwards to a real TorchServe. The queue and the batching are TorchServe's."""

import asyncio
import contextlib
import itertools
import json
import logging
import time
from datetime import datetime

import aiohttp
import psutil

from v2serve.archives.model_yaml import TORCHSERVE_DEFAULTS
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, ModelInfo, Reply
from v2serve.envelopes.torchserve import CODEC_HEADER, DESCRIBE_HEADER, ID_HEADER, STATS_HEADER
from v2serve.server.options import StartError
from v2serve.server.pool.backend import Deployment, LoadError, Payload, Runner, WorkerState, queue_full, worker_lost
from v2serve.server.pool.children import Children, back_off, describe_exit

from .process import JavaServer

logger = logging.getLogger("v2serve")

_POLL_SECONDS = 0.25
# Allowed for a request to reach TorchServe's queue, and for its reply to come back.
_TRANSIT_SECONDS = 2


class TorchServeBackend:
    def __init__(self, children: Children) -> None:
        self._java = JavaServer(children)
        self._numbers = itertools.count()
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._java.start()
        self._supervisor = asyncio.create_task(self._supervise())

    async def load(self, deployment: Deployment) -> Runner:
        # A name of its own for each load, so that a reload can start before the old workers end.
        registered = Registered(f"{deployment.name}-{next(self._numbers)}", deployment, self._java)
        try:
            await registered.start()
        except BaseException:
            await registered.close()
            raise
        return registered

    async def stop(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
        await self._java.stop()

    async def _supervise(self) -> None:
        """Each model sees for itself that the new process does not know it, and registers again."""
        for failures in itertools.count():
            status = await self._java.wait()
            logger.warning("TorchServe %s; restarting it in %.1f s", describe_exit(status), back_off(failures))
            await asyncio.sleep(back_off(failures))
            try:
                await self._java.start()
            except StartError as error:
                logger.error("%s", error)


class Registered:
    """One model inside TorchServe."""

    def __init__(self, name: str, deployment: Deployment, java: JavaServer) -> None:
        self.info = ModelInfo()
        self.ready = False
        self.queued = 0
        self.workers: list[WorkerState] = []
        self._name = name
        self._deployment = deployment
        self._java = java
        self._worker_pids: dict[str, int] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Task[Reply]] = set()
        self._unqueued_since: dict[asyncio.Task[Reply], float] = {}
        self._refusal: str | None = None

    async def start(self) -> None:
        deployment, plan = self._deployment, self._deployment.plan
        settings = {key: value for key, value in deployment.model.settings.items() if key != "clientTimeoutInMills"}
        settings |= {
            "minWorkers": len(plan.gpu_ids),
            "maxWorkers": len(plan.gpu_ids),
            "batchSize": plan.window,
            "maxBatchDelay": plan.delay_ms or TORCHSERVE_DEFAULTS["maxBatchDelay"],
            "responseTimeout": plan.response_timeout,
            "startupTimeout": plan.startup_timeout,
            "jobQueueSize": plan.queue_size,
            "maxRetryTimeoutInSec": 1 << 20,
        }
        gpus = sorted({index for index in plan.gpu_ids if index is not None})
        deployment.model.replace_settings(settings | ({"deviceIds": gpus} if gpus else {"deviceType": "cpu"}))
        try:
            async with asyncio.timeout(plan.startup_timeout):
                await self._register()
                while not self.ready:
                    await asyncio.sleep(0.1)
                    # A worker that is loading and one that has died are both UNLOADING: only its process tells.
                    died = any(pid > 0 and not psutil.pid_exists(pid) for pid in await self._poll())
                    if not self.ready and ((reason := self._take_load_error()) or died):
                        raise LoadError(reason or "its worker died while loading")
                description = await self._forward(Payload([], 0, "rest", {DESCRIBE_HEADER: "true"}))
        except TimeoutError:
            raise LoadError(f"it took more than its startupTimeout of {plan.startup_timeout} s to load") from None
        except (aiohttp.ClientError, V2Error) as error:
            raise LoadError(f"TorchServe failed while loading it: {error}") from None
        self.info = ModelInfo.of(json.loads(description.body))
        self._watcher = asyncio.create_task(self._watch())

    async def call(self, payload: Payload) -> Reply:
        if self._refusal:
            raise V2Error(Kind.UNAVAILABLE, self._refusal)
        # A task of its own, so that a call which TorchServe would never answer can be ended.
        task = asyncio.create_task(self._forward(payload))
        self._calls.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self._calls.discard(task)
            task.cancel()
        if task.cancelled():
            raise V2Error(Kind.UNAVAILABLE, self._refusal) if self._refusal else worker_lost(self._deployment.name)
        return task.result()

    async def scale(self, count: int) -> None:
        raise LoadError("only the embedded engine scales a model that is loaded")

    def displace(self, client: int, size: int, lacking: int) -> bool:
        return False  # the queue is TorchServe's

    async def close(self) -> None:
        self.ready = False
        self._refuse(f"model {self._deployment.name!r} is being stopped")
        if self._watcher:
            self._watcher.cancel()
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(2), self._java.management.delete(f"/models/{self._name}"):
                pass

    async def _forward(self, payload: Payload) -> Reply:
        started = time.monotonic()
        headers = {
            name: value
            for name, value in payload.headers.items()
            if name.lower() not in (CODEC_HEADER, ID_HEADER, "content-type")
        }
        headers |= {CODEC_HEADER: payload.codec, ID_HEADER: payload.tag.id, "Content-Type": "application/octet-stream"}
        # TorchServe checks the first Authorization, and gives the handler the last.
        spelling = next((name for name in headers if name.lower() == "authorization"), "Authorization")
        fields = [(spelling, self._java.inference.headers["Authorization"]), *headers.items()]
        try:
            async with self._java.inference.post(
                f"/predictions/{self._name}", data=aiohttp.BytesPayload(b"".join(payload.chunks)), headers=fields
            ) as response:
                body = await response.read()
        except aiohttp.ClientError:
            raise worker_lost(self._deployment.name) from None
        if CODEC_HEADER not in response.headers:  # TorchServe answered, not our envelope
            raise queue_full(self._deployment.name) if response.status == 503 else worker_lost(self._deployment.name)
        if payload.chunks and (report := response.headers.get(STATS_HEADER)):
            seconds, forwards = json.loads(report)
            self._deployment.metrics.count_window(seconds, forwards)
            self._deployment.metrics.totals.rows += sum(forward[1] for forward in forwards)
            self._deployment.metrics.queue_wait.observe(max(0.0, time.monotonic() - started - sum(seconds.values())))
        json_length = response.headers.get(JSON_LENGTH_HEADER)
        return Reply(response.status, body, int(json_length) if json_length else None)

    async def _register(self) -> None:
        query = {"url": str(self._deployment.model.folder), "model_name": self._name, "synchronous": "false"}
        async with self._java.management.post("/models", params=query) as response:
            if response.status >= 400:
                raise LoadError(f"TorchServe refused it: {await response.text()}")

    async def _poll(self) -> list[int]:
        """Returns its workers' process ids. TorchServe's own /ping is healthy with every worker dead."""
        async with self._java.management.get(f"/models/{self._name}") as response:
            if response.status == 404:  # TorchServe was restarted
                await self._register()
                return []
            (model,) = await response.json()
        for worker in model["workers"]:
            if worker["status"] == "READY":
                if self._worker_pids.get(worker["id"], worker["pid"]) != worker["pid"]:
                    self._deployment.metrics.restarts += 1
                self._worker_pids[worker["id"]] = worker["pid"]
        self.queued = model.get("jobQueueStatus", {}).get("pendingRequests", 0)
        self.ready = any(worker["status"] == "READY" for worker in model["workers"])
        self.workers = [
            WorkerState(
                slot, datetime.fromisoformat(own["startTime"]).timestamp(), own["status"] == "READY", own["pid"], gpu
            )
            for slot, (own, gpu) in enumerate(zip(model["workers"], self._deployment.plan.gpu_ids, strict=False))
        ]
        return [worker["pid"] for worker in model["workers"]]

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._poll()
            except (aiohttp.ClientError, LoadError, ValueError):
                self.ready = False
            reason = self._take_load_error()
            if self.ready:
                self._refusal = None
            elif reason:
                self._refuse(f"model {self._deployment.name!r} has no worker, as the last one did not load: {reason}")
            self._end_forgotten_calls()

    def _end_forgotten_calls(self) -> None:
        """TorchServe drops, unanswered, what a worker was still gathering when it died.

        Such a call has been out of the queue for longer than any worker may hold one.
        """
        plan, now = self._deployment.plan, time.monotonic()
        since = {call: self._unqueued_since.get(call, now) for call in self._calls}
        if self.queued:  # the newer ones may be in the queue
            since = {call: moment for call, moment in since.items() if now - moment > _TRANSIT_SECONDS}
        self._unqueued_since = since
        for call, moment in since.items():
            if now - moment > plan.delay_ms / 1000 + plan.response_timeout + 2 * _TRANSIT_SECONDS:
                call.cancel()

    def _take_load_error(self) -> str:
        try:
            reason = self._deployment.error_file.read_text(encoding="utf-8")
            self._deployment.error_file.unlink()
        except OSError:
            return ""
        return reason

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        for task in self._calls:
            task.cancel()
