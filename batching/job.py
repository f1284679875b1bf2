"""One request's prepared rows, and what has come back for them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import sub
from typing import Any

import numpy as np
import torch

from v2serve.envelopes.datatypes import Array, objects
from v2serve.envelopes.errors import InvalidRequest, Kind, Mismatch, V2Error
from v2serve.envelopes.messages import Request, Tensor
from v2serve.envelopes.outputs import from_torch, is_mapping, to_array

from .ragged import Joined, Ragged, unify


class Job:
    """Most fields are rarely set, so they have their defaults on the class: a job is made for every request."""

    lengths: Sequence[int] = ()
    """Where inputs are ragged, the longest in each row."""
    packed = False
    """Whether all the ragged inputs are packed."""
    parts: list[tuple["Rows", dict[str, Any]]] | None = None
    """The outputs of each forward that held some of its rows."""
    checked_outputs: dict[str, Array] | None = None
    """Takes the place of `parts`, if one forward held all its rows and gave just what the signature declares."""
    notes: dict[str, Any] | None = None
    """Parameters for the reply."""
    error: BaseException | None = None
    failed_hook = ""
    rows_done = 0
    began_at = 0.0
    """When its first forward began."""
    waiting_since = 0.0
    """When open rows first kept it from running."""
    closed = False
    """Whether it has all its parts, has failed, or was dropped."""
    paused = False
    """Whether its caller is behind with reading its chunks."""
    session = 0
    state: dict[str, Any] | None = None
    """The number of its session, and that session's state."""
    load_request: Callable[[], Request] | None = None
    """Set while `request` holds only its params and outputs. Few forwards read more, so a runner leaves it packed."""

    def __init__(self, request: Request, inputs: dict[str, Array | Joined], rows: int, key: Hashable) -> None:
        self.request = request
        self.inputs = inputs
        self.rows = rows
        self.key = key
        """Jobs with equal keys can share a forward."""

    def fail(self, error: BaseException, hook: str) -> None:
        self.error, self.failed_hook = error, hook

    def count_done(self, rows: int) -> bool:
        """Returns whether these were its last rows, which closes it."""
        self.rows_done += rows
        if self.closed or self.rows_done < self.rows:
            return False
        self.closed = True
        return True

    def waited(self, now: float, last_progress: float) -> float:
        """Seconds for which it has been kept from running, while nothing moved that it waits for."""
        self.waiting_since = self.waiting_since or now
        return now - max(self.waiting_since, last_progress)

    def whole_request(self) -> Request:
        if self.load_request:
            self.request, self.load_request = self.load_request(), None
        return self.request


Rows = range | list[int]


@dataclass(slots=True, eq=False)
class Piece:
    """The rows that one job has in one forward."""

    job: Job
    rows: Rows

    def select(self, values: Any) -> Any:
        if len(self.rows) == self.job.rows:
            return values
        if isinstance(self.rows, range):
            return values[self.rows.start : self.rows.stop]
        return values[self.rows]


def make_job(request: Request, prepared: object, splitting: list[str], batched: bool) -> Job:
    """`prepared` is what `prepare` returned, and `splitting` names the parameters that all rows of a forward share."""
    if not is_mapping(prepared) or not prepared:
        raise V2Error(Kind.INTERNAL, f"expected prepare to return a dict of named rows, got {type(prepared).__name__}")
    inputs: dict[str, Array | Joined] = {}
    counts: dict[str, int | None] = {}
    forms, ragged = [], []
    for name, value in prepared.items():
        try:
            inputs[name] = rows = _as_rows(value)
        except (Mismatch, ValueError) as error:
            raise V2Error(Kind.INTERNAL, f"prepare's {name!r}: {error}") from error
        forms.append((name, _form(rows)))
        if isinstance(rows, Joined):
            ragged.append(rows)
        counts[name] = count = len(rows) if isinstance(rows, Joined) or rows.ndim else None
    if not batched:
        return Job(request, inputs, 1, object())
    if count is None or len(set(counts.values())) > 1:
        problem = f"expected the same number of rows, on the first axis, in each input, got {counts}"
        sent = {tensor.shape[:1] for tensor in request.inputs.values()}
        raise InvalidRequest(problem) if len(sent) > 1 or () in sent else V2Error(Kind.INTERNAL, f"prepare: {problem}")
    # A request with no rows always runs alone, as it may fail alone where in a batch it would not.
    key = (frozenset(forms), *[exactly(request.params[name]) for name in splitting]) if count else object()
    job = Job(request, inputs, count, key)
    if ragged:
        each = [list(map(sub, rows.offsets[1:], rows.offsets)) for rows in ragged]
        job.lengths = each[0] if len(each) == 1 else list(map(max, *each))
        job.packed = all(rows.packed for rows in ragged)
    return job


def exactly(value: Any) -> Hashable:
    """A parameter's value as a key. To Python, the dicts {"a": 1} and {"a": true} would be equal."""
    return repr(value) if type(value) is dict else value


@lru_cache(64)
def _code(dtype: np.dtype[Any]) -> str:
    """Keys hold this, as a dtype itself is slow to unpickle, and its name slow to make."""
    return dtype.str


def _form(rows: Array | Joined) -> tuple[Hashable, ...]:
    if not isinstance(rows, Joined):
        return _code(rows.dtype), rows.shape[1:]
    return _code(rows.values.dtype), rows.values.shape[1:], repr(rows.pad), rows.side, rows.packed


def _as_rows(value: Any) -> Array | Joined:
    if not isinstance(value, Ragged):
        return _as_array(value)
    return Joined.of(unify([_as_array(row) for row in value.rows]), value)


def _as_array(value: Any) -> Array:
    """Python's numbers become what `torch.tensor` makes of them. Strings and other objects stay what they are."""
    if type(value) is np.ndarray and value.dtype.kind not in "US":
        return value
    if isinstance(value, Tensor):
        return value.data
    if isinstance(value, torch.Tensor):
        return from_torch(value)
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, object if value.dtype.kind in "US" else None)
    leaf = value
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if isinstance(leaf, np.ndarray | np.number | np.bool_ | torch.Tensor):
        return to_array(value)
    if isinstance(leaf, int | float | list | tuple):
        array = to_array(value)
        return array.astype(np.float32 if array.size else np.int64) if array.dtype == np.float64 else array
    if not isinstance(value, list | tuple):
        return objects([value]).reshape(())
    return objects(list(value)) if leaf is value[0] else np.stack([_as_array(row) for row in value])
