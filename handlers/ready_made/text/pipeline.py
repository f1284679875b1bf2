"""The `pipeline` handler: a Hugging Face pipeline, with each group of requests going through the model together."""

import importlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.labels import name_classes
from v2serve.handlers import Batch, InvalidRequest, Param, Ragged, Request, Spec
from v2serve.handlers.ready_made.base import ReadyMadeHandler
from v2serve.handlers.ready_made.classes import Classes
from v2serve.handlers.ready_made.generation.continuations import Continuations
from v2serve.handlers.ready_made.generation.saved_generation import settle_config
from v2serve.handlers.ready_made.half_precision import weights_dtype
from v2serve.handlers.ready_made.pretrained import (
    context_length,
    custom_code_error,
    ignores_padding,
    load_model,
    load_tokenizer,
    read_config,
    read_options,
    require,
    within_positions,
)
from v2serve.handlers.ready_made.tokens import check_repeats, shorten, tokenize
from v2serve.runtime.truncation import TRUNCATE, note_cuts

from .entities import Entities
from .pipeline_tasks import TASKS, check_labels, guess_task, labels_of
from .questions import Questions
from .special_tokens import Frame
from .token_tasks import OwnRows

transformers = require("transformers", "transformers")

_ALIASES = {"sentiment-analysis": "text-classification", "ner": "token-classification"}
# Zero-shot runs a sequence for each text and label, and this many at once at the most.
_MAX_SEQUENCES = 256
_WITH_CLASSES = ("text-classification", "token-classification", "image-classification")
_ON_OWN_ROWS: dict[str, type[OwnRows]] = {
    "text-classification": Classes,
    "token-classification": Entities,
    "question-answering": Questions,
    "text-generation": Continuations,
}


