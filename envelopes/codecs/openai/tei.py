"""The codecs of text-embeddings-inference's (TEI's) `/embed` and `/tokenize`."""

from functools import partial
from typing import Any, NoReturn

import numpy as np

from v2serve.envelopes.codecs import Codec, Encoder, Served
from v2serve.envelopes.codecs.json_fields import BadField, parse_fields, read_field, utf8, without_nulls
from v2serve.envelopes.codecs.json_writer import dumps, encode_data
from v2serve.envelopes.datatypes import cast, objects
from v2serve.envelopes.errors import show
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import Answer, Answered, Buffer, Reply, Request, Tensor

from .common import MAX_INPUTS, check_model_name, refuse_unsupported
from .embeddings import require_embedder
from .rerank import IS_EMPTY, refuse_as_tei

# A handler that lacks one of these options can still be sent these values, which are TEI's defaults.
_UNLESS_DECLARED: dict[str, tuple[Any, ...]] = {"truncate": (True,), "truncation_direction": ("right",)}


def _decode_embed(body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    texts, fields = _read(body, model)
    require_embedder(model)
    declared = model.info.parameters
    normalizes = read_field(fields, "normalize", bool, True)  # whatever the model was saved with
    fields["normalize"] = normalizes
    if "truncation_direction" in fields:  # TEI's are capitalised
        fields["truncation_direction"] = read_field(fields, "truncation_direction", str).lower()
    others = {name: value for name, value in fields.items() if name not in (*declared, "normalize")}
    refuse_unsupported(others, dict.fromkeys(others, ()) | _UNLESS_DECLARED)
    parameters = {name: value for name, value in fields.items() if name in declared}
    request = Request({"text": Tensor("text", "BYTES", objects(texts))}, None, parameters, {"embedding": {}})
    return request, partial(_encode, normalizes and "normalize" not in declared)


def _encode(must_normalize: bool, answer: Answer) -> Reply:
    vectors = cast(answer.outputs[0].data, "FP32")
    if must_normalize:
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    headers = {"content-type": "application/json"}
    if "prompt_tokens" in answer.parameters:
        headers["x-compute-tokens"] = str(int(answer.parameters["prompt_tokens"]))
    if answer.parameters.get("truncated"):  # a bare list has no place to say so
        headers["x-truncated"] = "true"
    return Reply(200, dumps(list(map(encode_data, np.ascontiguousarray(vectors)))), head=("", headers))


def _answer_tokenize(body: Buffer, headers: dict[str, str], model: Served) -> NoReturn:
    texts, fields = _read(body, model)
    if model.tokenize is None:
        raise BadField("model", f"model {model.name!r} is no ready-made embedding model or reranker with a tokenizer")
    refuse_unsupported(fields, dict.fromkeys(fields.keys() - {"add_special_tokens", "prompt_name"}, ()))
    specials, prompt_name = read_field(fields, "add_special_tokens", bool, True), read_field(fields, "prompt_name", str)
    raise Answered(Reply(200, dumps(model.tokenize([text.decode() for text in texts], specials, prompt_name))))


def _read(body: Buffer, model: Served) -> tuple[list[bytes], dict[str, Any]]:
    """Returns the texts, and the other fields."""
    fields = without_nulls(parse_fields(body, '"inputs"'))
    if "model" in fields:
        check_model_name(fields, model)
        del fields["model"]
    if fields.get("parameters") == {}:  # huggingface_hub's client may send this
        del fields["parameters"]
    given = fields.pop("inputs", None)
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not 0 < len(texts) <= MAX_INPUTS:
        got = f"got {len(texts) if isinstance(texts, list) else show(given)}"
        expected = f'expected "inputs" as a string or a list of 1 to {MAX_INPUTS} strings'
        raise BadField("inputs", f"{expected}, {IS_EMPTY if texts == [] else got}")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise BadField("inputs", f"inputs[{index}]: expected text, got {show(text)}: token ids are not supported")
    active_limits.get().check_strings(len(texts))
    return [utf8("inputs", text) for text in texts], fields


EMBED_CODEC, TOKENIZE_CODEC = Codec(_decode_embed, refuse_as_tei), Codec(_answer_tokenize, refuse_as_tei)
