"""The form in which a pipeline's stream gets its chunks: each is a binary V2 reply, after the length of its JSON."""

from dataclasses import replace
from typing import Any

from v2serve.envelopes.codecs import Codec, Encoder, Served
from v2serve.envelopes.messages import Answer, Buffer, ModelInfo, Parameters, Request, StreamEncoder

from .rest import CODEC, encode_reply

STREAM_CODEC_NAME = "call_stream"
LAST_PARAMETER = "joins_last"
"""A chunk names its model's `joins_last` in this parameter, so that a pipeline joins chunks as the model would."""
_LENGTH_BYTES = 8
_WANTS_BINARY = Request({}, None, {"binary_data_output": True})


class _BinaryChunks(StreamEncoder):
    def __init__(self, info: ModelInfo) -> None:
        self._notes = chunk_notes(info)

    def chunk(self, answer: Answer) -> bytes:
        reply = encode_reply(replace(answer, request=_WANTS_BINARY, parameters=answer.parameters | self._notes))
        return (reply.json_length or len(reply.body)).to_bytes(_LENGTH_BYTES, "little") + reply.body


def chunk_notes(info: ModelInfo) -> Parameters:
    return {LAST_PARAMETER: info.joins_last} if info.joins_last else {}


def split_chunk(chunk: Buffer) -> tuple[memoryview, int]:
    """Returns the reply in a chunk, and where its JSON ends."""
    view = memoryview(chunk)
    return view[_LENGTH_BYTES:], int.from_bytes(view[:_LENGTH_BYTES], "little")


def _decode(body: Any, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    request, _ = CODEC.decode(body, headers, model)
    return request, _BinaryChunks(model.info)


STREAM_CODEC = Codec(_decode)
