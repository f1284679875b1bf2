"""The `pipeline` handler: a Hugging Face pipeline, with each group of requests going through the model together."""

import importlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from v2serve.envelopes.datatypes import objects
from v2serve.handlers import Batch, Handler, InvalidRequest, Param, Ragged, Request, Spec

from .halving import weights_dtype
from .pipeline_tasks import TASKS, check_labels, guess_task, labels_of
from .pretrained import context_length, ignores_padding, load_model, load_tokenizer, read_config, read_options, require
from .tokens import shorten, tokenize

transformers = require("transformers", "transformers")

_ALIASES = {"sentiment-analysis": "text-classification", "ner": "token-classification"}
# Zero-shot runs a sequence for each text and label, and this many at once at the most.
_MAX_SEQUENCES = 256


class PipelineHandler(Handler):
    batching = {"max_rows": 64, "max_tokens": 4096}

    def load(self) -> None:
        options = read_options(self.config, task="", defaults={})
        config = read_config(self.model_dir)
        self.name = _ALIASES.get(options["task"], options["task"]) or guess_task(config)
        if self.name not in TASKS:
            raise ValueError(f"handler.task: expected one of {list(TASKS)}, got {self.name!r}")
        self.task = task = TASKS[self.name]
        model = load_model(task.auto_class, self.model_dir, self.name, unused=("pooler.",), dtype=weights_dtype(self))
        if task.takes_images:
            self.pictures = importlib.import_module("v2serve.handlers.ready_made.pictures")
            parts = {"image_processor": transformers.AutoImageProcessor.from_pretrained(self.model_dir)}
            self.inputs = {"image": Spec("BYTES", [-1], encoding="base64")}
            self.example = {"image": [self.pictures.grey_png()]}
        else:
            self.tokenizer = tokenizer = load_tokenizer(self.model_dir)
            self.context = context_length(config, tokenizer)
            tokenizer.model_max_length = self.context or tokenizer.model_max_length
            tokenizer.padding_side = "right"  # the text-generation pipeline turns it to the left itself
            if tokenizer.pad_token is None:
                tokenizer.pad_token = tokenizer.eos_token
                model.config.pad_token_id = tokenizer.pad_token_id
            parts = {"tokenizer": tokenizer}
            self.inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
            self.example = {"text": [f"What a lovely {tokenizer.mask_token if self.name == 'fill-mask' else 'day'}."]}
        self.pipeline = transformers.pipeline(self.name, model=model, device=self.device, **parts)
        # Generation pads on the left. An encoder-decoder classifier reads its end token, which the probe lacks.
        is_probed = not (task.takes_images or config.is_encoder_decoder or self.name == "text-generation")
        self._can_pad = not is_probed or ignores_padding(model, self.tokenizer.pad_token_id or 0)
        if self.name == "zero-shot-classification":
            if self.pipeline.entailment_id == -1:
                raise ValueError("zero-shot classification needs a model trained for entailment, like one on MNLI")
            self.example_parameters = {"candidate_labels": ["weather", "sport"]}
        self.outputs = task.outputs or {"json": Spec("BYTES", [-1])}
        read_options(options["defaults"], **dict.fromkeys(task.params))
        self.params = {name: _with_default(param, options["defaults"].get(name)) for name, param in task.params.items()}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        if self.task.takes_images:
            return self._prepare_images(request)
        texts = shorten(self.tokenizer, request["text"].tolist(), self.context)
        room = request.params["max_new_tokens"] if self.name == "text-generation" else 0
        cuts = self.name not in ("fill-mask", "text-generation")  # as the pipeline itself does
        ids = tokenize(self.tokenizer, texts, self.context and self.context - room, truncate=cuts)
        if not all(ids):
            raise InvalidRequest(f"input 'text': text {ids.index([])} has no tokens")
        if self.name == "zero-shot-classification":
            check_labels(request.params)
            if "" in texts:
                raise InvalidRequest(f"input 'text': text {texts.index('')} is empty")
        if self.name == "fill-mask":
            if any(row.count(self.tokenizer.mask_token_id) != 1 for row in ids):
                raise InvalidRequest(f"input 'text': expected one {self.tokenizer.mask_token} in each text")
            if (targets := request.params["targets"]) is not None and not any(map(str.strip, targets)):
                raise InvalidRequest("parameter 'targets': expected at least one word")
        # The pipeline tokenizes again. These ids let the rows be sorted and cut by length.
        return {"items": objects(texts), "ids": Ragged(ids)}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        items = batch["items"].tolist()
        options = {name: list(value) if isinstance(value, tuple) else value for name, value in batch.params.items()}
        options = {name: value for name, value in options.items() if value is not None} | dict(self.task.fixed)
        if "candidate_labels" in options:
            options["candidate_labels"] = labels_of(options)
        sequences = len(items) * len(options.get("candidate_labels", [None]))
        at_once = min(sequences, _MAX_SEQUENCES) if self._can_pad else 1
        results: list[Any] = [None] * len(items)
        for indices in self._calls(items):
            own = self.pipeline([items[i] for i in indices], batch_size=at_once, **options)
            unwrapped = self.name == "fill-mask" and len(indices) == 1  # it unwraps a list of one
            for index, result in zip(indices, [own] if unwrapped else own, strict=True):
                results[index] = result
        if self.name == "feature-extraction":  # it returns vectors for the padding too
            results = [
                [row[0][:length]] for row, length in zip(results, batch.mask("ids").sum(1).tolist(), strict=True)
            ]
        return {"results": results}

    def finish(self, request: Request, outputs: dict[str, Any]) -> Mapping[str, Any]:
        if self.task.name_results:
            return self.task.name_results(outputs["results"], request.params)
        return {
            "json": [
                json.dumps(row, ensure_ascii=False, default=lambda array: array.tolist()) for row in outputs["results"]
            ]
        }

    def _calls(self, items: list[Any]) -> list[list[int]]:
        """One call, but for detectors: they keep an image's proportions, and the pipeline cannot pad images."""
        calls: dict[object, list[int]] = {}
        for index, item in enumerate(items):
            calls.setdefault(item.size if self.name == "object-detection" else None, []).append(index)
        return list(calls.values())

    def _prepare_images(self, request: Request) -> Mapping[str, Any]:
        limit = self.pictures.DEFAULT_MAX_PIXELS
        images = []
        for index, encoded in enumerate(request["image"]):
            images.append(self.pictures.decode_image(encoded, limit, f"input 'image', image {index}"))
            limit -= images[-1].width * images[-1].height  # they are all held until the forward
        return {"items": images}


def _with_default(param: Param, default: object) -> Param:
    return param if default is None else replace(param, default=default)
