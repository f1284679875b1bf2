"""The route `/openapi.json`. It reads only what the front knows already, so it loads no model."""

import asyncio
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.errors import V2Error
from v2serve.server.api.auth import Gate
from v2serve.server.api.openai.only_model import only_model
from v2serve.server.api.routing import Route
from v2serve.server.api.torchserve.workflows import Workflows
from v2serve.server.models.repository import Repository
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse

from .operations import Described, Operation, operations_of, workflow_operation

_REPLY_NOTES = {"200": {"description": "The answer"}, "default": {"description": "An error, with its cause in JSON"}}


class OpenApiDescription:
    def __init__(self, repository: Repository, gate: Gate) -> None:
        self._repository = repository
        self._gate = gate
        self.workflows: Workflows | None = None
        """It is set if TorchServe's routes are served."""
        self._one_at_a_time = asyncio.Lock()

    def routes(self) -> list[Route]:
        return [Route("GET", r"/openapi\.json", self._answer)]

    async def _answer(self, request: HttpRequest) -> HttpResponse:
        repository = self._repository
        async with self._one_at_a_time:  # an example may hold a million numbers
            embedder = None
            with suppress(V2Error):
                embedder = only_model(repository, "embedding")
            models = []
            for model in repository.models:
                if model.instance:
                    is_default = model is repository.default_of(model.name)
                    models.append(Described(model.name, model.version, is_default, model.info, model is embedder))
            workflows = list(self.workflows.registered) if self.workflows else []
            body = await asyncio.to_thread(lambda: dumps(self._document(models, workflows)))
        return HttpResponse(200, body)

    def _document(self, models: list[Described], workflows: list[str]) -> dict[str, Any]:
        by_route: dict[tuple[str, str], list[Operation]] = {}
        for operation in [*operations_of(models, self.workflows is not None), *map(workflow_operation, workflows)]:
            by_route.setdefault((operation.path, operation.method), []).append(operation)
        document = {
            "openapi": "3.1.0",
            "info": {"title": "v2serve", "version": version("v2serve")},
            "tags": [{"name": model.name} for model in models if model.is_default],
            "paths": {path: {method: _merged(shared)} for (path, method), shared in by_route.items()},
        }
        if self._gate.is_closed:
            document["components"] = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
            document["security"] = [{"key": []}]
        return document


def _merged(operations: list[Operation]) -> dict[str, Any]:
    """Several models share a route where the body names the model. Each has its schema and its example there."""
    first = operations[0]
    merged: dict[str, Any] = {
        "operationId": first.path.strip("/"),
        "summary": first.summary,
        "tags": [operation.model for operation in operations],
        "responses": dict(_REPLY_NOTES),
    }
    if first.reply:
        merged["responses"]["200"] = _REPLY_NOTES["200"] | {"content": {first.reply_type: {"schema": first.reply}}}
    if first.body is not None:
        schema = first.body if len(operations) == 1 else {"anyOf": [operation.body for operation in operations]}
        examples = {operation.model: {"value": operation.example} for operation in operations if operation.example}
        content = {"schema": schema, "examples": examples} if examples else {"schema": schema}
        merged["requestBody"] = {"required": True, "content": {first.body_type: content}}
        if not examples:
            merged["description"] = first.lacks_example
    return merged
