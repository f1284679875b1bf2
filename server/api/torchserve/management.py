"""TorchServe's management API."""

import json
import socket
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qsl

import psutil

from v2serve.common.settings import truth, whole_number
from v2serve.envelopes.codecs.torchserve.errors import TorchServeError
from v2serve.envelopes.errors import show
from v2serve.server.api import handler_headers
from v2serve.server.api.auth import Access
from v2serve.server.api.routing import Route
from v2serve.server.api.tickets import ticket_for_body
from v2serve.server.models.choices import Registration, Scale
from v2serve.server.models.load_config import MAX_WORKERS
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.pool.backend import WorkerState
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse

from .inference import find, java_response, torchserve_route
from .registry import Registry

_PAGE = 100
_SETTINGS = {"batch_size": "batchSize", "max_batch_delay": "maxBatchDelay"}
_SETTINGS |= {"response_timeout": "responseTimeout", "startup_timeout": "startupTimeout"}
_PROCESSING = "Processing worker updates..."
# A dashboard may look for these fields, which belong to features that v2serve does not have.
_NEVER_SET = {"maxRetryTimeoutInSec": 300, "parallelType": "", "parallelLevel": 0}
_NEVER_SET |= dict.fromkeys(("continuousBatching", "useJobTicket", "useVenv", "stateful"), False)
_NEVER_SET |= {"sequenceMaxIdleMSec": 0, "sequenceTimeoutMSec": 0, "maxNumSequence": 0, "maxSequenceJobQueueSize": 0}


