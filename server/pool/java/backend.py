"""The backend that forwards to a real TorchServe. The queue and the batching are TorchServe's."""

import asyncio
import contextlib
import itertools
import json
import logging
import time
from collections.abc import Sequence
from datetime import datetime
from functools import partial

import aiohttp
import psutil

from v2serve.archives.model_yaml import TORCHSERVE_DEFAULTS
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, SALT_PARAMETER, Buffer, ModelInfo
from v2serve.envelopes.torchserve import CODEC_HEADER, DESCRIBE_HEADER, ID_HEADER, STATS_HEADER
from v2serve.server.ipc.messages import Done, Failed, Stats
from v2serve.server.options import StartError
from v2serve.server.pool.backend import Deployment, LoadError, Pool, WorkerState, queue_full, worker_lost
from v2serve.server.pool.children import Children, back_off, describe_exit
from v2serve.server.pool.ticket import Ticket

from .process import JavaServer

logger = logging.getLogger("v2serve")

_POLL_SECONDS = 0.25
# The time allowed for a request to reach TorchServe's queue, and for its reply to come back.
_TRANSIT_SECONDS = 2


class TorchServeBackend:
    def __init__(self, children: Children) -> None:
        self._java = JavaServer(children)
        self._numbers = itertools.count()
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def shared_pids(self) -> list[int]:
        return self._java.pids

    async def start(self) -> None:
        await self._java.start()
        self._supervisor = asyncio.create_task(self._supervise())

    async def load(self, deployment: Deployment) -> Pool:
        # Each load gets a new name, so that a reload can start before the old workers end.
        registered = JavaPool(f"{deployment.name}-{next(self._numbers)}", deployment, self._java)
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


