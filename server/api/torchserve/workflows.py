"""TorchServe's workflow APIs. Each node of a workflow is a model, and a ready-made pipeline runs its graph."""

import asyncio
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from v2serve.archives.errors import ArchiveError
from v2serve.archives.workflow import Workflow, read_workflow
from v2serve.envelopes.codecs.torchserve.errors import TorchServeError
from v2serve.envelopes.errors import show
from v2serve.server.api import handler_headers
from v2serve.server.api.auth import Access
from v2serve.server.api.routing import Route
from v2serve.server.api.tickets import ticket_for_upload
from v2serve.server.config.server_config import ServerConfig
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.models.store import Source, Store
from v2serve.server.pool.backend import LoadError
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse

from .inference import ANY_METHOD, as_response, find, java_response, torchserve_route
from .management import ManagementApi, page, read_fields, read_settings
from .registry import require_file_name

_POLL_SECONDS = 0.02


class Workflows:
    """As on TorchServe, a workflow is registered by a call, and is not kept over a restart."""

    def __init__(self, repository: Repository, store: Store, config: Callable[[], ServerConfig]) -> None:
        self.registered: dict[str, Workflow] = {}
        self._repository = repository
        self._store = store
        self._config = config

    def find(self, name: str) -> Workflow:
        if name not in self.registered:
            raise TorchServeError(404, "WorkflowNotFound", f"Workflow not found: {name}")
        return self.registered[name]

    async def register(self, url: str, name: str, timeouts: dict[str, int]) -> Workflow:
        """Loads all of the workflow's models, or none."""
        self._repository.require_open()
        if self._config().envelope:
            problem = "workflows need bodies as they come: take service_envelope out of config.properties"
            raise TorchServeError(400, "BadRequest", problem)
        workflow = await asyncio.to_thread(self._read, url, name)
        try:
            sources = await asyncio.to_thread(self._sources, workflow, timeouts)
            await self._repository.loading.detached(self._load(workflow, sources))
        except (ArchiveError, LoadError) as error:
            problem = f"Workflow {workflow.name} has failed to register. Failures: [{error}]"
            raise TorchServeError(500, "Workflow", problem) from None
        return workflow

    async def unregister(self, name: str) -> None:
        """Requests that are open finish first: the graph goes before its nodes."""
        self._repository.require_open()
        workflow = self.find(name)
        del self.registered[name]
        await self._repository.loading.detached(self._unload(workflow))

    def _read(self, url: str, name: str) -> Workflow:
        require_file_name(url, "workflow")
        path = (self._config().workflow_store or self._store.folder) / url
        try:
            is_there = path.is_file()
        except OSError:  # The name is too long.
            is_there = False
        if not is_there:
            raise TorchServeError(404, "WorkflowNotFound", f"Workflow not found in workflow store: {url}")
        try:
            with tempfile.TemporaryDirectory() as scratch:
                return read_workflow(path, name, Path(scratch))
        except ArchiveError as error:
            raise TorchServeError(400, "InvalidWorkflow", str(error)) from None

    def _sources(self, workflow: Workflow, timeouts: dict[str, int]) -> list[Source]:
        """The graph comes last."""
        sources = []
        for name, node in workflow.nodes.items():
            model = workflow.model_of(name)
            source: Source | None = Source(model, "1.0", workflow.path, opener=partial(workflow.open_function, name))
            if node.url:
                require_file_name(node.url, "model")
                source = self._store.at(node.url, model)
            if source is None:
                raise ArchiveError(f"Workflow Node {model} failed to register. Details: Model not found at: {node.url}")
            settings = {"batchSize": node.batch_size, "maxBatchDelay": node.max_batch_delay, **timeouts}
            # TorchServe starts `max-workers`, and does nothing with `min-workers`.
            sources.append(replace(source, overrides=settings, is_registered=True, initial_workers=node.max_workers))
        graph = Source(workflow.graph_model, "1.0", workflow.path, opener=workflow.open_graph)
        return [*sources, replace(graph, is_registered=True)]

    async def _load(self, workflow: Workflow, sources: list[Source]) -> None:
        repository = self._repository
        if workflow.name in self.registered or repository.versions(workflow.graph_model):
            raise TorchServeError(409, "ConflictStatus", f"Workflow {workflow.name} is already registered.")
        for source in sources:
            if repository.versions(source.name):
                raise TorchServeError(
                    409, "ConflictStatus", f"the server has a model named {show(source.name)} already"
                )

        async def start(model: Model) -> str:
            source = model.source
            async with repository.loading.changing(source.name):
                try:
                    await repository.loading.start(model, source, f"for the workflow {workflow.name}")
                except LoadError as error:
                    return f"Workflow Node {source.name} failed to register. Details: {error}"
            return ""

        models = [repository.add(source) for source in sources]  # They are listed at once, to claim their names.
        failures = list(filter(None, await asyncio.gather(*map(start, models))))
        if failures:
            await self._unload(workflow)
            raise LoadError(", ".join(failures))
        self.registered[workflow.name] = workflow

    async def _unload(self, workflow: Workflow) -> None:
        async def unload(name: str) -> None:
            async with self._repository.loading.changing(name):
                await self._repository.unload_all(name, f"the workflow {workflow.name} was unregistered")

        graph = self._repository.default_of(workflow.graph_model)
        instance = graph.instance if graph else None
        await unload(workflow.graph_model)
        while instance and instance.requests:  # An unload does not wait for those that are in a node that streams.
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.gather(*(unload(workflow.model_of(node)) for node in workflow.nodes))


