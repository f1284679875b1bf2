"""The table of pipeline tasks: the options that a request may set, and the tensors that the results become."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from v2serve.handlers import InvalidRequest, Param, Ragged, Spec

MAX_LABELS = 64
_TEXTS, _SCORES, _COUNTS = Spec("BYTES", [-1, -1]), Spec("FP32", [-1, -1]), Spec("INT64", [-1, -1])


@dataclass(frozen=True)
class Task:
    auto_class: str
    endings: tuple[str, ...]
    """The endings of the architectures that mean this task."""
    params: Mapping[str, Param] = field(default_factory=dict)
    """A `per_row` option is applied to the results, so it does not split batches."""
    outputs: Mapping[str, Spec] = field(default_factory=dict)
    """A task with none answers in JSON."""
    name_results: Callable[[list[Any], Mapping[str, Any]], dict[str, Any]] | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Each call of the pipeline gets these options."""
    takes_images: bool = False
    cuts: bool = False
    """Whether the pipeline shortens a text that is too long. The other tasks refuse it."""


def _table(results: list[Any], **keys: str) -> dict[str, Any]:
    return {name: [[entry[key] for entry in row] for row in results] for name, key in keys.items()}


def _classes(results: list[Any], params: Mapping[str, Any]) -> dict[str, Any]:
    return _table([row[: params["top_k"]] for row in results], label="label", score="score")


def _fillings(results: list[Any], params: Mapping[str, Any]) -> dict[str, Any]:
    best = [row[: params["top_k"]] for row in results]
    return _table(best, token="token", token_str="token_str", sequence="sequence", score="score")


def _entities(results: list[Any], params: Mapping[str, Any]) -> dict[str, Any]:
    entity = "entity" if params["aggregation_strategy"] == "none" else "entity_group"
    table = _table(results, entity=entity, word="word", score="score", start="start", end="end")
    return {name: Ragged(rows) for name, rows in table.items()}


def _answers(results: list[Any], params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: Ragged(rows) for name, rows in _table(results, **{name: name for name in _ANSWER_OUTPUTS}).items()}


def _with_lengths(outputs: Mapping[str, Spec]) -> dict[str, Spec]:
    return {**outputs, **{f"{name}_lengths": Spec("INT64", [-1]) for name in outputs}}


def _zero_shot(results: list[Any], params: Mapping[str, Any]) -> dict[str, Any]:
    return {"label": [row["labels"] for row in results], "score": [row["scores"] for row in results]}


def check_labels(params: Mapping[str, Any]) -> None:
    if not 0 < len(labels_of(params)) <= MAX_LABELS:
        raise InvalidRequest(f"parameter 'candidate_labels': expected 1 to {MAX_LABELS} labels")
    # The pipeline calls str.format on it, which would follow attributes and honour huge widths.
    if not re.fullmatch(r"[^{}]*\{\}[^{}]*", params["hypothesis_template"]):
        raise InvalidRequest("parameter 'hypothesis_template': expected text with one {} and no other braces")


def labels_of(params: Mapping[str, Any]) -> list[str]:
    """One string is a list with commas, as it is to the pipeline."""
    given = params["candidate_labels"]
    return [label.strip() for label in given[0].split(",") if label.strip()] if len(given) == 1 else list(given)


_ENTITY_OUTPUTS = {"entity": _TEXTS, "word": _TEXTS, "score": _SCORES, "start": _COUNTS, "end": _COUNTS}
_ANSWER_OUTPUTS = {"answer": _TEXTS, "score": _SCORES, "start": _COUNTS, "end": _COUNTS}
_MAX_FILLINGS = 50

TASKS = {
    "zero-shot-classification": Task(
        "AutoModelForSequenceClassification",
        (),
        {
            "candidate_labels": Param([]),
            "hypothesis_template": Param("This example is {}."),
            "multi_label": Param(False),
        },
        {"label": _TEXTS, "score": _SCORES},
        _zero_shot,
        cuts=True,
    ),
    "text-classification": Task(
        "AutoModelForSequenceClassification",
        ("ForSequenceClassification",),
        {
            "top_k": Param(1, per_row=True, minimum=1),
            "function_to_apply": Param(None, type=str, choices=("sigmoid", "softmax", "none")),
        },
        {"label": _TEXTS, "score": _SCORES},
        _classes,
        cuts=True,
    ),
    "token-classification": Task(
        "AutoModelForTokenClassification",
        ("ForTokenClassification",),
        {
            "aggregation_strategy": Param("none", choices=("none", "simple", "first", "average", "max")),
            "ignore_labels": Param(["O"]),
        },
        _with_lengths(_ENTITY_OUTPUTS),
        _entities,
        cuts=True,
    ),
    "question-answering": Task(
        "AutoModelForQuestionAnswering",
        ("ForQuestionAnswering", "ForQuestionAnsweringSimple"),
        {
            "top_k": Param(1, minimum=1, maximum=50),
            "max_answer_len": Param(15, minimum=1),
            "handle_impossible_answer": Param(False),
            "align_to_words": Param(True),
        },
        _with_lengths(_ANSWER_OUTPUTS),
        _answers,
        cuts=True,
    ),
    "fill-mask": Task(
        "AutoModelForMaskedLM",
        ("ForMaskedLM",),
        {"top_k": Param(5, per_row=True, minimum=1, maximum=_MAX_FILLINGS), "targets": Param(None, type=list)},
        {"token": _COUNTS, "token_str": _TEXTS, "sequence": _TEXTS, "score": _SCORES},
        _fillings,
        {"top_k": _MAX_FILLINGS},
    ),
    "feature-extraction": Task("AutoModel", ("Model",), fixed={"truncation": True}, cuts=True),
    "text-generation": Task("AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel")),
    "image-classification": Task(
        "AutoModelForImageClassification",
        ("ForImageClassification",),
        {"top_k": Param(5, minimum=1)},
        takes_images=True,
    ),
    "object-detection": Task(
        "AutoModelForObjectDetection",
        ("ForObjectDetection",),
        {"threshold": Param(0.5, minimum=0, maximum=1)},
        takes_images=True,
    ),
    "image-feature-extraction": Task("AutoModel", (), {"pool": Param(False)}, takes_images=True),
}


def guess_task(config: Any) -> str:
    kind = (config.architectures or [""])[0]
    if any(label.lower().startswith("entail") for label in config.label2id or ()):
        return "zero-shot-classification"
    matches = [(len(ending), name) for name, task in TASKS.items() for ending in task.endings if kind.endswith(ending)]
    if not matches:
        raise ValueError(
            f"no pipeline task is known for a {kind or config.model_type}: set handler.task to one of {list(TASKS)}"
        )
    return max(matches)[1]
