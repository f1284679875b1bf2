"""The tasks whose forward is a call of transformers' pipeline on the batch's texts or images."""

import importlib
from collections.abc import Mapping
from typing import Any

from v2serve.envelopes.datatypes import objects
from v2serve.handlers import Batch, InvalidRequest, Ragged, Request, Spec
from v2serve.handlers.ready_made.strips import by_processor, fit_strip
from v2serve.handlers.ready_made.tokens import check_repeats, shorten, tokenize
from v2serve.runtime.truncation import note_cuts

from .pipeline_tasks import check_labels, labels_of
from .special_tokens import Template
from .task_runner import TaskRunner

# Zero-shot runs a sequence for each text and label, and at most this many at once.
_MAX_SEQUENCES = 256


class PipelineCall(TaskRunner):
    has_per_row_params = False

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        options = {name: list(value) if isinstance(value, tuple) else value for name, value in batch.params.items()}
        options = {name: value for name, value in options.items() if value is not None}
        return {"results": self.call(batch["items"].tolist(), options | dict(self.task.fixed))}

    def call(self, items: list[Any], options: dict[str, Any]) -> list[Any]:
        sequences = len(items) * len(options.get("candidate_labels", [None]))
        return list(self.pipeline(items, batch_size=min(sequences, _MAX_SEQUENCES) if self.can_pad else 1, **options))


class Texts(PipelineCall):
    def prepare(self, request: Request) -> Mapping[str, Any]:
        texts = shorten(self.tokenizer, request["text"].tolist(), self.context)
        # One token past the context shows which texts the pipeline will cut.
        limit = self.context + 1 if self.context and self.task.cuts else self.context
        ids = tokenize(self.tokenizer, texts, limit, truncate=self.task.cuts)
        if not all(ids):
            raise InvalidRequest(f"input 'text': text {ids.index([])} has no tokens")
        self.check(request.params, texts, ids)
        reserved = self.reserved_tokens(request.params)
        if self.context and self.task.cuts:
            room = self.context - reserved
            cut = [index for index, row in enumerate(ids) if len(row) > room]
            note_cuts(request, cut, lambda row: f"input 'text': text {row} is longer than the model's {room} tokens")
        # The pipeline tokenizes again. These ids let the rows be sorted and batched by length.
        return {"items": objects(texts), "ids": Ragged([row[: self.context] for row in ids])}

    def check(self, params: Mapping[str, Any], texts: list[str], ids: list[list[int]]) -> None:
        """Refuses a request that the pipeline would fail on."""

    def reserved_tokens(self, params: Mapping[str, Any]) -> int:
        """How many tokens the pipeline adds to a text, beyond its special ones."""
        return 0


class Features(Texts):
    def forward(self, batch: Batch) -> Mapping[str, Any]:
        """The pipeline returns vectors for the padding too."""
        padded, lengths = super().forward(batch)["results"], batch.mask("ids").sum(1).tolist()
        return {"results": [[row[0][:length]] for row, length in zip(padded, lengths, strict=True)]}


class FillMask(Texts):
    def load(self) -> None:
        self.example = {"text": [f"What a lovely {self.tokenizer.mask_token}."]}

    def check(self, params: Mapping[str, Any], texts: list[str], ids: list[list[int]]) -> None:
        if any(row.count(self.tokenizer.mask_token_id) != 1 for row in ids):
            raise InvalidRequest(f"input 'text': expected one {self.tokenizer.mask_token} in each text")
        if params["targets"] is not None and not any(map(str.strip, params["targets"])):
            raise InvalidRequest("parameter 'targets': expected at least one word")

    def call(self, items: list[Any], options: dict[str, Any]) -> list[Any]:
        results = super().call(items, options)
        return [results] if len(items) == 1 else results  # the pipeline unwraps a list of one


class ZeroShot(Texts):
    example_parameters = {"candidate_labels": ["weather", "sport"]}

    def load(self) -> None:
        if self.pipeline.entailment_id == -1:
            raise ValueError("zero-shot classification needs a model trained for entailment, like one on MNLI")
        self._pair = Template(self.tokenizer, 2)

    def check(self, params: Mapping[str, Any], texts: list[str], ids: list[list[int]]) -> None:
        check_labels(params)
        if "" in texts:
            raise InvalidRequest(f"input 'text': text {texts.index('')} is empty")

    def reserved_tokens(self, params: Mapping[str, Any]) -> int:
        template, labels = params["hypothesis_template"], labels_of(params)
        check_repeats(len(template), len(labels), "parameter 'hypothesis_template'")
        hypotheses = [template.format(label) for label in labels]
        longest = max(map(len, tokenize(self.tokenizer, hypotheses, self.context, truncate=True, specials=False)))
        if self.context and longest + self._pair.size >= self.context:
            raise InvalidRequest(
                f"parameter 'candidate_labels': in its template, a label leaves a text none of the model's "
                f"{self.context} tokens"
            )
        return longest + self._pair.size - int(self.tokenizer.num_special_tokens_to_add())

    def call(self, items: list[Any], options: dict[str, Any]) -> list[Any]:
        return super().call(items, options | {"candidate_labels": labels_of(options)})


class Images(PipelineCall):
    inputs = {"image": Spec("BYTES", [-1], encoding="base64")}

    def load(self) -> None:
        self._pictures = importlib.import_module("v2serve.handlers.ready_made.pictures")  # it needs the image extra
        self.example = {"image": [self._pictures.grey_png()]}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        pictures, images = self._pictures, []
        limit, process = pictures.DEFAULT_MAX_PIXELS, by_processor(self.pipeline.image_processor)
        for index, encoded in enumerate(request["image"]):
            label = f"input 'image', image {index}"
            images.append(fit_strip(pictures.decode_image(encoded, limit, label), process, label))
            limit -= images[-1].width * images[-1].height  # all are held until the forward
        pictures.note_frames(request, [pictures.has_more_frames(image) for image in images])
        return {"items": images}


class Detections(Images):
    def call(self, items: list[Any], options: dict[str, Any]) -> list[Any]:
        """Each size gets a call: a detector keeps an image's proportions, and the pipeline cannot pad images."""
        results: dict[int, Any] = {}
        for size in dict.fromkeys(image.size for image in items):
            group = {index: image for index, image in enumerate(items) if image.size == size}
            results.update(zip(group, super().call(list(group.values()), options), strict=True))
        return [results[index] for index in range(len(items))]
