"""What a request may ask of an embedding, whether of a text or of an image: fewer dimensions, and unit length."""

from typing import Any

import numpy as np
import torch

from v2serve.envelopes.datatypes import Array
from v2serve.handlers import Param, Request, Spec

OUTPUTS = {"embedding": Spec("FP32", [-1, -1])}  # `dimensions` sets the second axis


def vector_params(width: int, normalizes: bool = False, saved_dimensions: int | None = None) -> dict[str, Param]:
    return {
        "normalize": Param(normalizes, per_row=True),
        "dimensions": Param(min(saved_dimensions or width, width), per_row=True, minimum=1, maximum=width),
    }


def shape_vectors(request: Request, embeddings: torch.Tensor, saved_dimensions: int | None = None) -> torch.Tensor:
    whole = embeddings.numpy()  # numpy's calls cost a fraction of torch's
    vectors = whole[:, : request.params["dimensions"]]
    if request.params["normalize"]:
        # A vector is normalised after a request's cut, but before the cut that the model was saved with.
        is_unchanged = request.parameters.get("normalize") is None and request.parameters.get("dimensions") is None
        vectors = vectors / _lengths(whole if saved_dimensions and is_unchanged else vectors)
    return torch.from_numpy(vectors)


def _lengths(vectors: Array) -> Any:
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-12)[:, None]
