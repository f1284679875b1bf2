import importlib
import json

import numpy as np
import triton_python_backend_utils as utils


class TritonPythonModel:
    def initialize(self, arguments):
        plain = json.loads(arguments["model_config"])["parameters"]["plain"]["string_value"]
        if plain:
            self.run = importlib.import_module("plain_models").Plain(*json.loads(plain))
        else:
            self.run = importlib.import_module("models").load()

    def execute(self, requests):
        inputs = [utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        result = self.run(inputs[0] if len(inputs) == 1 else np.concatenate(inputs))
        replies, start = [], 0
        for rows in inputs:
            end = start + len(rows)
            replies.append(utils.InferenceResponse([utils.Tensor("y", result[start:end])]))
            start = end
        return replies
