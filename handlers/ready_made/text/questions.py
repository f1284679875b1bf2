"""Extractive question answering, with the options and the scores of transformers 4's pipeline."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from v2serve.handlers import Batch, InvalidRequest, Param, Request
from v2serve.handlers.ready_made.tokens import tokenize

from .special_tokens import Frame, Rows, read_columns
from .token_tasks import TEXTS
from .windows import USUAL_OVERLAP, Window, Windowed, by_text

_USUAL_LENGTH = 384


class Questions(Windowed):
    inputs = {"question": TEXTS, "context": TEXTS}
    example = {"question": ["Where does Ada live?"], "context": ["Ada lives in London."]}

    def load(self) -> None:
        super().load()
        self._frame = Frame(self.tokenizer, 2)
        self._context_is_first = self.tokenizer.padding_side == "left"
        self.params = {
            "max_seq_len": Param(min(self.length, _USUAL_LENGTH), minimum=1, maximum=self.length),
            "doc_stride": Param(None, type=int, minimum=0),
        }

    def prepare(self, request: Request) -> Mapping[str, Any]:
        columns, frame = read_columns(request, "question", "context"), self._frame
        for name, texts in columns.items():
            if "" in texts:
                raise InvalidRequest(f"input {name!r}: text {texts.index('')} is empty")
        length, overlap = request.params["max_seq_len"], request.params["doc_stride"]
        overlap = min(length // 2, USUAL_OVERLAP) if overlap is None else overlap
        questions = tokenize(self.tokenizer, columns["question"], length, False, specials=False, name="question")
        rooms = [max(0, length - frame.size - len(question)) for question in questions]
        windows, rows = list(self.windows("context", columns["context"], rooms, overlap)), Rows(frame.has_types)
        for window in windows:
            pair = [questions[window.text], window.ids]
            rows.add(frame, pair[::-1] if self._context_is_first else pair)
            window.place = len(frame.gaps[0]) + (0 if self._context_is_first else len(pair[0]) + len(frame.gaps[1]))
        cls = self.tokenizer.cls_token_id
        nowhere = [row.index(cls) if cls in row else -1 for row in rows.ids]
        return self.prepared("context", rows, windows) | {"nowhere": np.array(nowhere, np.int64)}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return {**super().forward(batch), "nowhere": batch["nowhere"]}

    def results(self, request: Request, outputs: dict[str, Any]) -> list[Any]:
        params, results, nowheres = request.params, [], iter(outputs["nowhere"].tolist())
        for context, windows in zip(
            read_columns(request, "question", "context")["context"], by_text(outputs), strict=True
        ):
            answers: dict[str, dict[str, Any]] = {}
            of_none = 1.0
            for window, logits in windows:
                starts, ends, none_here = _chances(window, logits, next(nowheres))
                of_none = min(of_none, none_here)
                for start, end, score in _best_spans(window, starts, ends, params):
                    found = {"answer": context[start:end], "start": start, "end": end, "score": 0.0}
                    answers.setdefault(context[start:end].lower(), found)["score"] += score
            none = [{"answer": "", "start": 0, "end": 0, "score": of_none}] * params["handle_impossible_answer"]
            results.append(sorted([*answers.values(), *none], key=lambda own: -own["score"])[: params["top_k"]])
        return results


def _chances(window: Window, logits: torch.Tensor, nowhere: int) -> tuple[Any, Any, float]:
    """That the answer starts, and ends, at each token of the context; and that it is `nowhere`, the model's [CLS]."""
    count = len(window.ids)
    chances = logits[[*range(window.place, window.place + count), *[nowhere] * (nowhere >= 0)]].softmax(0).numpy()
    return chances[:count, 0], chances[:count, 1], float(chances[count].prod()) if nowhere >= 0 else 0.0


def _best_spans(window: Window, starts: Any, ends: Any, params: Mapping[str, Any]) -> Iterator[tuple[int, int, float]]:
    """In characters, with their scores. Several spans of tokens may be the same words, so more than `top_k` count."""
    if not (count := len(starts)):  # a context of white space
        yield 0, 0, 0.0
    firsts, extra = np.nonzero(np.add.outer(np.arange(count), np.arange(min(params["max_answer_len"], count))) < count)
    scores = starts[firsts] * ends[firsts + extra]
    offsets, words = window.offsets, window.words
    for best in np.argsort(-scores, kind="stable")[
        : params["top_k"] * 2 + 10 if params["align_to_words"] else params["top_k"]
    ]:
        first, last = firsts[best], firsts[best] + extra[best]
        if params["align_to_words"]:
            first, last = words.index(words[first]), count - 1 - words[::-1].index(words[last])
        yield offsets[first][0], offsets[last][1], float(scores[best])
