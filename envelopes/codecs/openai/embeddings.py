"""The codec of OpenAI's `POST /v1/embeddings`."""

import base64
from functools import partial
from typing import Any

import numpy as np

from v2serve.envelopes.codecs import Codec, Encoder, Served
from v2serve.envelopes.codecs.json_fields import BadField, read_field, utf8
from v2serve.envelopes.codecs.json_writer import dumps, encode_data
from v2serve.envelopes.datatypes import cast, objects
from v2serve.envelopes.errors import show
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import Answer, Buffer, ModelInfo, Reply, Request, Tensor

from .common import MAX_INPUTS, has_tensors, notes_of, read_fields, refuse, refuse_unsupported

_NOT_FOR_THE_HANDLER = ("model", "input", "encoding_format", "user")
# Other servers' options that would change the vectors, each with the values at which it asks for nothing.
_UNLESS_DECLARED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("truncate_prompt_tokens", "truncation_direction", "pooling", "messages", "use_activation"), ()),
    **dict.fromkeys(("output_dtype", "embedding_type", "embed_dtype", "precision"), ("float", "float32")),
    "add_special_tokens": (True,),
    "late_chunking": (False,),
}
# Other servers' names for options that the ready-made handler has.
_OTHER_NAMES = {
    **dict.fromkeys(("input_type", "task", "task_type"), "prompt_name"),
    **dict.fromkeys(("output_dimension", "output_dimensionality", "truncate_dim"), "dimensions"),
    **dict.fromkeys(("normalized", "normalize_embeddings"), "normalize"),
    "instruction": "prompt",
    "truncation": "truncate",
}


def is_embedder(info: ModelInfo) -> bool:
    return has_tensors(info, {"text"}, {"embedding"})


def require_embedder(model: Served) -> None:
    if not is_embedder(model.info):
        needs = "input 'text' and output 'embedding'"
        raise BadField("model", f"model {model.name!r} is no embedding model: it needs {needs}")


def decode(body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    fields, info = read_fields(body, model, "input"), model.info
    require_embedder(model)
    encoding = fields.get("encoding_format") or "float"
    if encoding not in ("float", "base64"):
        raise BadField("encoding_format", f'expected "encoding_format" float or base64, got {show(encoding)}')
    options: dict[str, Any] = {key: fields[key] for key in ("dimensions", "normalize", "truncate") if key in fields}
    for key, value in options.items():
        if not isinstance(value, int) or abs(value) >= 1 << 63:
            expected = "a count" if key == "dimensions" else "a boolean"
            raise BadField(key, f'expected "{key}" as {expected}, got {show(value)}')
    options |= {key: read_field(fields, key, str) for key in ("prompt_name", "prompt") if key in fields}
    others = {key: value for key, value in fields.items() if key not in _NOT_FOR_THE_HANDLER}
    options |= {key: others.pop(key) for key in info.parameters if key in others}
    refuse_unsupported(others, _UNLESS_DECLARED)
    for key in sorted(others.keys() & _OTHER_NAMES.keys()):
        raise BadField(key, f'"{key}" is not supported: use "{_OTHER_NAMES[key]}"')
    texts = _texts(fields.get("input"))
    active_limits.get().check_strings(texts.data.size)
    request = Request({"text": texts}, None, options, {"embedding": {}})
    ignored = [key for key in others if key not in options]
    return request, partial(_encode, encoding, ignored)


def _encode(encoding: str, ignored: list[str], answer: Answer) -> Reply:
    vectors = np.ascontiguousarray(cast(answer.outputs[0].data, "FP32"))
    spell = encode_data if encoding == "float" else lambda vector: base64.b64encode(vector.tobytes()).decode()
    data = [{"object": "embedding", "index": index, "embedding": spell(vector)} for index, vector in enumerate(vectors)]
    tokens = answer.parameters.get("prompt_tokens", 0)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    document = {"object": "list", "data": data, "model": answer.model_name, "usage": usage}
    notes = notes_of(answer)
    if ignored:
        names = ",".join(filter(None, [notes.get("ignored_parameters"), *ignored]))
        notes["ignored_parameters"] = names.encode(errors="backslashreplace").decode()
    return Reply(200, dumps(document | notes))


def _texts(given: Any) -> Tensor:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not 0 < len(texts) <= MAX_INPUTS:
        raise BadField(
            "input", f'expected "input" as a string or a list of 1 to {MAX_INPUTS} strings, got {show(given)}'
        )
    if not all(isinstance(text, str) for text in texts):
        raise BadField(
            "input",
            'expected "input" as text: token ids from another tokenizer mean nothing to this model. '
            "LangChain's OpenAIEmbeddings sends them unless it is given check_embedding_ctx_length=False",
        )
    return Tensor("text", "BYTES", objects([utf8("input", text) for text in texts]))


CODEC = Codec(decode, refuse)
