"""One module for each wire format, and the table that finds a codec by its name."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import Answer, ModelInfo, Reply, ReplyTemplate, Request, TensorMetadata
from v2serve.envelopes.text_model import Tokenize

Encoder = Callable[[Answer], Reply]

# A codec is imported at its first use, so that REST needs no protobuf package.
CODECS = {
    "rest": ("v2.rest", "CODEC"),
    "rest_stream": ("v2.rest", "STREAM_CODEC"),
    "call_stream": ("v2.calls", "STREAM_CODEC"),
    "grpc": ("v2.protobuf", "CODEC"),
    "grpc_stream": ("v2.protobuf", "STREAM_CODEC"),
    "generate": ("v2.generate", "CODEC"),
    "generate_stream": ("v2.generate", "STREAM_CODEC"),
    "predictions": ("torchserve.predictions", "CODEC"),
    "predictions_body": ("torchserve.predictions", "BODY_CODEC"),
    "torchserve_grpc": ("torchserve.predictions", "GRPC_CODEC"),
    "torchserve_grpc_stream": ("torchserve.predictions", "GRPC_STREAM_CODEC"),
    "describe": ("torchserve.predictions", "DESCRIBE_CODEC"),
    "workflow": ("torchserve.workflow", "CODEC"),
    "v1": ("torchserve.kserve_v1", "CODEC"),
    "v1_b64": ("torchserve.kserve_v1", "B64_CODEC"),
    "embeddings": ("openai.embeddings", "CODEC"),
    "completions": ("openai.text", "COMPLETIONS_CODEC"),
    "chat": ("openai.text", "CHAT_CODEC"),
    "transcriptions": ("openai.audio", "TRANSCRIPTIONS_CODEC"),
    "translations": ("openai.audio", "TRANSLATIONS_CODEC"),
    "rerank": ("openai.rerank", "CODEC"),
    "embed": ("openai.tei", "EMBED_CODEC"),
    "tokenize": ("openai.tei", "TOKENIZE_CODEC"),
}


@dataclass(slots=True)
class Served:
    """What a codec may know of the model."""

    name: str
    version: str | None
    info: ModelInfo
    folder: str | None = None
    tokenize: Tokenize | None = None


@dataclass(frozen=True)
class Codec:
    decode: Callable[[Any, dict[str, str], Served], tuple[Request, Encoder]]
    """Turns a body and its headers into a request, and the encoder of its reply."""
    refuse: Callable[[V2Error], Reply] = Reply.of_error
    make_template: Callable[[Answer, Encoder], ReplyTemplate | None] | None = None
    """Makes a quicker way to write replies like this one, whose outputs are all numeric."""


def needed_inputs(info: ModelInfo) -> list[TensorMetadata]:
    """The inputs that a request must have. If all are optional, as an image's forms are, the first one counts."""
    return [spec for spec in info.inputs if spec["name"] not in info.optional] or info.inputs[:1]


@cache
def codec_named(name: str) -> Codec:
    module, attribute = CODECS[name]
    codec: Codec = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return codec
