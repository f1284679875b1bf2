"""The requests of each workload, in each protocol, and the reading of the replies."""

import json
from dataclasses import dataclass

import numpy as np

from devtools.made_up import texts
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, message_class
from v2serve.envelopes.codecs.v2 import rest
from v2serve.envelopes.codecs.v2.raw import encode_raw
from v2serve.envelopes.outputs import to_tensor

WORKLOADS = ("mlp", "image", "embed")
PROTOCOLS = ("json", "binary", "grpc")
REST_PATH = "/v2/models/model/infer"
GRPC_PATH = f"/{SERVICE_NAME}/ModelInfer"
SHAPES = {"mlp": (1, 256), "image": (1, 3, 224, 224)}


def rows(workload: str) -> list[np.ndarray]:
    """Returns the one-row input of each different request."""
    if workload == "embed":
        return [np.array([[text]], object) for text in texts()]
    return [np.random.default_rng(0).random(SHAPES[workload], np.float32)]


@dataclass(frozen=True)
class Message:
    body: bytes
    headers: dict[str, str]


def encode(row: np.ndarray, protocol: str, name: str = "x") -> Message:
    tensor = to_tensor(name, row)
    entry = {"name": name, "datatype": tensor.datatype, "shape": list(row.shape)}
    if protocol == "json":
        body = json.dumps({"inputs": [{**entry, "data": row.reshape(-1).tolist()}]}).encode()
        return Message(body, {"Content-Type": "application/json"})
    if protocol == "binary":
        body, headers = encode_request([tensor])
        return Message(body, {**headers, "Content-Type": "application/octet-stream"})
    request = message_class("ModelInferRequest")(
        model_name="model", inputs=[entry], raw_input_contents=[encode_raw(tensor.data)]
    )
    return Message(request.SerializeToString(), {})


def decode(body: bytes, protocol: str, json_length: str | None = None) -> np.ndarray:
    """Returns the reply's only output, flattened."""
    if protocol != "grpc":
        (tensor,) = rest.decode_reply(body, json_length)[0].values()
        return tensor.data.reshape(-1)
    reply = message_class("ModelInferResponse").FromString(body)
    if reply.raw_output_contents:
        return np.frombuffer(reply.raw_output_contents[0], np.float32)
    return np.array(reply.outputs[0].contents.fp32_contents)
