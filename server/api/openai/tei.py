"""The routes of text-embeddings-inference (TEI) for embedding. Under `/tei/NAME`, they are those of one model."""

import json
from functools import partial
from importlib.metadata import version
from typing import Any

from v2serve.archives.origin import origin_of
from v2serve.envelopes.codecs.json_fields import BadField
from v2serve.envelopes.codecs.openai.common import MAX_INPUTS
from v2serve.envelopes.codecs.openai.embeddings import is_embedder
from v2serve.envelopes.codecs.openai.rerank import is_reranker, read_route, refuse_as_tei
from v2serve.server.api.auth import Access
from v2serve.server.api.routing import Route
from v2serve.server.api.tickets import ticket_for_body
from v2serve.server.api.torchserve.inference import as_response
from v2serve.server.api.whole_bodies import read_whole
from v2serve.server.limits import Allowance
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, json_response

from .names import find_model
from .only_model import only_model

TEI_PATH = "(?:/tei/([^/]+))?"
_TEXT_KINDS = ["embedding", "rerank"]
_POOLINGS: dict[object, str] = {"lasttoken": "last_token"}
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_UNHEALTHY = json.dumps({"error": "unhealthy", "error_type": "unhealthy"}).encode()


class TeiApi:
    def __init__(self, repository: Repository, arriving: Allowance) -> None:
        self._repository = repository
        self._arriving = arriving

    def routes(self) -> list[Route]:
        return [
            Route("POST", f"{TEI_PATH}/embed", partial(self._ask, "embed", ["embedding"]), refuse_as_tei),
            Route("POST", f"{TEI_PATH}/tokenize", partial(self._ask, "tokenize", _TEXT_KINDS), refuse_as_tei),
            Route("GET", f"{TEI_PATH}/info", self._info, refuse_as_tei),
            Route("GET", f"{TEI_PATH}/health", self._health, refuse_as_tei, Access.PROBE),
        ]

    async def _ask(self, codec: str, kinds: list[str], request: HttpRequest, name: str) -> HttpResponse:
        limits = self._repository.limits
        (name_in_body, _), body = await read_whole(request, limits, self._arriving, read_route)
        model = self._find(name or name_in_body, kinds)
        return as_response(await model.submit(ticket_for_body(request, body, limits, codec, {})))

    def _find(self, name: str | None, kinds: list[str]) -> Model:
        return find_model(self._repository, name) if name else only_model(self._repository, *kinds)

    async def _health(self, request: HttpRequest, name: str) -> HttpResponse:
        """This needs no key, so it does not tell an absent model from one that is not ready."""
        model = self._repository.default_of(name)
        is_healthy = bool(model and model.ready) if name else self._repository.ready
        return HttpResponse(200, b"", b"") if is_healthy else HttpResponse(503, _UNHEALTHY)

    async def _info(self, request: HttpRequest, name: str) -> HttpResponse:
        model = self._find(name, _TEXT_KINDS)
        if model.is_unknown:
            await model.learn(request.timeout)
        instance = model.loaded()
        info, plan = instance.pool.info, instance.plan
        facts: dict[str, Any] = {**(info.text or {})}
        if is_embedder(info):
            kind: dict[str, Any] = {"embedding": {"pooling": _POOLINGS.get(facts.get("pooling"), facts.get("pooling"))}}
        elif is_reranker(info):
            labels = dict(enumerate(facts.get("labels") or ["LABEL_0"]))
            kind = {"reranker": {"id2label": labels, "label2id": {label: id for id, label in labels.items()}}}
        else:
            raise BadField("model", f"model {model.name!r} is no embedding model or reranker")
        document = {
            "model_id": origin_of(model.source.path) or model.name,
            "served_model_name": model.name,
            "model_dtype": _DTYPES.get(info.precision, info.precision),
            "model_type": kind,
            "max_concurrent_requests": plan.queue_size,
            "max_input_length": facts.get("max_length"),
            "max_batch_tokens": facts.get("max_batch_tokens"),
            "max_batch_requests": plan.batch_size,
            "max_client_batch_size": MAX_INPUTS,
            "auto_truncate": True,
            "tokenization_workers": len(plan.gpu_ids) * max(plan.feeders, 1),
            "version": version("v2serve"),
        }
        return json_response(document | dict.fromkeys(("model_sha", "sha", "docker_label")))
