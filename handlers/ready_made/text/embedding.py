"""The `embedding` handler: texts in, a vector for each out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from v2serve.envelopes.datatypes import Array
from v2serve.handlers import Batch, Param, Request, Response, Spec
from v2serve.handlers.ready_made.pretrained import require

from .sentence_handler import SentenceHandler

require("transformers", "transformers")


class EmbeddingHandler(SentenceHandler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    example = {"text": ["What a lovely day."]}

    def load(self) -> None:
        width = self._load_model()
        self._saved_dimensions = self.model.saved.general.get("truncate_dim")
        self.outputs = {"embedding": Spec("FP32", [-1, -1])}  # `dimensions` sets the second axis
        self.params = {
            "normalize": Param(self.model.normalizes, per_row=True),
            "dimensions": Param(min(self._saved_dimensions or width, width), per_row=True, minimum=1, maximum=width),
            **self.params,
        }

    def prepare(self, request: Request) -> Mapping[str, Any]:
        return self._prepare_rows(request, {"text": request["text"].tolist()})

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return dict(zip(("embedding", "tokens"), self._run_rows(batch), strict=True))

    def finish(self, request: Request, outputs: dict[str, Any]) -> Response:
        whole = outputs["embedding"].numpy()  # numpy's calls cost a fraction of torch's
        vectors = whole[:, : request.params["dimensions"]]
        if request.params["normalize"]:
            # A vector is normalised after a request's cut, but before the cut that the model was saved with.
            is_unchanged = request.parameters.get("normalize") is None and request.parameters.get("dimensions") is None
            vectors = vectors / _lengths(whole if self._saved_dimensions and is_unchanged else vectors)
        parameters = {"prompt_tokens": sum(outputs["tokens"].tolist())}
        return Response({"embedding": torch.from_numpy(vectors)}, parameters)


def _lengths(vectors: Array) -> Any:
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-12)[:, None]
