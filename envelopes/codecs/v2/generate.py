"""The codec of V2's `generate` and `generate_stream`: flat JSON, in which each key is an input or a parameter."""

import json
from typing import Any

from v2serve.envelopes.codecs import Codec, Encoder, Served
from v2serve.envelopes.codecs.json_fields import parse_fields, read_field, utf8
from v2serve.envelopes.codecs.json_writer import as_event, dumps
from v2serve.envelopes.codecs.torchserve.plain import as_plain, input_from, text_output, text_role, with_parameters
from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.envelopes.messages import Answer, Buffer, Reply, Request, StreamEncoder, Tensor

_DETAIL_OUTPUTS = ("tokens", "tokens_lengths", "logprobs", "logprobs_lengths")


class _Events(StreamEncoder):
    def __init__(self, with_details: bool) -> None:
        self._with_details = with_details

    def chunk(self, answer: Answer) -> bytes:
        return as_event(_encode(answer, self._with_details, is_chunk=True))


def _read(body: Buffer, model: Served) -> tuple[Request, bool]:
    fields = parse_fields(body, '"text_input"')
    nested = read_field(fields, "parameters", dict, {})
    for name, value in nested.items():
        if name in fields and fields[name] != value:
            raise InvalidRequest(f'{show(name)} has one value at the top level, and another in "parameters"')
    request_id = read_field(fields, "id", str)
    given = {name: value for name, value in (fields | nested).items() if name not in ("id", "parameters", "stream")}
    specs = {spec["name"]: spec for spec in model.info.inputs}
    text_input = text_role(model.info.inputs, "text_input") if specs else "text_input"
    if "text_input" in given and text_input is None:
        raise InvalidRequest(f'model {model.name!r} has no one input for "text_input": it takes {list(specs)}')
    if text_input and "text_input" in given:
        if text_input != "text_input" and text_input in given:
            raise InvalidRequest(f'expected either "text_input" or "{text_input}", got both')
        given[text_input] = given.pop("text_input")
    names = [name for name in given if name in specs or name == text_input]
    if not names:
        raise InvalidRequest(f'expected "text_input", or the inputs {list(specs)} by name, got {show(list(given))}')
    inputs = {name: input_from(name, given.pop(name), specs.get(name)) for name in names}
    has_details = "logprobs" in model.info.parameters and read_field(given, "details", bool) is not None
    with_details = has_details and given.pop("details")
    if with_details:
        given["logprobs"] = True
    if request_id:
        utf8("id", request_id)
    return Request(inputs, request_id, given), with_details


def _encode(answer: Answer, with_details: bool, is_chunk: bool) -> bytes:
    document: dict[str, Any] = {"model_name": answer.model_name, "model_version": answer.model_version}
    if answer.request.id is not None:
        document["id"] = answer.request.id
    outputs = {tensor.name: tensor for tensor in answer.outputs}
    values = {name: _plain(outputs[name]) for name in outputs if not (with_details and name in _DETAIL_OUTPUTS)}
    text = text_output(answer, "text_output")
    if text:
        document["text_output"] = values[text]
    if with_details:
        each = [_details(outputs, row, is_chunk) for row in range(len(outputs["tokens"].data))]
        document["details"] = each[0] if len(each) == 1 else each
    return dumps(with_parameters(values | document, answer))


def _plain(tensor: Tensor) -> Any:
    return as_plain(tensor.data.reshape(()) if tensor.data.size == 1 else tensor.data)


def read_tokens(outputs: dict[str, Tensor], row: int) -> list[dict[str, Any]]:
    """A row's tokens as the `generation` handler describes them, each with its `logprob`."""
    described = outputs["tokens"].data[row, : outputs["tokens_lengths"].data[row]]
    logprobs = outputs["logprobs"].data[row].tolist()
    return [json.loads(token) | {"logprob": logprob} for token, logprob in zip(described, logprobs, strict=False)]


def _details(outputs: dict[str, Tensor], row: int, is_chunk: bool) -> dict[str, Any]:
    tokens = read_tokens(outputs, row)
    shown = [{key: token[key] for key in ("id", "text", "logprob", "special")} for token in tokens]
    reason = tokens[-1].get("ends") if tokens else None
    if is_chunk and len(shown) == 1:
        return {"finish_reason": reason, "token": shown[0]}
    return {"finish_reason": reason, "logprobs": shown}


def _decode(body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    request, with_details = _read(body, model)
    return request, lambda answer: Reply(200, _encode(answer, with_details, is_chunk=False))


def _decode_streamed(body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, _Events]:
    request, with_details = _read(body, model)
    return request, _Events(with_details)


CODEC, STREAM_CODEC = Codec(_decode), Codec(_decode_streamed)
