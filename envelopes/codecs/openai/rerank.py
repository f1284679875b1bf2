"""The codec of `/rerank`. A body with `documents` is in Cohere's and vLLM's form, and one with `texts` in TEI's."""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np

from v2serve.envelopes.codecs import Codec, Served
from v2serve.envelopes.codecs.json_fields import BadField, parse_fields, read_field, utf8, without_nulls
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.datatypes import objects, widen
from v2serve.envelopes.errors import BadOutput, V2Error, http_status, show
from v2serve.envelopes.messages import Answer, Buffer, ModelInfo, Reply, Request, Tensor

from .common import (
    MAX_INPUTS,
    check_model_name,
    find_model_name,
    has_tensors,
    notes_of,
    parse_to_route,
    refuse,
    refuse_unsupported,
    scan,
)

_TEXTS_FIELD = re.compile(rb'"(texts)"[ \t\r\n]{0,256}+:')
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("max_chunks_per_doc", "truncate_prompt_tokens"), ()),
    "rank_fields": (["text"],),
}
_READ_HERE = {"model", "query", "documents", "texts", "top_n", "return_documents", "return_text", *_UNSUPPORTED}
IS_EMPTY = "got none"
_TEI_ERRORS = {400: (422, "validation"), 500: (424, "backend"), 503: (429, "overloaded")}


def read_route(body: Buffer) -> tuple[str | None, bool]:
    """Tells the front the model's name, if the body has one, and whether errors take TEI's form."""
    fields = parse_to_route(body)  # a document may have a field "model" too
    if fields is not None:
        return read_field(fields, "model", str), fields.get("texts") is not None
    return find_model_name(body), bool(scan(_TEXTS_FIELD, body))


def is_reranker(info: ModelInfo) -> bool:
    return has_tensors(info, {"query", "document"}, {"score"})


def refuse_as_tei(error: V2Error) -> Reply:
    status = http_status(error)
    if status == 400 and error.message.endswith(IS_EMPTY):
        kind = "empty"
    elif status in _TEI_ERRORS:
        status, kind = _TEI_ERRORS[status]
    else:
        kind = "validation" if status < 500 else "backend"
    return Reply(status, json.dumps({"error": error.message, "error_type": kind}).encode())


def decode(body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, "_Ranking"]:
    fields = without_nulls(parse_fields(body, '"query" and "documents"'))
    if "model" in fields:
        check_model_name(fields, model)
    _require_reranker(model)
    refuse_unsupported(fields, _UNSUPPORTED)
    if "max_tokens_per_doc" not in model.info.parameters:
        refuse_unsupported(fields, {"max_tokens_per_doc": ()})
    is_tei = "texts" in fields
    if is_tei and "documents" in fields:
        raise BadField("texts", 'expected either "documents" or "texts", got both')
    query = read_field(fields, "query", str)
    if query is None:
        raise BadField("query", 'expected "query" as a string')
    field = "texts" if is_tei else "documents"
    documents = _documents(field, fields.get(field))
    top_n = read_field(fields, "top_n", int, 0)
    if top_n < 0:
        raise BadField("top_n", f'expected "top_n" as a count, or 0 for all, got {top_n}')
    parameters = {name: value for name, value in fields.items() if name not in (*_READ_HERE, "raw_scores")}
    if "truncation_direction" in parameters:  # TEI's are capitalised
        parameters["truncation_direction"] = read_field(fields, "truncation_direction", str).lower()
    if "raw_scores" in model.info.parameters:
        parameters["raw_scores"] = True
    inputs = {
        "query": Tensor("query", "BYTES", objects([utf8("query", query)])),
        "document": Tensor("document", "BYTES", objects([utf8(field, text) for text in documents])),
    }
    request = Request(inputs, None, parameters, {"score": {}})
    echoes = read_field(fields, "return_text" if is_tei else "return_documents", bool, not is_tei)
    return request, _Ranking(documents, is_tei, top_n, echoes, read_field(fields, "raw_scores", bool, False))


def _require_reranker(model: Served) -> None:
    if not is_reranker(model.info):
        needs = "inputs 'query' and 'document', and output 'score'"
        raise BadField("model", f"model {model.name!r} is no reranker: it needs {needs}")
    shape = next(spec["shape"] for spec in model.info.outputs if spec["name"] == "score")
    if shape[1:] not in ([], [1]):
        problem = f"gives scores of shape {shape}, and a ranking needs one for each document"
        raise BadField("model", f"model {model.name!r} {problem}: ask it on /v2/models/{model.name}/infer")


def _documents(field: str, given: Any) -> list[str]:
    if not isinstance(given, list) or not 0 < len(given) <= MAX_INPUTS:
        got = f"got {len(given) if isinstance(given, list) else show(given)}"
        if given == []:
            got = IS_EMPTY
        raise BadField(field, f'expected "{field}" as a list of 1 to {MAX_INPUTS}, {got}')
    texts: list[Any] = [document.get("text") if isinstance(document, dict) else document for document in given]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise BadField(field, f'{field}[{index}]: expected a string or {{"text": ...}}, got {show(given[index])}')
    return texts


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
        results = [self._result(index, scores[index], str(index) in cut) for index in best]
        if self.is_tei:
            return Reply(200, dumps(results))
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), answer.parameters.get("prompt_tokens", 0))
        head = {"id": f"rerank-{uuid.uuid4().hex}", "model": answer.model_name, "usage": usage}
        return Reply(200, dumps(head | {"results": results} | notes_of(answer)))

    def _result(self, index: int, score: float, is_truncated: bool) -> dict[str, Any]:
        result: dict[str, Any] = {"index": index, "score" if self.is_tei else "relevance_score": score}
        if self.echoes:
            echo = {"text": self.documents[index]}
            result |= echo if self.is_tei else {"document": echo}
        if is_truncated:
            result["truncated"] = True
        return result


CODEC = Codec(decode, refuse)
