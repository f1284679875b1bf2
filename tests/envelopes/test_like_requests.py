"""Like requests are decoded, checked and encoded as one. Each gets the bytes that it would get one at a time."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.torchserve_worker import Loaded
from v2serve.envelopes.codecs.descriptors import message_class
from v2serve.handlers import Handler, Spec


class Plain(Handler):
    inputs = {"x": Spec("FP32", [-1, 2])}
    outputs = {"y": Spec("FP32", [-1, 2]), "top": Spec("INT8", [-1])}

    def forward(self, batch):
        return {"y": (1 / batch["x"]).double(), "top": batch["x"].amax(1).to(torch.int64)}


class OneAtATime(Plain):
    def prepare(self, request):
        return {"x": request["x"]}

    def finish(self, request, outputs):
        return outputs


def encode(protocol, request_id, values, outputs):
    array = np.array(values, np.float32).reshape(-1, 2)
    tensor = {"name": "x", "datatype": "FP32", "shape": list(array.shape)}
    if protocol == "grpc":
        wanted = [{"name": name} for name in outputs]
        fields = {"id": request_id, "inputs": [tensor], "outputs": wanted, "raw_input_contents": [array.tobytes()]}
        return message_class("ModelInferRequest")(**fields).SerializeToString(), {"v2serve-protocol": "grpc"}
    document = {} if request_id is None else {"id": request_id}
    document["outputs"] = [{"name": name, "parameters": parameters} for name, parameters in outputs.items()]
    if protocol == "json":
        return json.dumps({**document, "inputs": [{**tensor, "data": values}]}).encode(), {}
    tensor["parameters"] = {"binary_data_size": array.nbytes}
    head = json.dumps({**document, "inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return head + array.tobytes(), {"Inference-Header-Content-Length": str(len(head))}


# 0 gives an infinity, and 300 does not fit the output's datatype.
VALUES = st.sampled_from([2, 2, 4]).flatmap(lambda n: st.lists(st.sampled_from([0, 1, 3, 300]), min_size=n, max_size=n))
OUTPUTS = [{}, {"top": {}, "y": {}}, {"y": {"binary_data": False}, "top": {}}, {"y": {"classification": 1}}]


@pytest.mark.parametrize("protocol", ["json", "binary", "grpc"])
@settings(max_examples=40)
@given(st.lists(st.tuples(st.none() | st.text(max_size=3), VALUES), min_size=2, max_size=8), st.sampled_from(OUTPUTS))
def test_each_reply_is_that_of_the_general_path(protocol, requests, outputs):
    bodies, headers = zip(*(encode(protocol, *request, outputs) for request in requests), strict=True)
    fast, general = Loaded(Plain), Loaded(OneAtATime)
    expected = [general(body, headers=[header])[0] for body, header in zip(bodies, headers, strict=True)]
    for _ in range(2):
        replies = fast(*bodies, headers=headers)
        assert [(reply.status, reply.body) for reply in replies] == [(reply.status, reply.body) for reply in expected]
