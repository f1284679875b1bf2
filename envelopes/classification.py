"""Triton's classification extension: an output's best classes, as `value:index[:label]`, in place of the output."""

import math
from functools import cache
from pathlib import Path

import numpy as np

from v2serve.common.archive_info import INFO_FILE, READY_MADE, ArchiveInfo

from .datatypes import FLOATS, objects, widen
from .errors import InvalidRequest, Kind, V2Error, show
from .labels import Labels, read_labels
from .limits import active_limits
from .messages import Parameters, Request, Tensor
from .params import Param

_COUNT = Param(0, minimum=0)


def class_count(output: str, parameters: Parameters) -> int:
    """The number of classes that a request asks for in this output, or 0."""
    if "classification" not in parameters:
        return 0
    try:
        return int(_COUNT.read("classification", Request({}, None, parameters)))
    except InvalidRequest as error:
        raise InvalidRequest(f"output {show(output)}: {error}") from None


def classified(tensor: Tensor, count: int, is_batched: bool, folder: str | None, is_only_output: bool) -> Tensor:
    """The labels in `folder` are for the model's only output, or for those with as many classes."""
    if tensor.datatype in ("BYTES", "BOOL"):
        raise InvalidRequest(f"output {show(tensor.name)}: classification needs numbers, but it is {tensor.datatype}")
    rows = tensor.shape[:1] if is_batched else ()
    classes = math.prod(tensor.shape[len(rows) :])
    count = min(count, classes)
    scores = widen(tensor.data).reshape(math.prod(rows), classes)
    active_limits.get().check_strings(len(scores) * count)
    is_float = tensor.datatype in FLOATS
    ranked = np.where(np.isnan(scores), np.inf, -scores) if is_float else ~scores  # negating an integer can overflow
    best = np.argsort(ranked, axis=1, kind="stable")[:, :count]
    labels = _names(folder, tensor.name, classes, is_only_output) if folder else []
    texts = []
    for value, index in zip(np.take_along_axis(scores, best, 1).ravel().tolist(), best.ravel().tolist(), strict=True):
        text = f"{value:f}:{index}" if is_float else f"{value}:{index}"
        if labels:
            text += f":{labels[index]}"
        texts.append(text.encode())
    return Tensor(tensor.name, "BYTES", objects(texts).reshape(*rows, count))


def _names(folder: str, output: str, classes: int, is_only_output: bool) -> list[str]:
    try:
        labels = _labels(folder)
        if labels and is_only_output:
            labels.require_count(classes, f"the output {show(output)}")
    except ValueError as error:
        raise V2Error(Kind.INTERNAL, f"the model's classes cannot be named: {error}") from None
    return labels.names if labels and len(labels.names) == classes else []


@cache
def _labels(folder: str) -> Labels | None:
    info = Path(folder, INFO_FILE)
    if info.is_file():
        handler = ArchiveInfo.parse(info.read_text(encoding="utf-8")).handler
        if handler in READY_MADE and handler != "module":
            return None  # their scores are sorted, or are not of classes, so a score's place names no class
    return read_labels(Path(folder))
