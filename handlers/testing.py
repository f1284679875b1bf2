"""Runs a handler in this process, through the real envelope and batching, with no server."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike
from types import SimpleNamespace
from typing import Any

import numpy as np

from v2serve.envelopes import KServeV2Envelope, Response, V2Error
from v2serve.envelopes.client import encode_request, readable
from v2serve.envelopes.codecs.rest import decode_reply
from v2serve.envelopes.errors import Kind
from v2serve.envelopes.messages import Reply
from v2serve.envelopes.outputs import to_tensor

from .handler import Handler

__all__ = ["Harness"]


class Harness:
    """Loads a handler as a server would. `settings` is the model's YAML, as a dict."""

    def __init__(
        self,
        handler: type[Handler] | Handler,
        model_dir: str | PathLike[str] = ".",
        settings: Mapping[str, Any] | None = None,
        gpu_id: int | None = None,
    ) -> None:
        self.handler = handler() if isinstance(handler, type) else handler
        self.forwards: list[int] = []
        """The rows in each forward of the last call."""
        self._context = SimpleNamespace(
            model_name=type(self.handler).__name__.lower(),
            system_properties={"model_dir": model_dir, "gpu_id": gpu_id},
            model_yaml_config=settings,
        )
        self.handler.initialize(self._context)
        self._envelope = KServeV2Envelope(self.handler.handle, max_response_bytes=1 << 62)

    def infer(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = ()
    ) -> dict[str, np.ndarray[Any, Any]]:
        """One request's outputs. Raises the V2Error that a client would get."""
        (result,) = self.infer_batch([{"inputs": inputs, "parameters": parameters, "outputs": outputs}])
        if isinstance(result, V2Error):
            raise result
        return dict(result.outputs)

    def infer_batch(self, requests: Sequence[Mapping[str, Any]]) -> list[Response | V2Error]:
        """Several requests in one window, each a dict of `infer`'s arguments. Errors are returned in their place."""
        encoded = [
            encode_request(
                [to_tensor(name, value) for name, value in request["inputs"].items()],
                request.get("parameters"),
                request.get("outputs", ()),
            )
            for request in requests
        ]
        replies, stats = self._envelope.answer([body for body, _ in encoded], [h for _, h in encoded], self._context)
        self.forwards = [rows for _, rows, _, _ in stats.forwards]
        return [_read(reply) for reply in replies]


def _read(reply: Reply) -> Response | V2Error:
    if reply.status != 200:
        return V2Error(Kind.from_http(reply.status), json.loads(reply.body)["error"])
    tensors, parameters = decode_reply(reply.body, reply.json_length)
    return Response({name: readable(tensor) for name, tensor in tensors.items()}, parameters)
