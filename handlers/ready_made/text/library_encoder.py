"""A model that our fast path does not cover, run by sentence-transformers' own `encode` or `predict`."""

import importlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from v2serve.batching.fast_paths import passes_check, require_same
from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.text_model import TextModel
from v2serve.handlers import Batch, InvalidRequest, Param, Ragged, Request
from v2serve.handlers.ready_made.prepack import prepack
from v2serve.handlers.ready_made.pretrained import check_tokenizer, require
from v2serve.handlers.ready_made.strips import Process, by_processor, fit_strip
from v2serve.handlers.ready_made.tokens import check_repeats, shorten
from v2serve.runtime.truncation import TRUNCATE, note_cuts

from .encoder import Encoder, too_long
from .library_loading import EXTRA, load_with_library
from .library_routes import Route, text_route, transformer_length
from .token_lists import TokenLister

_PROBE_TEXTS = ("a", "What a lovely day.", "the cat sat on the mat and the dog sat by the door")
_PROBE_SIZES = ((64, 64), (96, 48), (40, 90))
_MAX_TASKS_KEPT = 64


@dataclass(frozen=True)
class _Picture:
    """A row keeps its file, which may be a hundredth of the size of its pixels."""

    file: bytes
    pixels: int


class LibraryEncoder(Encoder):
    def __init__(
        self, folder: Path, dtype: torch.dtype, device: torch.device, on_gpu: bool, options: Any, is_cross: bool
    ) -> None:
        self.model = model = load_with_library(folder, dtype, device, is_cross)
        self._options, self._is_cross = options, is_cross
        self._modules = require("sentence_transformers.sentence_transformer.modules", EXTRA)
        self._router = model[0] if isinstance(model[0], self._modules.Router) else None
        self._transformers = [part for part in model.modules() if isinstance(part, self._modules.Transformer)]
        self._text_routes: dict[str | None, Route] = {}
        for transformer in self._transformers:
            _check(transformer)
        if options["prepack"]:
            prepack(model)
        self.batching = {} if on_gpu else {"max_rows": 256, "max_tokens": 4096}
        self.is_multi_vector = model.model_type == "MultiVectorEncoder"
        if is_cross:
            self.activation = model.activation_fn or torch.nn.Identity()
        elif model.model_type == "SentenceTransformer":
            self.saved_dimensions, model.truncate_dim = model.truncate_dim, None
            self.normalizes = self._remove_last_normalize()

        self.params = {
            "truncate": TRUNCATE,
            "prompt": Param(None, type=str),
            "prompt_name": Param(model.default_prompt_name, type=str, choices=model.prompts),
        }
        if not is_cross:
            self.params["task"] = Param(None, type=str)
        self._probe(max(1e-4, 8 * torch.finfo(dtype).eps))
        if "text" in self.modalities:
            self._describe_text()

    def prepare_texts(self, request: Request, columns: dict[str, list[str]]) -> Mapping[str, Any]:
        route, prompt = self._text_route(request.params.get("task")), self._prompt_of(request.params)
        self._set_truncation_side(request.params)
        limit = route.limit if route.tokenizer else None
        each = [shorten(route.tokenizer, texts, limit, name) for name, texts in columns.items()]
        check_repeats(len(prompt or ""), len(each[0]), "the prompt")
        items = [route.item(texts) for texts in zip(*each, strict=True)]
        counts, name = [], list(columns)[-1]
        for row, item in enumerate(items):
            try:
                counts.append(route.count(item, prompt))
            except Exception as error:  # a chat template, or the model's own code, refuses by raising
                raise InvalidRequest(f"input {name!r}: the model refuses text {row}: {error}") from None
            if route.tokenizer and not counts[-1]:
                raise InvalidRequest(f"input {name!r}: text {row} has no tokens")
        cut = [row for row, count in enumerate(counts) if route.is_cut(count)]
        note_cuts(request, cut, lambda row: too_long(columns, row, route.limit))
        tokens = np.array([min(count, route.limit or count) for count in counts], np.int64)
        prepared: dict[str, Any] = {"text": objects(items), "tokens": tokens}
        if route.tokenizer:  # the library tokenises again, but these let the rows be batched by length
            prepared["lengths"] = Ragged([np.zeros(count, np.bool_) for count in tokens])
        return prepared

    def prepare_images(self, request: Request) -> Mapping[str, Any]:
        process = self._image_process(request.params["task"])
        sizes = self._pictures.convert_images(
            request, "image", lambda image: image.width * image.height, process, self._options
        )
        rows = objects(list(map(_Picture, request["image"], sizes)))
        return {"image": rows, "tokens": np.zeros(len(rows), np.int64)}

    def run(self, batch: Batch) -> tuple[Any, torch.Tensor]:
        task, prompt = batch.params.get("task"), self._prompt_of(batch.params)
        if "text" in batch:
            self._set_truncation_side(batch.params)
            results = self._encode(batch["text"].tolist(), "text", task, prompt)
        else:
            results, limit, process = [], self._options["max_pixels"], self._image_process(task)
            for group in _within_pixels(batch["image"].tolist(), limit):
                decoded = (self._pictures.decode_image(picture.file, limit, "input 'image'") for picture in group)
                images = [fit_strip(image, process, "input 'image'") for image in decoded]
                results += self._encode(images, "image", task, prompt)
        if self.is_multi_vector:
            return Ragged(results), batch["tokens"]
        return torch.stack(results) if results else torch.zeros(0, self.width), batch["tokens"]

    def _encode(self, items: list[Any], modality: str, task: str | None, prompt: str | None) -> list[torch.Tensor]:
        together = (self._input_module(task, modality), modality) not in self._unbatched
        options = {"prompt": prompt, "batch_size": max(len(items), 1) if together else 1, "show_progress_bar": False}
        if self._is_cross:
            logits = self.model.predict(items, activation_fn=torch.nn.Identity(), convert_to_tensor=True, **options)
            return [row.float().reshape(-1) for row in logits]
        rows = self.model.encode(items, **self._routing(task, modality), **self._as_tensors(), **options)
        return [row.float() for row in rows]

    def _as_tensors(self) -> dict[str, bool]:
        if self.model.model_type == "SparseEncoder":
            return {"convert_to_sparse_tensor": False}
        return {"convert_to_numpy": False}

    def _routing(self, task: str | None, modality: str) -> dict[str, str]:
        arguments = {} if task is None else {"task": task}
        return arguments if self._router is None else arguments | {"modality": modality}

    def _input_module(self, task: str | None, modality: str) -> Any:
        """Returns the module that would read this input. A router has one for each of its routes."""
        module = self.model[0]
        if self._router is not None:
            try:
                module = self._router.sub_modules[self._router._resolve_route(task, modality)][0]
            except ValueError:
                raise InvalidRequest(f"parameter 'task': expected one of {self._tasks()}, got {task!r}") from None
        if modality not in getattr(module, "modalities", ["text"]):
            raise InvalidRequest(f"parameter 'task': with {task!r} the model reads no {modality}")
        return module

    def _image_process(self, task: str | None) -> Process:
        processor = getattr(self._input_module(task, "image"), "processor", None)
        return by_processor(getattr(processor, "image_processor", processor))

    def _tasks(self) -> list[str]:
        if self._router is None:
            return []
        return sorted({*self._router.sub_modules, *(task for task, _ in self._router.route_mappings if task)})

    def _text_route(self, task: str | None) -> Route:
        if task not in self._text_routes:
            if len(self._text_routes) >= _MAX_TASKS_KEPT:  # a caller may make tasks up
                self._text_routes.popitem()
            module = self._input_module(task, "text")
            is_transformer = isinstance(module, self._modules.Transformer)
            routing = self._routing(task, "text")
            self._text_routes[task] = text_route(self.model, module, is_transformer, self._is_cross, routing)
        return self._text_routes[task]

    def _probe(self, tolerance: float) -> None:
        """Runs each route alone and in a batch. One whose answers differ, as a CNN's do, then runs row by row."""
        self._unbatched: set[tuple[Any, str]] = set()
        first_tasks: dict[tuple[Any, str], str | None] = {}
        for modality in ("text",) if self._is_cross else ("text", "image"):
            for task in [None, *self._tasks()]:
                with suppress(InvalidRequest):
                    first_tasks.setdefault((self._input_module(task, modality), modality), task)
        if not first_tasks:
            raise ValueError(f"the model reads only {self.model.modalities}, and this handler takes text and images")
        self.modalities = list(dict.fromkeys(modality for _, modality in first_tasks))
        self._first_task = next(iter(first_tasks.values()))
        self.example_parameters = {"task": self._first_task} if self._first_task else {}
        if "image" in self.modalities:
            self._pictures = importlib.import_module("v2serve.handlers.ready_made.pictures")  # it needs Pillow
            self.batching = {**self.batching, "max_rows": 32}
        self.width = 0
        for (module, modality), task in first_tasks.items():
            items = self._probe_items(modality, task)
            alone = [self._encode([item], modality, task, None)[0] for item in items]
            self.width = max(self.width, alone[0].shape[-1])

            def check(items: Any = items, modality: str = modality, task: Any = task, alone: Any = alone) -> None:
                require_same(self._encode(items, modality, task, None), alone, tolerance)

            may_mix = modality == "image" or self._text_route(task).can_batch
            if not (may_mix and passes_check(f"batches of {modality}", check)):
                self._unbatched.add((module, modality))

    def _probe_items(self, modality: str, task: str | None) -> list[Any]:
        if modality == "image":
            random = np.random.default_rng(0)
            return [
                self._pictures.Image.fromarray(random.integers(256, size=(*s, 3), dtype="u1")) for s in _PROBE_SIZES
            ]
        return [self._text_route(task).item(("why", text) if self._is_cross else (text,)) for text in _PROBE_TEXTS]

    def _describe_text(self) -> None:
        route = self._text_route(self._first_task)
        self.tokenizer, self.max_length = route.tokenizer, route.limit
        if self.tokenizer:
            direction = Param(self.tokenizer.truncation_side, choices=("left", "right"))
            self.params = {**self.params, "truncation_direction": direction}
        tokenizer = getattr(self._input_module(self._first_task, "text"), "tokenizer", None)
        lister = TokenLister(tokenizer, self.model.prompts, self.model.default_prompt_name)
        labels = tuple(f"LABEL_{number}" for number in range(self.width)) if self._is_cross else ()
        self.text_model = TextModel(lister, route.limit, None, labels)

    def _prompt_of(self, params: Mapping[str, Any]) -> str | None:
        given: str | None = params["prompt"]
        return self.model.prompts.get(params["prompt_name"]) if given is None else given

    def _set_truncation_side(self, params: Mapping[str, Any]) -> None:
        tokenizer = self._text_route(params.get("task")).tokenizer
        if tokenizer and "truncation_direction" in params:
            tokenizer.truncation_side = params["truncation_direction"]

    def _remove_last_normalize(self) -> bool:
        """The handler normalises instead, after any cut of dimensions, and only if the request wants it."""
        last = self.model[-1]
        ends = list(last.sub_modules.values()) if isinstance(last, self._modules.Router) else [self.model]
        if not all(_normalizes_embedding(modules[-1], self._modules.Normalize) for modules in ends):
            return False
        for modules in ends:
            modules[-1] = torch.nn.Identity()
        return True


def _normalizes_embedding(module: Any, normalize: type) -> bool:
    names = {getattr(module, name, None) for name in ("module_input_name", "module_output_name")}
    return type(module) is normalize and names == {"sentence_embedding"}


def _check(transformer: Any) -> None:
    """The library would make up a tokenizer, or a classifier's weights, that the files lack."""
    if transformer.tokenizer is not None:
        check_tokenizer(transformer.tokenizer)
        transformer.max_seq_length = transformer_length(transformer)
    kind = (transformer.model.config.architectures or [transformer.model.config.model_type])[0]
    has_adapter = bool(getattr(transformer.model, "peft_config", None))
    has_head = has_adapter or kind.endswith("ForSequenceClassification")
    if transformer.transformer_task == "sequence-classification" and not has_head:
        raise ValueError(f"a {kind} has no weights for reranking: choose a model trained for it")


def _within_pixels(pictures: list[_Picture], limit: int) -> list[list[_Picture]]:
    """Splits the rows, in order, into groups that may be decoded at the same time."""
    groups: list[list[_Picture]] = []
    room = 0
    for picture in pictures:
        if picture.pixels > room:
            groups.append([])
            room = limit
        groups[-1].append(picture)
        room -= picture.pixels
    return groups
