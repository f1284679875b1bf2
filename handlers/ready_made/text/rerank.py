"""The `rerank` handler: a cross-encoder's score for a query with each document."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from v2serve.handlers import Batch, Param, Request, Response, Spec
from v2serve.handlers.ready_made.activations import fix_activations
from v2serve.handlers.ready_made.pretrained import require
from v2serve.runtime.truncation import note_cuts

from .sentence_handler import SentenceHandler
from .special_tokens import read_columns
from .token_lists import first_tokens

require("transformers", "transformers")


class RerankHandler(SentenceHandler):
    inputs = {name: Spec("BYTES", [-1], encoding="utf-8") for name in ("query", "document")}
    example = {"query": ["Where is Oslo?"], "document": ["Cats sleep all day.", "Oslo is the capital of Norway."]}

    def load(self) -> None:
        encoder = self._load_encoder(is_cross=True)
        fix_activations(encoder.activation)
        self.outputs = {"score": Spec("FP32", [-1] if encoder.width == 1 else [-1, encoder.width])}
        self.params = {"raw_scores": Param(False, per_row=True), **encoder.params}
        if encoder.tokenizer:
            self.params["max_tokens_per_doc"] = Param(None, type=int, per_row=True, minimum=1)

    def prepare(self, request: Request) -> Mapping[str, Any]:
        columns, most = read_columns(request, "query", "document"), request.params.get("max_tokens_per_doc")
        # Clients send 4096 by default. The model's own length is mostly less, and cuts at the same end.
        if most and (most < (self.encoder.max_length or math.inf) or request.params["truncation_direction"] == "left"):
            columns["document"], cut = first_tokens(self.encoder.tokenizer, columns["document"], most, "document")
            note_cuts(request, cut, lambda row: f"input 'document': text {row} is longer than max_tokens_per_doc")
        return self.encoder.prepare_texts(request, columns)

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return dict(zip(("logits", "tokens"), self.encoder.run(batch), strict=True))

    def finish(self, request: Request, outputs: dict[str, Any]) -> Response:
        logits: torch.Tensor = outputs["logits"]
        scores = logits if request.params["raw_scores"] else self.encoder.activation(logits)
        parameters = {"prompt_tokens": sum(outputs["tokens"].tolist())}
        return Response({"score": scores.squeeze(1)}, parameters)