class PipelineHandler(ReadyMadeHandler):
    batching = {"max_rows": 64, "max_tokens": 4096}
    _own_rows: OwnRows | None = None

    def load(self) -> None:
        options = read_options(self.config, task="", defaults={}, generation_config={})
        config = read_config(self.model_dir)
        self.name = _ALIASES.get(options["task"], options["task"]) or guess_task(config)
        if self.name not in TASKS:
            raise ValueError(f"handler.task: expected one of {list(TASKS)}, got {self.name!r}")
        if self.name in getattr(config, "custom_pipelines", ()):
            raise custom_code_error(f"{self.name}, in the custom_pipelines of config.json")
        self.task = task = TASKS[self.name]
        model = load_model(task.auto_class, self.model_dir, self.name, unused=("pooler.",), dtype=weights_dtype(self))
        if self.name in _WITH_CLASSES:
            model.config.id2label = name_classes(model.config.id2label, self.model_dir)
        if self.name == "text-generation":
            settle_config(model.generation_config, options["generation_config"])
        elif options["generation_config"]:
            raise ValueError(f"handler.generation_config: the task {self.name} generates nothing, so leave it out")
        if task.takes_images:
            self.pictures = importlib.import_module("v2serve.handlers.ready_made.vision.pictures")
            parts = {
                "image_processor": transformers.AutoImageProcessor.from_pretrained(
                    self.model_dir, trust_remote_code=False
                )
            }
            self.inputs = {"image": Spec("BYTES", [-1], encoding="base64")}
            self.example = {"image": [self.pictures.grey_png()]}
        else:
            self.tokenizer = tokenizer = load_tokenizer(self.model_dir)
            self.context = within_positions(model, context_length(config, tokenizer))
            tokenizer.model_max_length = self.context or tokenizer.model_max_length
            if self.name != "question-answering":  # there it says which text comes first
                tokenizer.padding_side = "right"  # the text-generation pipeline turns it to the left itself
            if tokenizer.pad_token is None:
                tokenizer.pad_token = tokenizer.eos_token
                model.config.pad_token_id = tokenizer.pad_token_id
            parts = {"tokenizer": tokenizer}
            self.inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
            self.example = {"text": [f"What a lovely {tokenizer.mask_token if self.name == 'fill-mask' else 'day'}."]}
        self.pipeline: Any = None
        if self.name != "question-answering":  # transformers 5 has dropped it
            self.pipeline = transformers.pipeline(self.name, model=model, device=self.device, **parts)
        # Generation pads on the left. An encoder-decoder classifier reads its end token, which the probe lacks.
        is_probed = not (task.takes_images or config.is_encoder_decoder or self.name == "text-generation")
        self._can_pad = not is_probed or ignores_padding(model, self.tokenizer.pad_token_id or 0)
        if self.name == "zero-shot-classification":
            if getattr(self.pipeline, "entailment_id", -1) == -1:
                raise ValueError("zero-shot classification needs a model trained for entailment, like one on MNLI")
            self.example_parameters = {"candidate_labels": ["weather", "sport"]}
            self._pair = Frame(self.tokenizer, 2)
        self.outputs = task.outputs or {"json": Spec("BYTES", [-1])}
        params = dict(task.params)
        if self.name in _ON_OWN_ROWS:
            kind = _ON_OWN_ROWS[self.name]
            self._own_rows = own = kind(
                model.to(self.device), self.tokenizer, self.context, self._can_pad, self.pipeline
            )
            self.inputs, self.example = own.inputs, own.example
            params = {name: replace(param, per_row=True) for name, param in (params | own.params).items()}
        params |= {"truncate": TRUNCATE} if task.cuts or task.takes_images else {}
        read_options(options["defaults"], **dict.fromkeys(params))
        self.params = {name: _with_default(param, options["defaults"].get(name)) for name, param in params.items()}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        if self.task.takes_images:
            return self._prepare_images(request)
        if self._own_rows:
            return self._own_rows.prepare(request)
        texts = shorten(self.tokenizer, request["text"].tolist(), self.context)
        room = 0
        cuts = self.task.cuts  # then one token more shows which will be
        ids = tokenize(self.tokenizer, texts, self.context and self.context + cuts, truncate=cuts)
        if not all(ids):
            raise InvalidRequest(f"input 'text': text {ids.index([])} has no tokens")
        if self.name == "zero-shot-classification":
            check_labels(request.params)
            if "" in texts:
                raise InvalidRequest(f"input 'text': text {texts.index('')} is empty")
            room = self._room_for_labels(request.params)
        if cuts and (most := self.context and self.context - room):
            cut = [index for index, row in enumerate(ids) if len(row) > most]
            note_cuts(request, cut, lambda row: f"input 'text': text {row} is longer than the model's {most} tokens")
            ids = [row[: self.context] for row in ids]
        if self.name == "fill-mask":
            if any(row.count(self.tokenizer.mask_token_id) != 1 for row in ids):
                raise InvalidRequest(f"input 'text': expected one {self.tokenizer.mask_token} in each text")
            if (targets := request.params["targets"]) is not None and not any(map(str.strip, targets)):
                raise InvalidRequest("parameter 'targets': expected at least one word")
        # The pipeline tokenizes again. These ids let the rows be sorted and cut by length.
        return {"items": objects(texts), "ids": Ragged(ids)}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        if self._own_rows:
            return self._own_rows.forward(batch)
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
        results = self._own_rows.results(request, outputs) if self._own_rows else outputs["results"]
        if self.task.name_results:
            return self.task.name_results(results, request.params)
        return {"json": [json.dumps(row, ensure_ascii=False, default=lambda own: own.tolist()) for row in results]}

    def _room_for_labels(self, params: Mapping[str, Any]) -> int:
        """The tokens that the longest hypothesis adds to a text."""
        template, labels = params["hypothesis_template"], labels_of(params)
        check_repeats(len(template), len(labels), "parameter 'hypothesis_template'")
        hypotheses = tokenize(self.tokenizer, [template.format(own) for own in labels], self.context, True, False)
        room = max(map(len, hypotheses)) + self._pair.size
        if self.context and room >= self.context:
            raise InvalidRequest(
                f"parameter 'candidate_labels': in its template, a label leaves a text none of the model's "
                f"{self.context} tokens"
            )
        return room - int(self.tokenizer.num_special_tokens_to_add())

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
        self.pictures.note_frames(request, [self.pictures.has_more_frames(image) for image in images])
        return {"items": images}


def _with_default(param: Param, default: object) -> Param:
    return param if default is None else replace(param, default=default)
