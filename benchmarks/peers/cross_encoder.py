"""sentence-transformers' CrossEncoder as a model of Triton's Python backend."""

import json

import numpy as np
import triton_python_backend_utils as utils
from sentence_transformers import CrossEncoder


class TritonPythonModel:
    def initialize(self, arguments):
        self.model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")

    def execute(self, requests):
        inputs = [utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        pairs = [(query.decode(), document.decode()) for query, document in np.concatenate(inputs)]
        # `predict` sorts the pairs by length, so a small size spares padding. A parameter lets one server try several.
        scores = self.model.predict(pairs, batch_size=json.loads(requests[0].parameters())["batch_size"])
        each = np.split(scores[:, None], np.cumsum([len(rows) for rows in inputs])[:-1])
        return [utils.InferenceResponse([utils.Tensor("y", rows)]) for rows in each]
