"""For pipeline tasks whose rows are not one plain text each: tokens are made in `prepare`, and results in `finish`."""

from collections.abc import Mapping
from typing import Any

import torch

from v2serve.handlers import Batch, Param, Request, Spec
from v2serve.handlers.ready_made.pretrained import by_length

TEXTS = Spec("BYTES", [-1], encoding="utf-8")


class OwnRows:
    inputs: Mapping[str, Spec] = {"text": TEXTS}
    example: Mapping[str, Any] = {"text": ["What a lovely day."]}

    def __init__(self, model: Any, tokenizer: Any, context: int | None, can_pad: bool, pipeline: Any) -> None:
        self.model, self.tokenizer, self.context, self.pipeline = model, tokenizer, context, pipeline
        self.params: dict[str, Param] = {}
        """Beside the task's own."""
        self.pad = tokenizer.pad_token_id or 0
        self._can_pad = can_pad
        if hasattr(model.config, "use_cache") and not model.can_generate():
            model.config.use_cache = False
        self.load()

    def load(self) -> None:
        raise NotImplementedError

    def prepare(self, request: Request) -> Mapping[str, Any]:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        raise NotImplementedError

    def results(self, request: Request, outputs: dict[str, Any]) -> list[Any]:
        """For each text, what its pipeline would return."""
        raise NotImplementedError

    def logits(self, batch: Batch, by_token: bool) -> Any:
        def run(mask: torch.Tensor, ids: torch.Tensor, types: torch.Tensor | None) -> Any:
            more = {} if types is None else {"token_type_ids": types}
            output = self.model(input_ids=ids, attention_mask=mask.long(), **more)
            return (
                output.logits if "logits" in output else torch.stack([output.start_logits, output.end_logits], -1)
            ).float()

        inputs = batch.mask("ids"), batch["ids"], batch.get("types")
        return run(*inputs) if self._can_pad else by_length(run, *inputs, by_token=by_token)
