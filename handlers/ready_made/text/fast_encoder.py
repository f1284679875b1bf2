"""The fast path of `embedding` and `rerank`: rows of tokens, packed where the model allows."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from v2serve.batching.plan import round_width
from v2serve.envelopes.text_model import TextModel
from v2serve.handlers import Batch, Param, Request
from v2serve.handlers.ready_made.padding import by_length, ignores_padding
from v2serve.handlers.ready_made.prepack import prepack_pretrained
from v2serve.runtime.truncation import TRUNCATE, note_cuts

from .encoder import Encoder, too_long
from .packed_encoder import TokenRows, keeps_its_bits, packed_attention
from .sentence_layers import Pooling, activation
from .sentence_model import SentenceModel
from .token_lists import TokenLister

# A forward on a CPU has enough tokens for efficient matrix products, and more only if they fit in the cache.
_MIN_CPU_TOKENS = 512
_CPU_ACTIVATIONS = 512 * 384


class FastEncoder(Encoder):
    def __init__(
        self, folder: Path, dtype: torch.dtype, device: torch.device, on_gpu: bool, options: Any, is_cross: bool
    ) -> None:
        self.model = model = SentenceModel(folder, dtype, device, is_cross)
        model.to(device).eval()
        if options["prepack"]:
            prepack_pretrained(model)
        longest, transformer = model.texts.max_length, model.transformer
        self.tokenizer, self.max_length = model.tokenizer, longest
        self.normalizes, self.saved_dimensions = model.normalizes, model.saved.general.get("truncate_dim")
        may_pack = options["unpad"] and model.can_pack
        self._attend = packed_attention(transformer.base_model, on_gpu) if may_pack else None
        self.unpadded = self._attend is not None
        self.equal_to_the_bit = keeps_its_bits(model, self._attend)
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
        self.text_model = TextModel(
            TokenLister(model.tokenizer, model.texts.prompts, self.params["prompt_name"].default),
            longest,
            next(("+".join(layer.modes) for layer in model.layers if isinstance(layer, Pooling)), None),
            tuple(transformer.config.id2label.values()) if is_cross else (),
        )
        columns = {name: ["a b"] for name in (("query", "document") if is_cross else ("text",))}
        probe = torch.tensor(model.texts.read(columns, "").ids, device=device)
        with torch.inference_mode():
            self.width = int(model(probe, torch.ones_like(probe).bool()).shape[1])
        if is_cross:
            self.activation = activation(
                model.saved.general.get("activation_fn")
                or (getattr(transformer.config, "sentence_transformers", None) or {}).get("activation_fn")
                or getattr(transformer.config, "sbert_ce_default_activation_function", None)
                or ("torch.nn.Sigmoid" if self.width == 1 else "torch.nn.Identity")
            )

    def prepare_texts(self, request: Request, columns: dict[str, list[str]]) -> dict[str, Any]:
        texts, name = self.model.texts, list(columns)[-1]
        texts.tokenizer.truncation_side = request.params["truncation_direction"]
        prompt = texts.prompt_of(request.params)
        rows = texts.read(columns, prompt)
        note_cuts(request, rows.cut, lambda row: too_long(columns, row, texts.max_length))
        prepared: dict[str, Any] = rows.prepared(name, self._pad, self.unpadded)
        if self.model.skips_prompt:
            prepared["skipped"] = np.full(len(rows.ids), texts.prompt_length(prompt))
        return prepared

    def run(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        ids, types, skipped = batch["ids"], batch.get("types"), batch.get("skipped")
        if self._attend:
            rows = TokenRows.packed(batch.offsets("ids"), len(ids), batch.width("ids"))
            return self.model.packed(self._attend, ids, rows, types, skipped).float(), rows.lengths

        def run(mask: torch.Tensor, ids: torch.Tensor, *more: Any) -> Any:
            return self.model(ids, mask, *more).float()

        mask = batch.mask("ids")
        inputs = mask, ids, types, skipped
        return run(*inputs) if self._can_pad else by_length(run, *inputs), mask.sum(1)