class WorkflowInferenceApi:
    def __init__(self, repository: Repository, workflows: Workflows) -> None:
        self._repository = repository
        self._workflows = workflows

    def routes(self) -> list[Route]:
        return [torchserve_route(ANY_METHOD, "/wfpredict/([^/]+)(?:/.*)?", self._predict)]

    async def _predict(self, request: HttpRequest, name: str) -> HttpResponse:
        graph = find(self._repository, self._workflows.find(name).graph_model)
        headers = handler_headers.with_body_as_sent(request)
        return as_response(await graph.submit(ticket_for_upload(request, self._repository.limits, "workflow", headers)))


class WorkflowManagementApi:
    def __init__(self, management: ManagementApi, workflows: Workflows) -> None:
        self._management = management
        self._workflows = workflows

    def routes(self) -> list[Route]:
        return [
            torchserve_route("GET", "/workflows", self._list),
            torchserve_route("POST", "/workflows", self._register, Access.CHANGE),
            torchserve_route("GET", "/workflows/([^/]+)", self._describe),
            torchserve_route("DELETE", "/workflows/([^/]+)", self._unregister, Access.CHANGE),
        ]

    async def _list(self, request: HttpRequest) -> HttpResponse:
        registered = self._workflows.registered
        names, token = page(sorted(registered), self._management.allow(request, changes=False))
        return java_response({**token, "workflows": [_listed(registered[name]) for name in names]})

    async def _describe(self, request: HttpRequest, name: str) -> HttpResponse:
        self._management.allow(request, changes=False)
        workflow = self._workflows.find(name)
        defaults = workflow.defaults
        edges = ", ".join(f"{node}=[{', '.join(children)}]" for node, children in workflow.dag.items())
        described = {
            "minWorkers": defaults.min_workers,
            "maxWorkers": defaults.max_workers,
            "batchSize": defaults.batch_size,
            "maxBatchDelay": defaults.max_batch_delay,
            "workflowDag": f"{{{edges}}}",
        }
        return java_response([_listed(workflow) | described])

    async def _register(self, request: HttpRequest) -> HttpResponse:
        fields = await read_fields(request, self._management.allow(request, needs_model_api=False))
        timeouts = {key: value for key, value in read_settings(fields).items() if key.endswith("Timeout")}
        workflow = await self._workflows.register(str(fields["url"]), str(fields.get("workflow_name", "")), timeouts)
        return java_response({"status": f"Workflow {workflow.name} has been registered and scaled successfully."})

    async def _unregister(self, request: HttpRequest, name: str) -> HttpResponse:
        self._management.allow(request, needs_model_api=False)
        await self._workflows.unregister(name)
        return java_response({"status": f'Workflow "{name}" unregistered'})


def _listed(workflow: Workflow) -> dict[str, Any]:
    return {"workflowName": workflow.name, "workflowUrl": workflow.path.name}
