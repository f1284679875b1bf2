"""The `pipeline` handler: a Hugging Face pipeline, with the requests of a batch going through the model together."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from v2serve.common.saved_models import is_image_encoder
from v2serve.envelopes.labels import name_classes
from v2serve.handlers import Batch, Param, Request, Spec
from v2serve.handlers.ready_made import pretrained
from v2serve.handlers.ready_made.base import ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.padding import ignores_padding
from v2serve.handlers.ready_made.saved_generation import settle_config
from v2serve.runtime.truncation import TRUNCATE

from .classes import Classes
from .continuations import Continuations
from .entities import Entities
from .pipeline_calls import Detections, Features, FillMask, Images, ZeroShot
from .pipeline_tasks import TASKS, guess_task
from .questions import Questions
from .task_runner import TaskRunner

transformers = pretrained.require("transformers", "transformers")

_ALIASES = {"sentiment-analysis": "text-classification", "ner": "token-classification"}
_WITH_CLASSES = ("text-classification", "token-classification", "image-classification")
_RUNNERS: dict[str, type[TaskRunner]] = {
    "zero-shot-classification": ZeroShot,
    "text-classification": Classes,
    "token-classification": Entities,
    "question-answering": Questions,
    "fill-mask": FillMask,
    "feature-extraction": Features,
    "text-generation": Continuations,
    "image-classification": Images,
    "object-detection": Detections,
    "image-feature-extraction": Images,
}


class PipelineHandler(ReadyMadeHandler):
    batching = {"max_rows": 64, "max_tokens": 4096}

    def load(self) -> None:
        options = read_options(self.config, task="", defaults={}, generation_config={})
        config = pretrained.read_config(self.model_dir)
        self.name = _ALIASES.get(options["task"], options["task"]) or guess_task(config)
        if self.name == "feature-extraction" and is_image_encoder(self.model_dir):
            self.name = "image-feature-extraction"
        if self.name not in TASKS:
            raise ValueError(f"handler.task: expected one of {list(TASKS)}, got {self.name!r}")
        if self.name in getattr(config, "custom_pipelines", ()):
            raise pretrained.custom_code_error(f"{self.name}, in the custom_pipelines of config.json")
        self.task = task = TASKS[self.name]
        self.model = pretrained.load_model(
            task.auto_class,
            self.model_dir,
            self.name,
            unused=("pooler.",),
            dtype=self.weights_dtype(),
            device=self.device,
        )
        if self.name in _WITH_CLASSES:
            self.model.config.id2label = name_classes(self.model.config.id2label, self.model_dir)
        if self.name == "text-generation":
            settle_config(self.model.generation_config, options["generation_config"])
        elif options["generation_config"]:
            raise ValueError(f"handler.generation_config: the task {self.name} generates nothing, so leave it out")
        elif hasattr(self.model.config, "use_cache"):
            self.model.config.use_cache = False

        self._runner = runner = self._load_image_task() if task.takes_images else self._load_text_task()
        self.inputs, self.outputs = runner.inputs, task.outputs or {"json": Spec("BYTES", [-1])}
        self.example, self.example_parameters = runner.example, runner.example_parameters
        params = {**task.params, **runner.params}
        if runner.has_per_row_params:
            params = {name: replace(param, per_row=True) for name, param in params.items()}
        if task.cuts or task.takes_images:
            params["truncate"] = TRUNCATE
        defaults = read_options(options["defaults"], **dict.fromkeys(params))
        self.params = {name: _with_default(param, defaults[name]) for name, param in params.items()}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        return self._runner.prepare(request)

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return self._runner.forward(batch)

    def finish(self, request: Request, outputs: dict[str, Any]) -> Mapping[str, Any]:
        results = self._runner.results(request, outputs)
        if self.task.name_results:
            return self.task.name_results(results, request.params)
        return {"json": [json.dumps(row, ensure_ascii=False, default=lambda array: array.tolist()) for row in results]}

    def _make_pipeline(self, **reader: Any) -> Any:
        """transformers would log, as an error, that it does not know the class of an ONNX graph or of custom code."""

        def is_useful(record: logging.LogRecord) -> bool:
            return "Supported models are" not in record.getMessage()

        logger = logging.getLogger("transformers.pipelines.base")
        logger.addFilter(is_useful)
        try:
            return transformers.pipeline(self.name, model=self.model, device=self.device, **reader)
        finally:
            logger.removeFilter(is_useful)

    def _load_image_task(self) -> TaskRunner:
        processor = pretrained.load_image_processor(self.model_dir)
        pipeline = self._make_pipeline(image_processor=processor)
        return _RUNNERS[self.name](self.task, self.model, pipeline, tokenizer=None, context=None, can_pad=True)

    def _load_text_task(self) -> TaskRunner:
        model, tokenizer = self.model, pretrained.load_tokenizer(self.model_dir)
        context = pretrained.within_positions(model, pretrained.context_length(model.config, tokenizer))
        tokenizer.model_max_length = context or tokenizer.model_max_length
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
            model.config.pad_token_id = tokenizer.pad_token_id
        pipeline = None
        # transformers 5 has no pipeline for questions, and their padding side says which text comes first.
        if self.name != "question-answering":
            tokenizer.padding_side = "right"  # the text-generation pipeline turns it to the left itself
            pipeline = self._make_pipeline(tokenizer=tokenizer)
        # Generation pads on the left. An encoder-decoder classifier reads its end token, which the probe lacks.
        skips_probe = model.config.is_encoder_decoder or self.name == "text-generation"
        can_pad = skips_probe or ignores_padding(model, tokenizer.pad_token_id or 0)
        return _RUNNERS[self.name](self.task, model, pipeline, tokenizer, context, can_pad)


def _with_default(param: Param, default: object) -> Param:
    return param if default is None else replace(param, default=default)
