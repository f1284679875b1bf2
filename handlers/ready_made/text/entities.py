"""Token classification of texts of any length: what the pipeline gives with a `stride`."""

from collections.abc import Mapping
from typing import Any

import torch

from v2serve.handlers import Param, Request
from v2serve.handlers.ready_made.pretrained import require

from .special_tokens import Template, TokenizedRows
from .windows import USUAL_OVERLAP, Window, Windowed, by_text

_Strategy = require("transformers.pipelines.token_classification", "transformers").AggregationStrategy


class Entities(Windowed):
    def load(self) -> None:
        super().load()
        self._template = Template(self.tokenizer, 1)
        self._room = self.length - self._template.size
        self.params = {"stride": Param(min(USUAL_OVERLAP, self.length // 4), minimum=0, maximum=self._room - 1)}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        texts, rows = request["text"].tolist(), TokenizedRows(self._template.has_types)
        windows = list(self.windows("text", texts, [self._room] * len(texts), request.params["stride"]))
        for window in windows:
            rows.add(self._template, [window.ids])
            window.place = len(self._template.gaps[0])
        return self.prepared("text", rows, windows)

    def results(self, request: Request, outputs: dict[str, Any]) -> list[Any]:
        strategy, ignored = _Strategy(request.params["aggregation_strategy"]), list(request.params["ignore_labels"])
        return [
            self.pipeline.postprocess([_pipeline_form(text, *pair) for pair in windows], strategy, ignored)
            for text, windows in zip(request["text"], by_text(outputs), strict=True)
        ]


def _pipeline_form(text: str, window: Window, logits: torch.Tensor) -> dict[str, Any]:
    return {
        "sentence": text,
        "logits": logits[None, window.place : window.place + len(window.ids)],
        "input_ids": [window.ids],
        "offset_mapping": [window.offsets],
        "special_tokens_mask": torch.zeros(1, len(window.ids)),
    }
