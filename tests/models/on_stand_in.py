"""The tests' affine handler on the stand-in for CUDA, in a real worker."""

from types import SimpleNamespace

from support.affine import Affine
from support.stand_in import StandIn


class OnStandIn(Affine):
    def initialize(self, context):
        self.cuda = StandIn().__enter__()
        super().initialize(
            SimpleNamespace(system_properties={"gpu_id": 0}, model_yaml_config=context.model_yaml_config)
        )

    def finish(self, request, outputs):
        return {"y": outputs["y"], "z": outputs["z"]}
