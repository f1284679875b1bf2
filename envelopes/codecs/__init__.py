"""One module for each wire format, and the table by which a request names its own."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import Answer, Reply, Request

# Each is imported at its first use: REST needs no protobuf package.
CODEC_MODULES = {"rest": "rest", "grpc": "protobuf", "embeddings": "openai"}


@dataclass(slots=True)
class Served:
    """What a codec may know of the model."""

    name: str
    version: str | None
    describe: Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Codec:
    decode: Callable[[Any, dict[str, str], Served], tuple[Request, Callable[[Answer], Reply]]]
    """From a body and its headers: the request, and the encoder that answers in the form it was asked in."""
    refuse: Callable[[V2Error], Reply] = Reply.of_error


@cache
def codec_named(name: str) -> Codec:
    codec: Codec = importlib.import_module(f"{__name__}.{CODEC_MODULES[name]}").CODEC
    return codec
