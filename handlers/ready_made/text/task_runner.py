"""The base class of the pipeline handler's tasks. The handler passes its hooks on to one of them."""

from collections.abc import Mapping
from typing import Any

import torch

from v2serve.handlers import Batch, Param, Request, Spec
from v2serve.handlers.ready_made.padding import by_length

from .pipeline_tasks import Task

TEXTS = Spec("BYTES", [-1], encoding="utf-8")


class TaskRunner:
    inputs: Mapping[str, Spec] = {"text": TEXTS}
    example: Mapping[str, Any] = {"text": ["What a lovely day."]}
    example_parameters: Mapping[str, Any] = {}
    params: Mapping[str, Param] = {}
    """The parameters that depend on the model. The task's table has the rest."""
    has_per_row_params = True
    """Whether rows with different values of any parameter can share a forward."""

    def __init__(
        self, task: Task, model: Any, pipeline: Any, tokenizer: Any, context: int | None, can_pad: bool
    ) -> None:
        self.task, self.model, self.pipeline = task, model, pipeline
        self.tokenizer, self.context, self.can_pad = tokenizer, context, can_pad
        self.pad = 0 if tokenizer is None else tokenizer.pad_token_id or 0
        self.load()

    def load(self) -> None:
        pass

    def prepare(self, request: Request) -> Mapping[str, Any]:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        raise NotImplementedError

    def results(self, request: Request, outputs: dict[str, Any]) -> list[Any]:
        """Returns what transformers' pipeline would for each text or image."""
        return list(outputs["results"])

    def logits(self, batch: Batch, by_token: bool) -> Any:
        def run(mask: torch.Tensor, ids: torch.Tensor, types: torch.Tensor | None) -> Any:
            more = {} if types is None else {"token_type_ids": types}
            output = self.model(input_ids=ids, attention_mask=mask.long(), **more)
            if "logits" in output:
                return output.logits.float()
            return torch.stack([output.start_logits, output.end_logits], -1).float()

        inputs = batch.mask("ids"), batch["ids"], batch.get("types")
        return run(*inputs) if self.can_pad else by_length(run, *inputs, by_token=by_token)
