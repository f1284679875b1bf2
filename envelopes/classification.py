"""Triton's classification extension: an output's best classes, as `value:index[:label]`, in place of the output."""

import json
import math
from functools import cache
from pathlib import Path

import numpy as np

from .datatypes import FLOATS, objects, widen
from .errors import InvalidRequest, Kind, V2Error, show
from .limits import active_limits
from .messages import Parameters, Request, Tensor
from .params import Param

_COUNT = Param(0, minimum=0)
# Triton's usual file, with a label on each line, and TorchServe's.
_LINES, _BY_INDEX = "labels.txt", "index_to_name.json"


def class_count(output: str, parameters: Parameters) -> int:
    """Zero where none is asked for."""
    try:
        return (
            int(_COUNT.read("classification", Request({}, None, parameters))) if "classification" in parameters else 0
        )
    except InvalidRequest as error:
        raise InvalidRequest(f"output {show(output)}: {error}") from None


def classified(tensor: Tensor, count: int, is_batched: bool, folder: str | None, is_only_output: bool) -> Tensor:
    """The labels in `folder` are for the model's only output, or for those with as many classes."""
    if tensor.datatype in ("BYTES", "BOOL"):
        raise InvalidRequest(f"output {show(tensor.name)}: classification needs numbers, but it is {tensor.datatype}")
    rows = tensor.shape[:1] if is_batched else ()
    scores = widen(tensor.data).reshape(math.prod(rows), classes := math.prod(tensor.shape[len(rows) :]))
    active_limits.get().check_strings(len(scores) * (count := min(count, classes)))
    is_float = tensor.datatype in FLOATS
    ranked = np.where(np.isnan(scores), np.inf, -scores) if is_float else ~scores  # negating an integer can overflow
    best = np.argsort(ranked, axis=1, kind="stable")[:, :count]
    labels = _labels(folder) if folder else {}
    labels = labels if is_only_output or len(labels) == classes else {}
    texts = [
        f"{value:{'f' if is_float else 'd'}}:{index}" + (f":{labels[index]}" if labels.get(index) else "")
        for value, index in zip(
            np.take_along_axis(scores, best, 1).ravel().tolist(), best.ravel().tolist(), strict=True
        )
    ]
    return Tensor(tensor.name, "BYTES", objects([text.encode() for text in texts]).reshape(*rows, count))


@cache
def _labels(folder: str) -> dict[int, str]:
    if (file := Path(folder, _LINES)).is_file() or (file := Path(folder, _BY_INDEX)).is_file():
        try:
            text = (saved := file.read_bytes()).decode(json.detect_encoding(saved))
            if file.name == _LINES:
                return dict(enumerate(map(str.strip, text.rstrip().splitlines())))
            named = json.loads(text)  # ImageNet's has ["n01440764", "tench"]
            pairs = named.items() if isinstance(named, dict) else enumerate(named)
            return {int(index): str(own[-1] if isinstance(own, list) else own) for index, own in pairs}
        except (ValueError, TypeError, IndexError) as error:
            raise V2Error(Kind.INTERNAL, f"the archive's {file.name} cannot be read as labels: {error}") from None
    return {}
