"""Text classification, of texts or of pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from v2serve.handlers import Batch, Request
from v2serve.runtime.truncation import note_cuts

from .pretrained import require
from .text.special_tokens import Frame, Ids, Rows, fit, read_columns
from .text.token_tasks import TEXTS, OwnRows

_Function = require("transformers.pipelines.text_classification", "transformers").ClassificationFunction


class Classes(OwnRows):
    inputs = {"text": replace(TEXTS, any_name=True), "text_pair": replace(TEXTS, optional=True)}

    def load(self) -> None:
        self._frames = {count: Frame(self.tokenizer, count) for count in (1, 2)}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        columns = read_columns(request, *request.inputs)
        # To the pipeline, a text whose pair is empty has none.
        counts = [1 + bool(pair) for pair in columns.get("text_pair", [""] * len(columns["text"]))]
        fitted: dict[int, tuple[Sequence[Ids], bool]] = {}
        for count in set(counts):
            chosen = [index for index, own in enumerate(counts) if own == count]
            texts = {name: [columns[name][index] for index in chosen] for name in list(self.inputs)[:count]}
            room = self.context and self.context - self._frames[count].size
            fitted.update(zip(chosen, fit(self.tokenizer, texts, room), strict=True))
        rows = Rows(self._frames[1].has_types)
        for index, count in enumerate(counts):
            rows.add(self._frames[count], *fitted[index])
        problem = f"is longer than the model's {self.context} tokens"
        note_cuts(
            request, rows.cut, lambda row: f"input 'text': text {row}{', with its pair,' * (counts[row] - 1)} {problem}"
        )
        return rows.prepared("text", self.pad)

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return {"logits": self.logits(batch, by_token=False)}

    def results(self, request: Request, outputs: dict[str, Any]) -> list[Any]:
        function = (name := request.params["function_to_apply"]) and _Function(name)
        return [
            self.pipeline.postprocess({"logits": row[None]}, function, top_k=None, _legacy=False)
            for row in outputs["logits"]
        ]
