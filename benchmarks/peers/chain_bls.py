"""The chain in Triton's scripting (BLS). All of a batch's requests are open at once, so that the models can batch."""

import asyncio

import triton_python_backend_utils as utils


async def answer(request):
    tensor = utils.get_input_tensor_by_name(request, "x")
    for model in ("first", "second"):
        call = utils.InferenceRequest(model_name=model, requested_output_names=["y"], inputs=[tensor])
        result = utils.get_output_tensor_by_name(await call.async_exec(), "y")
        tensor = utils.Tensor("x", result.as_numpy())
    return utils.InferenceResponse([result])


class TritonPythonModel:
    async def execute(self, requests):
        return await asyncio.gather(*map(answer, requests))
