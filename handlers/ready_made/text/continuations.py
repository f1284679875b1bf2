"""The pipeline's text generation: greedy, under the model's saved generation config."""

from collections.abc import Mapping
from typing import Any

from v2serve.envelopes.datatypes import objects
from v2serve.handlers import Batch, InvalidRequest, Param, Ragged, Request
from v2serve.handlers.ready_made.padding import ignores_left_padding
from v2serve.handlers.ready_made.prompts import Prompts
from v2serve.handlers.ready_made.saved_generation import SavedGeneration, refuse_other_fields

from .task_runner import TaskRunner

_DEFAULT_TOKENS, _MAX_TOKENS = 32, 256
_NO_LIMIT = 1 << 30


class Continuations(TaskRunner):
    def load(self) -> None:
        self.params = {
            "max_new_tokens": Param(None, type=int, minimum=1, maximum=_MAX_TOKENS),
            "return_full_text": Param(True),
        }
        self._prompts = Prompts(self.tokenizer)
        self._saved = SavedGeneration(self.model, {})
        # transformers' processors would count a row's padding as part of its text.
        self.can_pad = self._saved.is_plain and ignores_left_padding(self.model, self.tokenizer, self.pad)

    def prepare(self, request: Request) -> Mapping[str, Any]:
        refuse_other_fields(request.parameters, request.params, self._saved.config)
        texts, asked = request["text"].tolist(), request.params["max_new_tokens"]
        context = self.context or _NO_LIMIT
        is_saved = self._saved.config.max_new_tokens or self._saved.config.max_length
        reserved = asked or (1 if is_saved else _DEFAULT_TOKENS)
        ids = self._prompts.read(texts, "text", max(1, context - reserved))
        if not all(ids):
            raise InvalidRequest(f"input 'text': text {ids.index([])} has no tokens")
        budgets = [
            min(asked or self._saved.max_new_tokens(row) or _DEFAULT_TOKENS, _MAX_TOKENS, context - len(row))
            for row in ids
        ]
        # The pipeline tokenizes again. These ids let the rows be sorted and batched by length.
        return {"text": objects(texts), "budget": objects(budgets), "ids": Ragged(ids)}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        texts = batch["text"].tolist()
        calls: dict[tuple[int, bool, bool], list[int]] = {}
        for index, (text, budget, request) in enumerate(zip(texts, batch["budget"], batch.row_requests, strict=True)):
            options = budget, request.params["return_full_text"], self._prompts.has_start(text)
            calls.setdefault(options, []).append(index)
        results: dict[int, Any] = {}
        for (budget, is_full, has_start), indices in calls.items():
            generated = self.pipeline(
                [texts[index] for index in indices],
                batch_size=len(indices) if self.can_pad else 1,
                max_new_tokens=budget,
                return_full_text=is_full,
                add_special_tokens=not has_start,
                do_sample=False,
                tokenizer=self.tokenizer,  # for saved stop strings
            )
            results.update(zip(indices, generated, strict=True))
        return {"results": [results[index] for index in range(len(texts))]}
