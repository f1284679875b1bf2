"""gRPC's server reflection. v1 and v1alpha differ only in their package's name."""

import asyncio
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from v2serve.envelopes.codecs.descriptors import POOL
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.server.transport.grpc_calls import Call, Method

from .grpc import parse

_SERVICES = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")


def reflection_methods(paths: Iterable[str]) -> dict[str, Method]:
    """`paths` are those of all the other methods."""
    services = frozenset({path.split("/")[1] for path in paths} | set(_SERVICES))
    return {f"/{service}/ServerReflectionInfo": partial(_reflect, services) for service in _SERVICES}


async def _reflect(services: frozenset[str], call: Call) -> None:
    while (message := await call.receive(call.limits.small_message_bytes)) is not None:
        if call.connection.unsent > 1 << 20:
            raise V2Error(Kind.TOO_LARGE, "the client asks on, but does not read the answers")
        request = parse(reflection_pb2.ServerReflectionRequest, message)
        for reply in _servicer(services).ServerReflectionInfo([request], None):
            call.send(reply.SerializeToString())
        await asyncio.sleep(0)  # many may have come in one read


class _Symbols:
    """Wraps the descriptor pool, so that a method is found by its name too."""

    def __getattr__(self, name: str) -> Any:
        return getattr(POOL, name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        try:
            return POOL.FindFileContainingSymbol(symbol)
        except KeyError:
            service, _, method = symbol.rpartition(".")
            return POOL.FindServiceByName(service).methods_by_name[method].containing_service.file


@cache
def _servicer(services: frozenset[str]) -> Any:
    from grpc_reflection.v1alpha.reflection import ReflectionServicer  # it imports all of grpcio

    for module in (health_pb2, reflection_pb2):
        POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    v1 = FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    v1.name, v1.package = "grpc/reflection/v1/reflection.proto", "grpc.reflection.v1"
    v1.ClearField("options")
    for field in (field for message in v1.message_type for field in message.field if field.type_name):
        field.type_name = field.type_name.replace("v1alpha", "v1")
    for method in v1.service[0].method:
        method.input_type = method.input_type.replace("v1alpha", "v1")
        method.output_type = method.output_type.replace("v1alpha", "v1")
    POOL.AddSerializedFile(v1.SerializeToString())
    return ReflectionServicer(services, _Symbols())
