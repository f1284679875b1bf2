"""Which routes a model answers, each with its body's schema and a request that works."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from v2serve.envelopes.codecs.openai.common import MAX_INPUTS, has_tensors
from v2serve.envelopes.codecs.openai.embeddings import is_embedder
from v2serve.envelopes.codecs.openai.rerank import is_reranker
from v2serve.envelopes.codecs.openai.transcripts import FORMATS, TIMED_FORMATS
from v2serve.envelopes.example_requests import unpack_example
from v2serve.envelopes.messages import ModelInfo

from . import schemas
from .schemas import BOOLEAN, INTEGER, NUMBER, STRING, Schema, list_of, object_of

_TEXTS = {"anyOf": [STRING, list_of(STRING) | {"minItems": 1, "maxItems": MAX_INPUTS}]}
_ONE_CALL_SESSION = {"sequence_id": "example", "sequence_start": True, "sequence_end": True}
# This is a beep in a WAV file of 8-bit samples. All its bytes are ASCII, so a JSON string can hold it as it is.
_WAV = "RIFF$\1\0\0WAVEfmt \x10\0\0\0\1\0\1\0@\x1f\0\0@\x1f\0\0\1\0\x08\0data\0\1\0\0" + "ppppzzzz" * 32
_NO_EXAMPLE = "No request is known to work: the handler has no `example`, or one that is too large or is not text."
_NEVER_LOADED = "The model loads at its first request, and its signature is described from then on."


class Described(NamedTuple):
    name: str
    version: str
    is_default: bool
    info: ModelInfo | None
    """None if it has never loaded."""
    is_only_embedder: bool
    """Whether TEI's clients find it without its name."""


@dataclass
class Operation:
    path: str
    summary: str
    body: Schema | None = None
    """None for a GET."""
    example: dict[str, Any] | None = None
    reply: Schema | None = None
    body_type: str = "application/json"
    reply_type: str = "application/json"
    lacks_example: str = _NO_EXAMPLE
    model: str = ""

    @property
    def method(self) -> str:
        return "get" if self.body is None else "post"


def operations_of(models: list[Described], has_torchserve_routes: bool) -> Iterator[Operation]:
    for model in models:
        info = model.info or ModelInfo()
        example = unpack_example(info.packed_example)
        if example and info.sessions:
            example["parameters"] = example.get("parameters", {}) | _ONE_CALL_SESSION
        found = list(_on_v2(model, info, example))
        if model.is_default and has_torchserve_routes:
            found += _without_tensors(model.name, info, example)
        if model.is_default and not info.sessions:
            found += _for_its_kind(model.name, info, example)
        if model.is_only_embedder:
            prefix = f"/tei/{model.name}"
            found += [replace(at, path=at.path.removeprefix(prefix)) for at in found if at.path.startswith(prefix)]
        for operation in found:
            yield replace(operation, model=model.name, lacks_example=_NO_EXAMPLE if model.info else _NEVER_LOADED)


def workflow_operation(name: str) -> Operation:
    path, note = f"/wfpredict/{name}", "The body goes to the workflow's first nodes as it is."
    return Operation(path, "Run the workflow, as TorchServe does", {}, body_type="*/*", lacks_example=note, model=name)


def _on_v2(model: Described, info: ModelInfo, example: dict[str, Any] | None) -> Iterator[Operation]:
    path = f"/v2/models/{model.name}"
    if not model.is_default:
        path += f"/versions/{quote(model.version, safe='')}"
    yield Operation(path, "The model's inputs and outputs")
    yield Operation(f"{path}/ready", "Whether the model is ready")
    yield Operation(f"{path}/infer", "Run the model", schemas.infer_request(info), example, schemas.infer_reply(info))
    if _generates(info):
        body = object_of({"text_input": STRING, "parameters": object_of(schemas.parameters(info))}, ["text_input"])
        sent = _fields(example, text_input="text")
        if example and sent:
            sent = {"text_input": sent["text_input"], "parameters": example.get("parameters", {}) | _few_tokens(info)}
        whole = Operation(f"{path}/generate", "Generate text", body, sent, object_of({"text_output": STRING}))
        yield whole
        yield replace(whole, path=f"{path}/generate_stream", reply=STRING, reply_type="text/event-stream")


def _without_tensors(name: str, info: ModelInfo, example: dict[str, Any] | None) -> Iterator[Operation]:
    path, summary = f"/predictions/{name}", "Run the model on plain values, as TorchServe does"
    if not info.inputs:
        yield Operation(path, summary, {}, body_type="*/*")
    if not info.inputs or info.sessions:  # on these routes a session is not named in the body
        return
    plain, rows = None, None
    if example:
        values = {at["name"]: np.array(at["data"], object).reshape(at["shape"]).tolist() for at in example["inputs"]}
        others = {"parameters": example["parameters"]} if "parameters" in example else {}
        plain = values | others
        if info.batched and all(isinstance(value, list) and value for value in values.values()):
            rows = {"instances": [{input: value[0] for input, value in values.items()}], **others}
    body, parameters = schemas.plain_inputs(info), {"parameters": object_of(schemas.parameters(info))}
    body["properties"] |= parameters
    yield Operation(path, summary, body, plain, schemas.plain_outputs(info))
    if info.batched:
        body = object_of({"instances": list_of(schemas.plain_inputs(info, True)), **parameters}, ["instances"])
        reply = object_of({"predictions": list_of({"type": "object"})}, ["predictions"])
        yield Operation(f"/v1/models/{name}:predict", "Run the model on rows, as KServe's V1 does", body, rows, reply)


