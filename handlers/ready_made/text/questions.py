"""Extractive question answering, with the options and the scores of transformers 4's pipeline."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from v2serve.handlers import Batch, InvalidRequest, Param, Request
from v2serve.handlers.ready_made.tokens import tokenize

from .special_tokens import Template, TokenizedRows, read_columns
from .task_runner import TEXTS
from .windows import USUAL_OVERLAP, Window, Windowed, by_text

_USUAL_LENGTH = 384


class Questions(Windowed):
    inputs = {"question": TEXTS, "context": TEXTS}
    example = {"question": ["Where does Ada live?"], "context": ["Ada lives in London."]}

    def load(self) -> None:
        super().load()
        self._template = Template(self.tokenizer, 2)
        self._context_is_first = self.tokenizer.padding_side == "left"
        self.params = {
            "max_seq_len": Param(min(self.length, _USUAL_LENGTH), minimum=1, maximum=self.length),
            "doc_stride": Param(None, type=int, minimum=0),
        }

    def prepare(self, request: Request) -> Mapping[str, Any]:
        columns, template = read_columns(request, "question", "context"), self._template
        for name, texts in columns.items():
            if "" in texts:
                raise InvalidRequest(f"input {name!r}: text {texts.index('')} is empty")
        length, overlap = request.params["max_seq_len"], request.params["doc_stride"]
        overlap = min(length // 2, USUAL_OVERLAP) if overlap is None else overlap
        questions = tokenize(self.tokenizer, columns["question"], length, False, specials=False, name="question")
        rooms = [max(0, length - template.size - len(question)) for question in questions]
        windows, rows = (
            list(self.windows("context", columns["context"], rooms, overlap)),
            TokenizedRows(template.has_types),
        )
        for window in windows:
            pair = [questions[window.text], window.ids]
            rows.add(template, pair[::-1] if self._context_is_first else pair)
            window.place = len(template.gaps[0]) + (
                0 if self._context_is_first else len(pair[0]) + len(template.gaps[1])
            )
        cls = self.tokenizer.cls_token_id
        cls_place = [row.index(cls) if cls in row else -1 for row in rows.ids]
        return self.prepared("context", rows, windows) | {"cls_place": np.array(cls_place, np.int64)}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return {**super().forward(batch), "cls_place": batch["cls_place"]}

    def results(self, request: Request, outputs: dict[str, Any]) -> list[Any]:
        params, results, cls_places = request.params, [], iter(outputs["cls_place"].tolist())
        contexts = read_columns(request, "question", "context")["context"]
        for context, windows in zip(contexts, by_text(outputs), strict=True):
            answers: dict[str, dict[str, Any]] = {}
            no_answer = 1.0
            for window, logits in windows:
                starts, ends, none_here = _probabilities(window, logits, next(cls_places))
                no_answer = min(no_answer, none_here)
                for start, end, score in _best_spans(window, starts, ends, params):
                    found = {"answer": context[start:end], "start": start, "end": end, "score": 0.0}
                    answers.setdefault(context[start:end].lower(), found)["score"] += score
            found_answers = list(answers.values())
            if params["handle_impossible_answer"]:
                found_answers.append({"answer": "", "start": 0, "end": 0, "score": no_answer})
            results.append(sorted(found_answers, key=lambda answer: -answer["score"])[: params["top_k"]])
        return results


def _probabilities(window: Window, logits: torch.Tensor, cls_place: int) -> tuple[Any, Any, float]:
    """The probability that the answer starts, and ends, at each token. The [CLS] token stands for no answer."""
    places = list(range(window.place, window.place + len(window.ids)))
    if cls_place < 0:
        starts, ends = logits[places].softmax(0).numpy().T
        return starts, ends, 0.0
    starts, ends = logits[[*places, cls_place]].softmax(0).numpy().T
    return starts[:-1], ends[:-1], float(starts[-1] * ends[-1])


def _best_spans(window: Window, starts: Any, ends: Any, params: Mapping[str, Any]) -> Iterator[tuple[int, int, float]]:
    """Yields the start and end, in characters, and the score of each of the best spans."""
    count = len(starts)
    if not count:  # the context is only white space
        yield 0, 0, 0.0
    firsts, extra = np.nonzero(np.add.outer(np.arange(count), np.arange(min(params["max_answer_len"], count))) < count)
    scores = starts[firsts] * ends[firsts + extra]
    offsets, words = window.offsets, window.words
    # Several spans of tokens may be the same words, so more than `top_k` are needed.
    wanted = params["top_k"] * 2 + 10 if params["align_to_words"] else params["top_k"]
    for best in np.argsort(-scores, kind="stable")[:wanted]:
        first, last = firsts[best], firsts[best] + extra[best]
        if params["align_to_words"]:
            first, last = words.index(words[first]), count - 1 - words[::-1].index(words[last])
        yield offsets[first][0], offsets[last][1], float(scores[best])