class ManagementApi:
    def __init__(self, repository: Repository, registry: Registry, host: str | None, is_elsewhere_too: bool) -> None:
        """`host` is the local address at which TorchServe would answer, if this port is one that it would answer on."""
        self._repository = repository
        self._registry = registry
        self._hosts = set() if host is None else {address[0] for *_, address in socket.getaddrinfo(host, None)}
        self._is_elsewhere_too = is_elsewhere_too

    def routes(self) -> list[Route]:
        model = "/models/([^/]+)(?:/([^/]+))?"
        return [
            torchserve_route("GET", "/models", self._list),
            torchserve_route("POST", "/models", self._register, Access.CHANGE),
            torchserve_route("GET", model, self._describe),
            torchserve_route("PUT", model, self._scale, Access.CHANGE),
            torchserve_route("DELETE", model, self._unregister, Access.CHANGE),
            torchserve_route("PUT", "/models/([^/]+)/([^/]+)/set-default", self._set_default, Access.CHANGE),
            torchserve_route("POST", "/models/([^/]+)/release", self._release, Access.CHANGE),
        ]

    def allow(self, request: HttpRequest, changes: bool = True, needs_model_api: bool = True) -> dict[str, Any]:
        """Raises if the call is not allowed here, and otherwise returns its query."""
        local = request.connection.transport.get_extra_info("sockname")[0]
        is_at_home = bool(self._hosts & {local, "0.0.0.0", "::"})
        if not (is_at_home or self._is_elsewhere_too):
            raise TorchServeError(404, "ResourceNotFound", "the management API answers only at its management_address")
        is_enabled = self._registry.is_enabled or not needs_model_api
        if changes and not (self._repository.model_control or (is_at_home and is_enabled)):
            problem = (
                "changing models is off: give --model-control, or enable_model_api=true for the management_address"
            )
            raise TorchServeError(405, "MethodNotAllowed", problem)
        return dict(reversed(parse_qsl(request.target.partition("?")[2])))

    async def _list(self, request: HttpRequest) -> HttpResponse:
        query, repository = self.allow(request, changes=False), self._repository
        # TorchServe lists a workflow's models, but not its functions.
        listed = {model.name for model in repository.models if model.source.path.suffix != ".war"}
        names, token = page(sorted(listed), query)
        return java_response({**token, "models": [{"modelName": n, "modelUrl": repository.find(n).url} for n in names]})

    async def _describe(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        query, repository = self.allow(request, changes=False), self._repository
        model = find(repository, name, "" if version == "all" else version)
        versions = repository.versions(name) if version == "all" else [model]
        is_customized = version != "all" and _flag(query, "customized", False)
        if is_customized and model.is_unknown:
            await model.learn()
        described = list(map(self._described, versions))
        if is_customized and model.is_stock:
            headers = handler_headers.as_sent(request) | {"describe": "True"}
            reply = await model.submit(ticket_for_body(request, b"", repository.limits, "describe", headers))
            with suppress(ValueError):
                customized = json.loads(reply.body)
                if isinstance(customized, dict):
                    described[0]["customizedMetadata"] = customized
        return java_response(described)

    def _described(self, model: Model) -> dict[str, Any]:
        plan, pool = model.plan, model.instance.pool if model.instance else None
        fields: dict[str, Any] = {"modelName": model.name, "modelVersion": model.version}
        fields |= {"modelUrl": model.url, "runtime": "python"}
        if plan:
            queued = pool.queued if pool else 0
            fields |= {
                "minWorkers": model.workers,
                "maxWorkers": max(model.workers, model.source.max_workers),
                "batchSize": plan.batch_size,
                "maxBatchDelay": plan.delay_ms,
                "responseTimeout": plan.response_timeout,
                "startupTimeout": plan.startup_timeout,
                "clientTimeoutInMills": int(1000 * (plan.deadline or 0)),
                "deviceType": "gpu" if plan.gpus else "cpu",
                **_NEVER_SET,
                "jobQueueStatus": {"remainingCapacity": max(0, plan.queue_size - queued), "pendingRequests": queued},
            }
        fields["loadedAtStartup"] = model.name in self._repository.names_at_start
        fields["workers"] = list(map(_worker, pool.workers)) if pool else []
        return fields

    async def _register(self, request: HttpRequest) -> HttpResponse:
        fields = await read_fields(request, self.allow(request))
        workers = _number(fields, "initial_workers", 0, MAX_WORKERS) if "initial_workers" in fields else None
        waits = _flag(fields, "synchronous", True) or not workers
        entry = Registration(str(fields["url"]), read_settings(fields), workers)
        model = await self._registry.register(str(fields.get("model_name", "")), entry, waits)
        if not waits:
            return self._changed(model.name, _PROCESSING, 202)
        status = f'Model "{model.name}" Version: {model.version} registered with {model.workers} initial workers'
        if not model.workers:
            status += ". Use scale workers API to add workers for the model."
        return self._changed(model.name, status)

    async def _scale(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        query = self.allow(request)
        least, version = _number(query, "min_worker", 1, MAX_WORKERS), version or query.get("model_version", "")
        most = _number(query, "max_worker", least, None)
        if most < least:
            raise TorchServeError(400, "BadRequest", "max_worker cannot be less than min_worker.")
        waits, model = _flag(query, "synchronous", False), find(self._repository, name, version)
        await self._registry.scale(model, Scale(least, most), waits)
        if not waits:
            return self._changed(name, _PROCESSING, 202)
        status = f"Workers scaled to {least} for model: {name}"
        return self._changed(name, f"{status}, version: {version}" if version else status)

    async def _set_default(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        self.allow(request)
        await self._registry.set_default(find(self._repository, name, version))
        return self._changed(name, f'Default version successfully updated for model "{name}" to "{version}"')

    async def _unregister(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        self.allow(request)
        await self._registry.unregister(find(self._repository, name, version))
        return self._changed(name, f'Model "{name}" unregistered')

    async def _release(self, request: HttpRequest, name: str) -> HttpResponse:
        self.allow(request)
        notes = await self._repository.release(name)
        return java_response({"status": f'Model "{name}" released', **notes})

    def _changed(self, name: str, status: str, code: int = 200) -> HttpResponse:
        return java_response({"status": status, **self._repository.pins.notes(name)}, code)


def page(names: list[str], query: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Returns the names that the query asks for, and the field that leads to the next ones."""
    limit, start = _number(query, "limit", _PAGE, None), max(0, _number(query, "next_page_token", 0, None))
    end = start + (limit if 0 <= limit <= _PAGE else _PAGE)
    return names[start:end], {"nextPageToken": str(end)} if end <= len(names) else {}


async def read_fields(request: HttpRequest, fields: dict[str, Any]) -> dict[str, Any]:
    """Adds a registration's JSON body to the fields of its query, and checks them."""
    body = b"".join((await request.read(1 << 16))[0])
    if (request.header(b"content-type") or "").lower().startswith("application/json") and body.strip():
        try:
            fields |= {name: value for name, value in json.loads(body).items() if value is not None}
        except (ValueError, AttributeError, RecursionError):
            raise TorchServeError(400, "BadRequest", "expected the body as a JSON object") from None
    if not fields.get("url"):
        raise TorchServeError(400, "BadRequest", "Parameter url is required.")
    is_python = str(fields.get("runtime", "python")).lower() in ("python", "python3")
    if fields.get("handler") or _flag(fields, "s3_sse_kms", False) or not is_python:
        problem = "handler, s3_sse_kms and a runtime other than python are not supported"
        raise TorchServeError(400, "BadRequest", problem)
    return fields


def read_settings(fields: dict[str, Any]) -> dict[str, int]:
    given = {key: _number(fields, name, -1, None) for name, key in _SETTINGS.items()}
    return {key: value for key, value in given.items() if value >= 0}


def _worker(state: WorkerState) -> dict[str, Any]:
    memory = 0
    with suppress(psutil.Error):
        memory = psutil.Process(state.pid).memory_info().rss if state.pid > 0 else 0
    started = datetime.fromtimestamp(state.started_at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    fields = {"id": str(9000 + state.slot), "startTime": started, "status": "READY" if state.is_ready else "UNLOADING"}
    usage = "N/A" if state.gpu is None else f"gpuId::{state.gpu}"
    return fields | {"memoryUsage": memory, "pid": state.pid, "gpu": state.gpu is not None, "gpuUsage": usage}


def _number(fields: dict[str, Any], name: str, default: int, most: int | None) -> int:
    value = whole_number(fields.get(name, default))
    if value is None or (most is not None and not 0 <= value <= most):
        bounds = f" from 0 to {most}" if most else ""
        raise TorchServeError(400, "BadRequest", f"{name}: expected a whole number{bounds}, got {show(fields[name])}")
    return value


def _flag(fields: dict[str, Any], name: str, default: bool) -> bool:
    value = truth(fields.get(name, default))
    if value is None:
        raise TorchServeError(400, "BadRequest", f"{name}: expected true or false, got {show(fields[name])}")
    return value
