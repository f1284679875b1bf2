"""The client's side of REST, which commands such as `v2serve infer` use."""

from collections.abc import Iterable, Mapping
from typing import Any

from .codecs.json_writer import dumps
from .codecs.v2.rest import encode_tensor
from .datatypes import Array, objects
from .messages import JSON_LENGTH_HEADER, Tensor


def encode_request(
    inputs: Iterable[Tensor], parameters: Mapping[str, Any] | None = None, outputs: Iterable[str] = ()
) -> tuple[bytes, dict[str, str]]:
    """A body that asks for a binary reply, and its headers. Inputs are binary too, unless marked `from_json`."""
    tail: list[bytes] = []
    header = dumps(
        {
            "inputs": [encode_tensor(tensor, None if tensor.from_json else tail) for tensor in inputs],
            "parameters": {"binary_data_output": True, **(parameters or {})},
            "outputs": [{"name": name} for name in outputs],
        }
    )
    return b"".join([header, *tail]), {JSON_LENGTH_HEADER: str(len(header))}


def readable(tensor: Tensor) -> Array:
    """The tensor's data, with each BYTES element as `str` if it is UTF-8."""
    if tensor.datatype != "BYTES":
        return tensor.data
    return objects([_text_if_possible(element) for element in tensor.data.flat]).reshape(tensor.shape)


def _text_if_possible(element: bytes) -> str | bytes:
    try:
        return element.decode()
    except UnicodeDecodeError:
        return element
