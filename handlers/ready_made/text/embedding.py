"""The `embedding` handler: texts in, a vector for each out. A model with a tower for images takes those too."""

import importlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from v2serve.handlers import Batch, InvalidRequest, Ragged, Request, Response, Spec
from v2serve.handlers.ready_made import vectors
from v2serve.handlers.ready_made.pretrained import require

from .sentence_handler import SentenceHandler

require("transformers", "transformers")

_INPUTS = {"text": Spec("BYTES", [-1], encoding="utf-8"), "image": Spec("BYTES", [-1], encoding="base64")}


class EmbeddingHandler(SentenceHandler):
    example = {"text": ["What a lovely day."]}

    def load(self) -> None:
        encoder = self._load_encoder()
        self.inputs = {name: _INPUTS[name] for name in encoder.modalities}
        if len(self.inputs) > 1:
            self.inputs = {
                name: replace(spec, optional=True, any_name=name == "text") for name, spec in _INPUTS.items()
            }
        elif "image" in self.inputs:
            self.example = {"image": [importlib.import_module("v2serve.handlers.ready_made.pictures").grey_png()]}
        if encoder.is_multi_vector:
            self.outputs = {
                "token_embeddings": Spec("FP32", [-1, -1, encoder.width]),
                "token_embeddings_lengths": Spec("INT64", [-1]),
            }
            self.params = encoder.params
        else:
            self.outputs = vectors.OUTPUTS
            shaping = vectors.vector_params(encoder.width, encoder.normalizes, encoder.saved_dimensions)
            self.params = {**shaping, **encoder.params}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        if len(request.inputs) != 1:
            raise InvalidRequest(f"expected one of the inputs {list(self.inputs)}, got {list(request.inputs)}")
        if "image" in request.inputs:
            return self.encoder.prepare_images(request)
        return self.encoder.prepare_texts(request, {"text": request["text"].tolist()})

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return dict(zip(("embedding", "tokens"), self.encoder.run(batch), strict=True))

    def finish(self, request: Request, outputs: dict[str, Any]) -> Response:
        parameters = {"prompt_tokens": sum(outputs["tokens"].tolist())}
        if self.encoder.is_multi_vector:
            return Response({"token_embeddings": Ragged(list(outputs["embedding"]))}, parameters)
        shaped = vectors.shape_vectors(request, outputs["embedding"], self.encoder.saved_dimensions)
        return Response({"embedding": shaped}, parameters)
