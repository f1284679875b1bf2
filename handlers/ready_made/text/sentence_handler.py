"""What `embedding` and `rerank` share: rows of tokens, packed where the model allows, through a `SentenceModel`."""

from typing import Any

import numpy as np
import torch

from v2serve.batching.plan import round_width
from v2serve.envelopes.text_model import TextModel
from v2serve.handlers import Batch, Param, Request
from v2serve.handlers.ready_made.base import ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.padding import by_length, ignores_padding
from v2serve.handlers.ready_made.prepack import keep_few_kernels, prepack
from v2serve.runtime.truncation import TRUNCATE, note_cuts

from .packed_encoder import TokenRows, packed_attention
from .sentence_layers import Pooling
from .sentence_model import SentenceModel
from .token_lists import TokenLister

# A forward on a CPU has enough tokens for efficient matrix products, and more only if they fit in the cache.
_MIN_CPU_TOKENS = 512
_CPU_ACTIVATIONS = 512 * 384


class SentenceHandler(ReadyMadeHandler):
    def _load_model(self, is_cross: bool = False) -> int:
        """Returns the width of a row's result."""
        options = read_options(self.config, prepack=True, unpad=True)
        keep_few_kernels()
        self.model = model = SentenceModel(self.model_dir, self.weights_dtype(), self.device, is_cross)
        model.to(self.device).eval()
        if options["prepack"]:
            prepack(model)
        on_gpu, longest, transformer = self.runtime_settings.precision.on_gpu, model.texts.max_length, model.transformer
        may_pack = options["unpad"] and model.can_pack
        self._attend = packed_attention(transformer.base_model, on_gpu) if may_pack else None
        self.unpadded = self._attend is not None
        if self.unpadded and not on_gpu:
            fitting = _CPU_ACTIVATIONS // transformer.config.hidden_size
            self.batching = {"max_tokens": max(_MIN_CPU_TOKENS, fitting)}
        elif on_gpu and not self.unpadded and round_width(longest) > longest:  # a graph must not pad past the model
            self.batching = {"length_buckets": [*range(16, longest, 16), longest]}
        # A decoder's classifier finds each row's end by the config's pad token.
        pads = (getattr(transformer.config, "pad_token_id", None) if is_cross else None, model.tokenizer.pad_token_id)
        self._pad = next((pad for pad in pads if pad is not None and pad >= 0), 0)
        is_probed = not (self.unpadded or (is_cross and transformer.config.is_encoder_decoder))
        self._can_pad = not is_probed or ignores_padding(transformer, self._pad)
        direction = Param(model.tokenizer.truncation_side, per_row=True, choices=("left", "right"))
        self.params = {"truncation_direction": direction, "truncate": TRUNCATE, **model.texts.params}
        self.runtime_text = TextModel(
            TokenLister(model.tokenizer, model.texts.prompts, self.params["prompt_name"].default),
            longest,
            next(("+".join(layer.modes) for layer in model.layers if isinstance(layer, Pooling)), None),
            tuple(transformer.config.id2label.values()) if is_cross else (),
        )
        probe = torch.tensor(model.texts.read({name: ["a b"] for name in self.inputs}, "").ids, device=self.device)
        with torch.inference_mode():
            return int(model(probe, torch.ones_like(probe).bool()).shape[1])

    def _prepare_rows(self, request: Request, columns: dict[str, list[str]]) -> dict[str, Any]:
        texts, name = self.model.texts, list(columns)[-1]
        texts.tokenizer.truncation_side = request.params["truncation_direction"]
        prompt = texts.prompt_of(request.params)
        rows = texts.read(columns, prompt)
        where = f"input {name!r}: with its query," if len(columns) > 1 else f"input {name!r}:"
        note_cuts(
            request, rows.cut, lambda row: f"{where} text {row} is longer than the model's {texts.max_length} tokens"
        )
        prepared = rows.prepared(name, self._pad, self.unpadded)
        if self.model.skips_prompt:
            prepared["skipped"] = np.full(len(rows.ids), texts.prompt_length(prompt))
        return prepared

    def _run_rows(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's result, and its count of tokens."""
        ids, types, skipped = batch["ids"], batch.get("types"), batch.get("skipped")
        if self._attend:
            rows = TokenRows.packed(batch.offsets("ids"), len(ids), batch.width("ids"))
            return self.model.packed(self._attend, ids, rows, types, skipped).float(), rows.lengths

        def run(mask: torch.Tensor, ids: torch.Tensor, *more: Any) -> Any:
            return self.model(ids, mask, *more).float()

        mask = batch.mask("ids")
        inputs = mask, ids, types, skipped
        return run(*inputs) if self._can_pad else by_length(run, *inputs), mask.sum(1)
