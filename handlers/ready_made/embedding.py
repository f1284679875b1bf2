"""The `embedding` handler: texts in, a vector for each out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from v2serve.handlers import Batch, Handler, InvalidRequest, Param, Ragged, Request, Response, Spec

from .prepack import keep_few_kernels, prepack
from .pretrained import read_options, require, tokenize
from .sentence_model import SentenceModel
from .unpadded import encode_unpadded, in_calls, make_unpadded

require("transformers", "transformers")


class EmbeddingHandler(Handler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    example = {"text": ["What a lovely day."]}

    def load(self) -> None:
        options = read_options(self.config, prepack=True, unpad=True)
        keep_few_kernels()
        self.model = SentenceModel(self.model_dir).to(self.device).eval()
        if options["prepack"]:
            prepack(self.model)
        with torch.inference_mode():
            probe = torch.ones(1, 2, dtype=torch.int64, device=self.device)
            width = self.model(probe, probe.bool()).shape[1]
        self.unpadded = options["unpad"] and make_unpadded(self.model.transformer)
        self.outputs = {"embedding": Spec("FP32", [-1, -1])}  # `dimensions` sets the second axis
        self.params = {
            "normalize": Param(self.model.normalizes, per_row=True),
            "dimensions": Param(width, per_row=True, minimum=1, maximum=width),
            "truncate": Param(True, per_row=True),
        }

    def prepare(self, request: Request) -> Mapping[str, Any]:
        model = self.model
        texts = [model.prompt + text for text in request["text"]]
        texts = [text.lower() for text in texts] if model.lower_case else texts
        ids = tokenize(model.tokenizer, texts, model.max_length, truncate=request.params["truncate"])
        if not all(ids):
            raise InvalidRequest(f"input 'text': text {ids.index([])} has no tokens")
        if self.unpadded:  # rows that are objects reach `forward` as they are
            return {"ids": np.fromiter(ids, object, len(ids))}
        return {"ids": Ragged(ids, pad=model.tokenizer.pad_token_id or 0)}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        ids = batch["ids"]
        if self.unpadded:
            vectors = [self.model.pool(*encode_unpadded(self.model.transformer, rows)) for rows in in_calls(ids)]
            return {"embedding": torch.cat(vectors), "tokens": torch.tensor([len(row) for row in ids])}
        mask = batch.mask("ids")
        return {"embedding": self.model(ids, mask).float(), "tokens": mask.sum(1)}

    def finish(self, request: Request, outputs: dict[str, Any]) -> Response:
        vectors = outputs["embedding"][:, : request.params["dimensions"]]
        if request.params["normalize"]:  # after the cut, so that shorter vectors are of unit length too
            vectors = torch.nn.functional.normalize(vectors, dim=-1)
        return Response({"embedding": vectors}, parameters={"prompt_tokens": int(outputs["tokens"].sum())})
