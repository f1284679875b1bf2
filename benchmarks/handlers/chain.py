"""The chain of two models as a pipeline."""

from v2serve.handlers import Pipeline, Spec


class Chain(Pipeline):
    inputs = {"x": Spec("FP32", [-1, 256])}
    outputs = {"y": Spec("FP32", [-1, 256])}
    uses = ["first", "second"]

    async def run(self, request):
        first = await self.call("first", {"x": request["x"]})
        return await self.call("second", {"x": first["y"]})
