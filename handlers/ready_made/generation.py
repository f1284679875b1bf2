"""The `generation` handler: batched text generation, for causal, encoder-decoder and state-space models."""

from collections.abc import Mapping
from typing import Any

import torch

from v2serve.handlers import Batch, Handler, InvalidRequest, Param, Ragged, Request, Spec

from .halving import weights_dtype
from .pretrained import context_length, load_model, load_tokenizer, read_config, read_options, require
from .sampling import Row, Sampler
from .tokens import tokenize

transformers = require("transformers", "transformers")

MAX_STOPS = 16
# The rest of a model's generation config (penalties, beams, forced endings) would let padding change a result.
_KEPT_DEFAULTS = ("bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_bos_token_id", "suppress_tokens")


class GenerationHandler(Handler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    outputs = {
        "text": Spec("BYTES", [-1]),
        "finish_reason": Spec("BYTES", [-1]),
        "prompt_tokens": Spec("INT64", [-1]),
        "completion_tokens": Spec("INT64", [-1]),
    }
    example = {"text": ["Once upon a time"]}
    # Here one more forward is a whole decoding loop, so it is worth much padding.
    batching = {"max_rows": 32, "forward_cost": 1024}

    def load(self) -> None:
        options = read_options(self.config, max_new_tokens=256, default_max_new_tokens=32, max_prompt_tokens=4096)
        config = read_config(self.model_dir)
        self.causal = not config.is_encoder_decoder
        if self.causal and (config.architectures or [""])[0].endswith("MaskedLM"):
            raise ValueError(f"a {config.architectures[0]} cannot generate text: try the pipeline handler")
        auto_class = "AutoModelForCausalLM" if self.causal else "AutoModelForSeq2SeqLM"
        self.model = load_model(auto_class, self.model_dir, "text generation", dtype=weights_dtype(self)).to(
            self.device
        )
        self.tokenizer = load_tokenizer(self.model_dir)
        self.context = context_length(config, self.tokenizer)
        self.max_prompt = min(options["max_prompt_tokens"], self.context - self.causal if self.context else 1 << 62)

        own = self.model.generation_config
        ends = own.eos_token_id if own.eos_token_id is not None else self.tokenizer.eos_token_id
        self.end_tokens = set(ends) if isinstance(ends, list) else {ends} - {None}
        self.pad = next(t for t in (self.tokenizer.pad_token_id, *sorted(self.end_tokens), 0) if t is not None)
        self.model.generation_config = transformers.GenerationConfig(
            **{key: getattr(own, key) for key in _KEPT_DEFAULTS}, pad_token_id=self.pad, do_sample=False
        )
        self.can_pad = not self.causal or self._ignores_left_padding()
        cap = options["max_new_tokens"]
        self.params = {
            "max_new_tokens": Param(min(options["default_max_new_tokens"], cap), per_row=True, minimum=1, maximum=cap),
            "temperature": Param(0.0, per_row=True, minimum=0, maximum=100),
            "top_p": Param(1.0, per_row=True, minimum=0, maximum=1),
            "seed": Param(None, type=int, per_row=True),
            "stop": Param([], per_row=True),
        }

    def prepare(self, request: Request) -> Mapping[str, Any]:
        if len(request.params["stop"]) > MAX_STOPS:
            raise InvalidRequest(f"parameter 'stop': expected at most {MAX_STOPS} strings")
        ids = tokenize(self.tokenizer, request["text"].tolist(), self.max_prompt, truncate=False)
        start = self.tokenizer.bos_token_id
        if not all(ids) and start is None:
            raise InvalidRequest(f"input 'text': text {ids.index([])} is empty, and this model needs a prompt")
        return {"ids": Ragged([row or [start] for row in ids], pad=self.pad, side="left" if self.causal else "right")}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        ids, mask = batch["ids"], batch.mask("ids")
        lengths = mask.sum(1).tolist()
        rows = [self._row(request.params, length) for request, length in zip(batch.row_requests, lengths, strict=True)]
        texts = [""] * len(rows)
        for indices in self._calls(lengths, rows):
            width = max(lengths[index] for index in indices)
            columns = slice(-width, None) if self.causal else slice(width)
            sampler = Sampler([rows[index] for index in indices], self.tokenizer, self.end_tokens)
            self.model.generate(
                input_ids=ids[indices, columns],
                attention_mask=mask[indices, columns].long(),
                max_new_tokens=max(rows[index].budget for index in indices),
                logits_processor=transformers.LogitsProcessorList([sampler.choose]),
                stopping_criteria=transformers.StoppingCriteriaList([sampler.finished]),
            )
            for index in indices:
                texts[index] = sampler.text(rows[index])
        return {
            "text": texts,
            "finish_reason": [row.finish_reason for row in rows],
            "prompt_tokens": lengths,
            "completion_tokens": [len(row.tokens) for row in rows],
        }

    def _row(self, params: Mapping[str, Any], prompt_length: int) -> Row:
        generator = torch.Generator(self.device)
        generator.seed() if params["seed"] is None else generator.manual_seed(params["seed"])
        budget = params["max_new_tokens"]
        if self.context:
            budget = min(budget, self.context - (prompt_length if self.causal else 1))
        return Row(budget, params["temperature"], params["top_p"], tuple(filter(None, params["stop"])), generator)

    def _calls(self, lengths: list[int], rows: list[Row]) -> list[list[int]]:
        """Usually one call. A finished row is still stepped, so a long prompt cannot wait on a long answer."""
        calls: list[list[int]] = []
        for index in sorted(range(len(rows)), key=lambda index: -lengths[index]):
            for call in calls:
                width = lengths[call[0]]
                fits = not (self.causal and self.context) or width + rows[index].budget <= (self.context or 0)
                if fits and (self.can_pad or width == lengths[index]):
                    call.append(index)
                    break
            else:
                calls.append([index])
        return calls

    @torch.inference_mode()
    def _ignores_left_padding(self) -> bool:
        """Some recurrent models take a mask and do not use it. Those batch only prompts of one length."""
        prompt = self.tokenizer("Once upon a time")["input_ids"]

        def logits(padding: int) -> torch.Tensor:
            ids = torch.tensor([[self.pad] * padding + prompt], device=self.device)
            mask = (torch.arange(ids.shape[1], device=self.device) >= padding).long()[None]
            options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
            return torch.cat(self.model.generate(input_ids=ids, attention_mask=mask, **options).logits)

        plain, padded = logits(0), logits(5)
        rounding = max(1e-4, 4 * torch.finfo(self.model.dtype).eps)
        return plain.shape == padded.shape and torch.allclose(plain, padded, atol=rounding * float(plain.abs().max()))
