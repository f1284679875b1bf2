"""The form in which a pipeline's stream gets its chunks: each is a binary V2 reply, after the length of its JSON."""

from dataclasses import replace
from typing import Any

from v2serve.envelopes.codecs import Codec, Encoder, Served
from v2serve.envelopes.messages import Answer, Buffer, Request, StreamEncoder

from .rest import CODEC, encode_reply

_LENGTH_BYTES = 8
_WANTS_BINARY = Request({}, None, {"binary_data_output": True})


class _BinaryChunks(StreamEncoder):
    def chunk(self, answer: Answer) -> bytes:
        reply = encode_reply(replace(answer, request=_WANTS_BINARY))
        return (reply.json_length or len(reply.body)).to_bytes(_LENGTH_BYTES, "little") + reply.body


def split_chunk(chunk: Buffer) -> tuple[memoryview, int]:
    """Returns the reply in a chunk, and where its JSON ends."""
    view = memoryview(chunk)
    return view[_LENGTH_BYTES:], int.from_bytes(view[:_LENGTH_BYTES], "little")


def _decode(body: Any, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    request, _ = CODEC.decode(body, headers, model)
    return request, _BinaryChunks()


STREAM_CODEC = Codec(_decode)
