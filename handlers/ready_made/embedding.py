"""The `embedding` handler: texts in, a vector for each out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from v2serve.batching.plan import round_width
from v2serve.handlers import Batch, Handler, InvalidRequest, Param, Ragged, Request, Response, Spec
from v2serve.handlers.handler import overrides, precision_of

from .halving import weights_dtype
from .packed_encoder import TokenRows, encode_packed, packed_attention
from .prepack import keep_few_kernels, prepack
from .pretrained import ignores_padding, read_options, require
from .sentence_model import SentenceModel
from .tokens import tokenize

require("transformers", "transformers")

# A forward on a CPU has enough tokens for efficient matrix products, and more only if they fit in the cache.
_MIN_CPU_TOKENS = 512
_CPU_ACTIVATIONS = 512 * 384


class EmbeddingHandler(Handler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    example = {"text": ["What a lovely day."]}

    def load(self) -> None:
        options = read_options(self.config, prepack=True, unpad=True)
        keep_few_kernels()
        self.model = SentenceModel(self.model_dir, weights_dtype(self)).to(self.device).eval()
        if options["prepack"]:
            prepack(self.model)
        with torch.inference_mode():
            probe = torch.ones(1, 2, dtype=torch.int64, device=self.device)
            width = self.model(probe, probe.bool()).shape[1]
        on_gpu, longest = precision_of(self).on_gpu, self.model.max_length
        # A subclass's own hooks expect padded rows.
        as_made = not any(overrides(self, hook, EmbeddingHandler) for hook in ("prepare", "forward"))
        self._attend = packed_attention(self.model.transformer, on_gpu) if options["unpad"] and as_made else None
        self.unpadded = self._attend is not None
        if self.unpadded and not on_gpu:
            fitting = _CPU_ACTIVATIONS // self.model.transformer.config.hidden_size
            self.batching = {"max_tokens": max(_MIN_CPU_TOKENS, fitting), **self.batching}
        elif on_gpu and not self.unpadded and round_width(longest) > longest:  # a graph must not pad past the model
            self.batching = {"length_buckets": [*range(16, longest, 16), longest], **self.batching}
        self._pad = self.model.tokenizer.pad_token_id or 0
        self._can_pad = self.unpadded or ignores_padding(self.model.transformer, self._pad)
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
        return {"ids": Ragged([np.array(row, np.int64) for row in ids], pad=self._pad, packed=self.unpadded)}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        ids = batch["ids"]
        if self._attend:
            rows = TokenRows.packed(batch.offsets("ids"), len(ids), batch.width("ids"))
            vectors = self.model.pool(encode_packed(self.model.transformer, self._attend, ids, rows), rows)
            return {"embedding": vectors.float(), "tokens": rows.lengths}
        mask = batch.mask("ids")
        lengths = mask.sum(1)
        if self._can_pad:
            return {"embedding": self.model(ids, mask).float(), "tokens": lengths}
        alike = {length: (lengths == length).nonzero()[:, 0] for length in set(lengths.tolist())}
        vectors = torch.cat([self.model(ids[own, :length], mask[own, :length]) for length, own in alike.items()])
        return {"embedding": vectors[torch.cat(list(alike.values())).argsort()].float(), "tokens": lengths}

    def finish(self, request: Request, outputs: dict[str, Any]) -> Response:
        # In numpy, whose calls cost a fraction of torch's.
        vectors = outputs["embedding"].numpy()[:, : request.params["dimensions"]]
        if request.params["normalize"]:  # after the cut, so that shorter vectors are of unit length too
            vectors = vectors / np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-12)[:, None]
        tokens = sum(outputs["tokens"].tolist())
        return Response({"embedding": torch.from_numpy(vectors)}, parameters={"prompt_tokens": tokens})
