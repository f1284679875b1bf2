"""Text classification, of texts or of pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from v2serve.handlers import Batch, Request
from v2serve.handlers.ready_made.pretrained import require
from v2serve.runtime.truncation import note_cuts

from .special_tokens import Ids, Template, TokenizedRows, fit, read_columns
from .task_runner import TEXTS, TaskRunner

_Function = require("transformers.pipelines.text_classification", "transformers").ClassificationFunction


class Classes(TaskRunner):
    inputs = {"text": replace(TEXTS, any_name=True), "text_pair": replace(TEXTS, optional=True)}

    def load(self) -> None:
        self._templates = {count: Template(self.tokenizer, count) for count in (1, 2)}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        columns = read_columns(request, *request.inputs)
        # To the pipeline, a text whose pair is empty has none.
        counts = [2 if pair else 1 for pair in columns.get("text_pair", [""] * len(columns["text"]))]
        fitted: dict[int, tuple[Sequence[Ids], bool]] = {}
        for count in set(counts):
            chosen = [index for index in range(len(counts)) if counts[index] == count]
            texts = {name: [columns[name][index] for index in chosen] for name in list(self.inputs)[:count]}
            room = self.context and self.context - self._templates[count].size
            fitted.update(zip(chosen, fit(self.tokenizer, texts, room), strict=True))
        rows = TokenizedRows(self._templates[1].has_types)
        for index, count in enumerate(counts):
            rows.add(self._templates[count], *fitted[index])

        def describe_cut(row: int) -> str:
            pair = ", with its pair," if counts[row] == 2 else ""
            return f"input 'text': text {row}{pair} is longer than the model's {self.context} tokens"

        note_cuts(request, rows.cut, describe_cut)
        return rows.prepared("text", self.pad)

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return {"logits": self.logits(batch, by_token=False)}

    def results(self, request: Request, outputs: dict[str, Any]) -> list[Any]:
        name = request.params["function_to_apply"]
        function = _Function(name) if name else None
        return [
            self.pipeline.postprocess({"logits": row[None]}, function, top_k=None, _legacy=False)
            for row in outputs["logits"]
        ]
