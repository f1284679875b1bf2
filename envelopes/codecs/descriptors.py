"""The protocol's protobuf classes, in a private pool: kserve and tritonclient claim the same names in the default."""

from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE_NAME = "inference.GRPCInferenceService"
TORCHSERVE_PACKAGE = "org.pytorch.serve.grpc.inference"
TORCHSERVE_SERVICE = f"{TORCHSERVE_PACKAGE}.InferenceAPIsService"

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "inference.desc").read_bytes()).file:
    POOL.AddSerializedFile(_file.SerializeToString())


@cache
def message_class(name: str, package: str = "inference") -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"{package}.{name}"))
