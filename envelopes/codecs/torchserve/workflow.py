"""The codec of `/wfpredict`: the graph's pipeline gets the body as it came, and gives a body."""

from v2serve.envelopes.codecs import Codec, Encoder, Served
from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.messages import Answer, Buffer, Reply, Request, Tensor

from .errors import refuse


def _decode(body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    return Request({"body": Tensor("body", "BYTES", objects([bytes(body)]))}), _encode


def _encode(answer: Answer) -> Reply:
    """TorchServe calls every result JSON, whatever it holds."""
    return Reply(200, answer.outputs[0].data[0], head=("", {"content-type": "application/json"}))


CODEC = Codec(_decode, refuse)
