"""The codec of `/rerank`. A body with `documents` is in Cohere's and vLLM's form, and one with `texts` in TEI's."""

import json
import re
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from v2serve.envelopes.codecs import Codec, Served
from v2serve.envelopes.codecs.json_fields import BadField, parse_fields, read_field, utf8
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.datatypes import objects, widen
from v2serve.envelopes.errors import BadOutput, show
from v2serve.envelopes.messages import Answer, Buffer, ModelInfo, Reply, Request, Tensor

from .common import (
    MAX_INPUTS,
    check_model_name,
    find_model_name,
    notes_of,
    parse_to_route,
    refuse,
    refuse_unsupported,
    scan,
)

Specs = Iterable[Mapping[str, Any]]

_TEXTS_FIELD = re.compile(rb'"(texts)"[ \t\r\n]{0,256}+:')
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("max_tokens_per_doc", "max_chunks_per_doc", "truncate_prompt_tokens"), ()),
    "rank_fields": (["text"],),
}
_READ_HERE = {"model", "query", "documents", "texts", "top_n", "return_documents", "return_text", *_UNSUPPORTED}
_IS_EMPTY = "got none"
_TEI_ERRORS = {400: (422, "validation"), 500: (424, "backend"), 503: (429, "overloaded")}


def read_route(body: Buffer) -> tuple[str | None, bool]:
    """For the front: the model's name, if there is one, and whether errors take TEI's form."""
    if (fields := parse_to_route(body)) is not None:  # a document may have a "model" of its own, as a car has
        return read_field(fields, "model", str), fields.get("texts") is not None
    return find_model_name(body), bool(scan(_TEXTS_FIELD, body))


def is_reranker(inputs: Specs, outputs: Specs) -> bool:
    return {spec["name"] for spec in inputs} >= {"query", "document"} and any(own["name"] == "score" for own in outputs)


def as_tei_error(status: int, body: bytes) -> tuple[int, bytes]:
    error = json.loads(body)["error"]
    message = error if isinstance(error, str) else error["message"]
    usual = _TEI_ERRORS.get(status) or (status, "validation" if status < 500 else "backend")
    status, kind = (400, "empty") if status == 400 and message.endswith(_IS_EMPTY) else usual
    return status, json.dumps({"error": message, "error_type": kind}).encode()


def decode(body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, "_Ranking"]:
    fields = {name: own for name, own in parse_fields(body, '"query" and "documents"').items() if own is not None}
    if "model" in fields:
        check_model_name(fields, model)
    info = _describe(model)
    refuse_unsupported(fields, _UNSUPPORTED)
    if (is_tei := "texts" in fields) and "documents" in fields:
        raise BadField("texts", 'expected either "documents" or "texts", got both')
    if (query := read_field(fields, "query", str)) is None:
        raise BadField("query", 'expected "query" as a string')
    field = "texts" if is_tei else "documents"
    documents = _documents(field, fields.get(field))
    if (top_n := read_field(fields, "top_n", int, 0)) < 0:
        raise BadField("top_n", f'expected "top_n" as a count, or 0 for all, got {top_n}')
    parameters = {name: own for name, own in fields.items() if name not in (*_READ_HERE, "raw_scores")}
    if "truncation_direction" in parameters:  # TEI's are capitalised
        parameters["truncation_direction"] = read_field(fields, "truncation_direction", str).lower()
    if "raw_scores" in info.parameters:
        parameters["raw_scores"] = True
    texts = {"query": [utf8("query", query)], "document": [utf8(field, own) for own in documents]}
    request = Request({name: Tensor(name, "BYTES", objects(own)) for name, own in texts.items()}, None, parameters)
    request.outputs = {"score": {}}
    echoes = read_field(fields, "return_text" if is_tei else "return_documents", bool, not is_tei)
    return request, _Ranking(documents, is_tei, top_n, echoes, read_field(fields, "raw_scores", bool, False))


def _describe(model: Served) -> ModelInfo:
    info = model.info
    if not is_reranker(info.inputs, outputs := info.outputs):
        needs = "inputs 'query' and 'document', and output 'score'"
        raise BadField("model", f"model {model.name!r} is no reranker: it needs {needs}")
    if (shape := next(own["shape"] for own in outputs if own["name"] == "score"))[1:] not in ([], [1]):
        problem = f"gives scores of shape {shape}, and a ranking needs one for each document"
        raise BadField("model", f"model {model.name!r} {problem}: ask it on /v2/models/{model.name}/infer")
    return info


def _documents(field: str, given: Any) -> list[str]:
    if not isinstance(given, list) or not 0 < len(given) <= MAX_INPUTS:
        got = f"got {len(given)}" if isinstance(given, list) else f"got {show(given)}"
        raise BadField(field, f'expected "{field}" as a list of 1 to {MAX_INPUTS}, {_IS_EMPTY if given == [] else got}')
    texts = [own.get("text") if isinstance(own, dict) else own for own in given]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise BadField(field, f'{field}[{index}]: expected a string or {{"text": ...}}, got {show(given[index])}')
    return texts  # type: ignore[return-value]


@dataclass
class _Ranking:
    documents: list[str]
    is_tei: bool
    top_n: int
    echoes: bool
    is_raw: bool

    def __call__(self, answer: Answer) -> Reply:
        logits = widen(answer.outputs[0].data).astype(np.float64).ravel()
        if len(logits) != len(self.documents) or not np.isfinite(logits).all():
            raise BadOutput("score", f"expected a finite number for each of {len(self.documents)} documents")
        scores = (logits if self.is_raw else np.exp(-np.logaddexp(0, -logits))).tolist()
        cut = set(str(answer.parameters.get("truncated_rows", "")).split(","))
        best = np.argsort(-logits, kind="stable")[: self.top_n or None].tolist()  # the sigmoid would make ties
        results = [
            self._result(index, scores[index]) | ({"truncated": True} if str(index) in cut else {}) for index in best
        ]
        if self.is_tei:
            return Reply(200, dumps(results))
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), answer.parameters.get("prompt_tokens", 0))
        head = {"id": f"rerank-{uuid.uuid4().hex}", "model": answer.model_name, "usage": usage}
        return Reply(200, dumps(head | {"results": results} | notes_of(answer)))

    def _result(self, index: int, score: float) -> dict[str, Any]:
        echo = {"text": self.documents[index]} if self.echoes else {}
        if self.is_tei:
            return {"index": index, "score": score, **echo}
        return {"index": index, "relevance_score": score, **(echo and {"document": echo})}


CODEC = Codec(decode, refuse)
