"""A bare gRPC client. tritonclient's and kserve's cannot share a process, so most tests use neither."""

import struct

import grpc

from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, TORCHSERVE_PACKAGE, TORCHSERVE_SERVICE, message_class


def message(body, compressed=False):
    return struct.pack(">BI", compressed, len(body)) + body


def call(server, method, timeout=60, **fields):
    request = message_class(f"{method}Request")(**fields)
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}", [("grpc.max_receive_message_length", -1)]) as channel:
        reply = channel.unary_unary(f"/{SERVICE_NAME}/{method}")(request.SerializeToString(), timeout)
    return message_class(f"{method}Response").FromString(reply)


def failure(server, method, **fields):
    try:
        reply = call(server, method, **fields)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError(f"it was answered: {reply}")


def call_torchserve(server, method, metadata=(), **fields):
    """Returns the text or bytes of each reply, and then the status if that is not OK."""
    request = message_class("PredictionsRequest", TORCHSERVE_PACKAGE)(**fields).SerializeToString()
    read, replies = message_class("PredictionResponse", TORCHSERVE_PACKAGE).FromString, []
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
        try:
            for reply in channel.unary_stream(f"/{TORCHSERVE_SERVICE}/{method}")(request, 60, metadata):
                replies.append(read(reply).prediction)
        except grpc.RpcError as error:
            replies.append(error.code().name)
    return replies
