"""Run as a script with a server's gRPC address: tritonclient.grpc cannot be imported beside kserve."""

import asyncio
import sys

import numpy as np
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from v2serve.envelopes.codecs.descriptors import POOL
from v2serve.server import app  # noqa: F401 - the whole server imports beside it


def compare(ours, theirs):
    for field in ours.fields:
        if field.full_name == "inference.ModelMetadataResponse.properties":  # The specification's, which Triton lacks.
            assert field.number not in theirs.fields_by_number
            continue
        other = theirs.fields_by_name[field.name]
        assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated), (
            field.full_name
        )
        if field.message_type:
            compare(field.message_type, other.message_type)


for method in POOL.FindServiceByName("inference.GRPCInferenceService").methods:
    theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name[method.name]
    compare(method.input_type, theirs.input_type)
    compare(method.output_type, theirs.output_type)

numbers, texts = np.float16([[1.5, np.inf]]), np.array([[b"\xff", "猫".encode()]], object)
inputs = [
    triton.InferInput("in_FP16", [1, 2], "FP16").set_data_from_numpy(numbers),
    triton.InferInput("in_BYTES", [1, 2], "BYTES").set_data_from_numpy(texts),
]


def check(result):
    assert result.get_response().id == "7"
    np.testing.assert_array_equal(result.as_numpy("out_FP16"), numbers)
    assert result.as_numpy("out_BYTES").tolist() == texts.tolist()


with triton.InferenceServerClient(sys.argv[1]) as client:
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("echo", "1")
    assert client.get_server_metadata().name == "v2serve"
    assert [(spec.name, list(spec.shape)) for spec in client.get_model_metadata("words").inputs] == [("text", [-1])]
    assert "echo" in [model.name for model in client.get_model_repository_index().models]
    check(client.infer("echo", inputs, request_id="7"))
    check(client.infer("echo", inputs, "1.0", request_id="7", compression_algorithm="gzip"))
    try:
        client.infer("words", inputs)
        sys.exit("unknown inputs were accepted")
    except InferenceServerException as error:
        assert error.status() == "StatusCode.INVALID_ARGUMENT" and "in_FP16" in error.message()


async def with_asyncio():
    async with triton_aio.InferenceServerClient(sys.argv[1]) as client:
        assert await client.is_server_ready()
        for result in await asyncio.gather(*(client.infer("echo", inputs, request_id="7") for _ in range(8))):
            check(result)


asyncio.run(with_asyncio())