def _for_its_kind(name: str, info: ModelInfo, example: dict[str, Any] | None) -> Iterator[Operation]:
    def named(path: str, summary: str, fields: dict[str, Schema], sent: dict[str, Any] | None) -> Operation:
        """The first field is required, as is the model's name."""
        body = object_of({"model": {"const": name}, **fields}, ["model", next(iter(fields))])
        return Operation(path, summary, {"title": name, **body}, sent and {"model": name, **sent})

    declared, tei = schemas.parameters(info, info.scheduling), f"/tei/{name}"
    fields: dict[str, Schema]
    if is_embedder(info):
        fields = {"input": _TEXTS, "encoding_format": {"enum": ["float", "base64"]}, **declared}
        yield named("/v1/embeddings", "Embed texts, as OpenAI does", fields, _fields(example, input="text"))
        body = object_of({"inputs": _TEXTS, **declared, "normalize": BOOLEAN | {"default": True}}, ["inputs"])
        sent = _fields(example, inputs="text")
        yield Operation(f"{tei}/embed", "Embed texts, as TEI does", body, sent, list_of(list_of(NUMBER)))
    if is_reranker(info) and next(at["shape"] for at in info.outputs if at["name"] == "score")[1:] in ([], [1]):
        fields = {"documents": list_of(STRING), "query": STRING, "top_n": INTEGER, "return_documents": BOOLEAN}
        sent = _fields(example, query="query", documents="document")
        if sent:
            sent["documents"] = [sent["documents"]]
        yield named("/rerank", "Rank documents, as Cohere does", fields | declared, sent)
    if is_embedder(info) or is_reranker(info):
        yield Operation(f"{tei}/info", "The model's kind and limits, as TEI gives them")
    if info.text and info.text["lists_tokens"]:
        body = object_of({"inputs": _TEXTS, "add_special_tokens": BOOLEAN, "prompt_name": STRING}, ["inputs"])
        yield Operation(f"{tei}/tokenize", "List the tokens of texts, as TEI does", body, {"inputs": "A lovely day."})
    if _generates(info):
        fields = schemas.parameters(info, [*info.scheduling, "prompt_format", "samples", "logprobs", "top_logprobs"])
        # These routes have OpenAI's defaults.
        fields = {key: {word: at[word] for word in at if word != "default"} for key, at in fields.items()}
        fields |= {"stream": BOOLEAN, "n": INTEGER}
        sent = _fields(example, prompt="text")
        summary = "Continue a text, as OpenAI does"
        yield named("/v1/completions", summary, {"prompt": _TEXTS, **fields}, sent and sent | _few_tokens(info))
        if info.text and info.text["has_chat_template"]:
            message = object_of({"role": STRING, "content": {"type": ["string", "array", "null"]}}, ["role"])
            sent = {"messages": [{"role": "user", "content": "Hello!"}], **_few_tokens(info)}
            yield named("/v1/chat/completions", "Chat, as OpenAI does", {"messages": list_of(message), **fields}, sent)
    if has_tensors(info, {"audio"}, {"text"}):
        has_times = has_tensors(info, set(), {"segment", "segment_times", "language", "duration"})
        formats = {"enum": [form for form in FORMATS if has_times or form not in TIMED_FORMATS]}
        fields = {"file": STRING | {"format": "binary"}, "response_format": formats, "stream": BOOLEAN, **declared}
        task = fields.pop("task", None)
        form = named("/v1/audio/transcriptions", "Transcribe speech, as OpenAI does", fields, {"file": _WAV})
        form.body_type = "multipart/form-data"
        yield form
        if task and "translate" in task.get("enum", ["translate"]):
            yield replace(form, path="/v1/audio/translations", summary="Translate speech into English")


def _generates(info: ModelInfo) -> bool:
    return has_tensors(info, {"text"}, {"text"}) and "max_tokens" in info.parameters


def _few_tokens(info: ModelInfo) -> dict[str, int]:
    return {"max_tokens": int(min(16, info.parameters["max_tokens"] or 16))}


def _fields(example: dict[str, Any] | None, **inputs: str) -> dict[str, Any] | None:
    """The example's parameters, and the first element of each of these inputs under the field's name."""
    firsts = {tensor["name"]: tensor["data"][0] for tensor in example["inputs"] if tensor["data"]} if example else {}
    if not example or firsts.keys() != set(inputs.values()):
        return None
    return {**{field: firsts[input] for field, input in inputs.items()}, **example.get("parameters", {})}
