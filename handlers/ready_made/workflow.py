"""The pipeline that runs the graph of a TorchServe workflow. `archives/workflow.py` writes its settings."""

import asyncio
import json
import logging
from http import HTTPStatus
from typing import Any, NamedTuple

from v2serve.envelopes.codecs.descriptors import TORCHSERVE_PACKAGE, message_class
from v2serve.envelopes.codecs.torchserve.errors import TorchServeError, as_java_writes
from v2serve.handlers import Pipeline, Request, Spec
from v2serve.runtime.runs import current_run

logger = logging.getLogger("v2serve")

_Fields = message_class("PredictionsRequest", TORCHSERVE_PACKAGE)


class _Node(NamedTuple):
    model: str
    parents: list[str]
    retries: int
    timeout: float


class Workflow(Pipeline):
    inputs = {"body": Spec("BYTES", [1])}
    outputs = {"body": Spec("BYTES", [1])}
    batched = False
    retry = False  # The workflow's own `retry-attempts` says what may run twice.

    def load(self) -> None:
        self._nodes = {name: _Node(**node) for name, node in self.config["nodes"].items()}
        parents = {parent for node in self._nodes.values() for parent in node.parents}
        self._leaves = [name for name in self._nodes if name not in parents]
        self.uses = [node.model for node in self._nodes.values()]

    async def run(self, request: Request) -> dict[str, Any]:
        async def result_of(name: str) -> bytes:
            parents = self._nodes[name].parents
            if not parents:
                return await self._call(name, "predictions", request["body"][0])
            fields = {parent: await results[parent] for parent in parents}
            if len(parents) == 1:
                fields = {"body": fields[parents[0]]}
            # TorchServe's gRPC message carries what a node gets: named bytes with no content type.
            return await self._call(name, "torchserve_grpc", _Fields(input=fields).SerializeToString())

        results = {name: asyncio.create_task(result_of(name)) for name in self._nodes}
        try:
            await asyncio.gather(*results.values())
        finally:
            for task in results.values():
                task.cancel()
        if len(self._leaves) == 1:
            return {"body": [results[self._leaves[0]].result()]}
        return {"body": [as_java_writes({name: _parsed(name, results[name].result()) for name in self._leaves})]}

    async def _call(self, name: str, codec: str, body: bytes) -> bytes:
        """As in TorchServe, a status that a handler sets is no failure, and the caller is told only the node."""
        node, run = self._nodes[name], current_run()
        for attempt in range(1 + node.retries):
            reply = await run.post(node.model, codec, body, run.active.headers, node.timeout)
            if not reply.is_refusal:
                return reply.body
            cause = f"{reply.status}: {json.loads(reply.body)['message']}"
            if reply.status == HTTPStatus.GATEWAY_TIMEOUT:
                cause += f" (timeout-ms is {1000 * node.timeout:.0f})"
            logger.warning("workflow node %s, attempt %d of %d: %r", node.model, attempt + 1, 1 + node.retries, cause)
        raise TorchServeError(500, "InternalServer", f"Error executing {name}")


def _parsed(name: str, result: bytes) -> Any:
    try:
        return json.loads(result)
    except ValueError:
        problem = f"the results of several last nodes are joined as JSON, but that of {name} is not JSON"
        raise TorchServeError(500, "InternalServer", problem) from None