class JavaPool:
    """One model inside TorchServe."""

    def __init__(self, name: str, deployment: Deployment, java: JavaServer) -> None:
        self.info = ModelInfo()
        self.ready = False
        self.queued = self.max_wait = 0
        self.has_lasting_work = False
        self.workers: list[WorkerState] = []
        self._name = name
        self._deployment = deployment
        self._java = java
        self._worker_pids: dict[str, int] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._calls: dict[Ticket, asyncio.Task[Done | Failed]] = {}
        self._unqueued_since: dict[Ticket, float] = {}
        self._refusal: str | None = None

    async def start(self) -> None:
        deployment, plan = self._deployment, self._deployment.plan
        settings = {key: value for key, value in deployment.model.settings.items() if key != "clientTimeoutInMills"}
        settings |= {
            "minWorkers": len(plan.gpu_ids),
            "maxWorkers": len(plan.gpu_ids),
            "batchSize": plan.batch_size,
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
                    reason = "" if self.ready else self._take_load_error()
                    if not self.ready and (reason or died):
                        raise LoadError(reason or "its worker died while loading")
                description = await self._forward("rest", {DESCRIBE_HEADER: "true"}, [], "describe")
                if isinstance(description, Failed):
                    raise description.error()
        except TimeoutError:
            raise LoadError(f"it took more than its startupTimeout of {plan.startup_timeout} s to load") from None
        except (aiohttp.ClientError, V2Error) as error:
            raise LoadError(f"TorchServe failed while loading it: {error}") from None
        self.info = ModelInfo.of(json.loads(description.body))
        self._watcher = asyncio.create_task(self._watch())

    @property
    def waiting(self) -> int:
        return self.queued

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self.workers if worker.pid > 0]

    def submit(self, ticket: Ticket) -> None:
        if self._refusal:
            raise V2Error(Kind.UNAVAILABLE, self._refusal)
        if SALT_PARAMETER in self.info.parameters:
            ticket.name_caller()
        # Each call is a task, so that one which TorchServe would never answer can be ended.
        call = asyncio.create_task(self._forward(ticket.codec, ticket.headers, ticket.pieces, ticket.request_id.id))
        call.add_done_callback(partial(self._on_call_ended, ticket))
        self._calls[ticket] = call

    def cancel(self, ticket: Ticket) -> None:
        if ticket in self._calls:
            self._calls[ticket].cancel()

    def forget(self, session: object) -> None:
        """Does nothing, as a model that keeps sessions does not load here."""

    def expire(self, ticket: Ticket) -> None:
        """Does nothing, as the queue is TorchServe's."""

    def end_lasting_work(self, cause: str) -> None:
        """Does nothing, as this backend has no streams."""

    async def scale(self, count: int) -> None:
        raise LoadError("only --engine embedded scales a model that is loaded")

    def displace(self, caller: int, size: int, lacking: int) -> bool:
        return False  # the queue is TorchServe's

    async def close(self) -> None:
        self.ready = False
        self._refuse(f"model {self._deployment.name!r} is being stopped")
        if self._watcher:
            self._watcher.cancel()
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(2), self._java.management.delete(f"/models/{self._name}"):
                pass

    def _on_call_ended(self, ticket: Ticket, call: asyncio.Task[Done | Failed]) -> None:
        del self._calls[ticket]
        if call.cancelled():
            lost = worker_lost(self._deployment.name)
            ticket.fail(V2Error(Kind.UNAVAILABLE, self._refusal) if self._refusal else lost)
            return
        error = call.exception()
        if isinstance(error, V2Error):
            ticket.fail(error)
        elif ticket.future.done():
            return
        elif error:
            ticket.future.set_exception(error)
        else:
            ticket.future.set_result(call.result())

    async def _forward(
        self, codec: str, headers: dict[str, str], pieces: Sequence[Buffer], request_id: str
    ) -> Done | Failed:
        started = time.monotonic()
        replaced = (CODEC_HEADER, ID_HEADER, "content-type")
        headers = {name: value for name, value in headers.items() if name.lower() not in replaced}
        headers |= {CODEC_HEADER: codec, ID_HEADER: request_id, "Content-Type": "application/octet-stream"}
        # TorchServe checks the first Authorization, and gives the handler the last.
        spelling = next((name for name in headers if name.lower() == "authorization"), "Authorization")
        fields = [(spelling, self._java.inference.headers["Authorization"]), *headers.items()]
        try:
            async with self._java.inference.post(
                f"/predictions/{self._name}", data=aiohttp.BytesPayload(b"".join(pieces)), headers=fields
            ) as response:
                body = await response.read()
        except aiohttp.ClientError:
            raise worker_lost(self._deployment.name) from None
        if CODEC_HEADER not in response.headers:  # TorchServe answered, not our envelope
            raise queue_full(self._deployment.name) if response.status == 503 else worker_lost(self._deployment.name)
        if pieces and STATS_HEADER in response.headers:
            metrics, stats = self._deployment.metrics, Stats(*json.loads(response.headers[STATS_HEADER]))
            metrics.count_work(stats)
            metrics.totals.rows += sum(rows for _, rows, _, _ in stats.forwards)
            metrics.count_wait(max(0.0, time.monotonic() - started - sum(stats.seconds.values())))
        if response.status != 200:
            return _as_failure(response.status, body)
        json_length = response.headers.get(JSON_LENGTH_HEADER)
        return Done(0, 200, body, int(json_length) if json_length else None)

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
        self.workers = []
        for slot, (worker, gpu) in enumerate(zip(model["workers"], self._deployment.plan.gpu_ids, strict=False)):
            started_at = datetime.fromisoformat(worker["startTime"]).timestamp()
            self.workers.append(WorkerState(slot, started_at, worker["status"] == "READY", worker["pid"], gpu))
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
        since = {ticket: self._unqueued_since.get(ticket, now) for ticket in self._calls}
        if self.queued:  # the newer ones may be in the queue
            since = {ticket: moment for ticket, moment in since.items() if now - moment > _TRANSIT_SECONDS}
        self._unqueued_since = since
        for ticket, moment in since.items():
            if now - moment > plan.delay_ms / 1000 + plan.response_timeout + 2 * _TRANSIT_SECONDS:
                self.cancel(ticket)

    def _take_load_error(self) -> str:
        try:
            reason = self._deployment.error_file.read_text(encoding="utf-8")
            self._deployment.error_file.unlink()
        except OSError:
            return ""
        return reason

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        for call in self._calls.values():
            call.cancel()


def _as_failure(status: int, body: bytes) -> Failed:
    """TorchServe carries only bytes, so the envelope has worded the error already: in V2's form, or in OpenAI's."""
    error = json.loads(body)["error"]
    if isinstance(error, str):
        return Failed(0, status, error)
    return Failed(0, status, error["message"], field=error["param"], code=error["code"])
