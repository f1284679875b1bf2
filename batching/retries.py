"""Runs the rows of a failed forward again in smaller groups, so that only the request that caused it fails."""

import re
from collections import deque
from dataclasses import dataclass

import torch

from v2serve.envelopes.isolation import Search, shared_fault

from .job import Job, Piece

# Only torch's caching allocator raises OutOfMemoryError. The driver, cuBLAS, cuDNN, cuFFT, Triton, TorchScript and the
# CPU's allocator raise a RuntimeError.
_NO_MEMORY = re.compile(
    r"\b(CUDA|HIP)\b.{0,20}out of memory|_ERROR_OUT_OF_MEMORY|_ALLOC(ATION)?_FAILED|can't allocate memory|bad_alloc"
)


@dataclass(slots=True)
class Launch:
    """The rows of one forward, or of one `join`."""

    pieces: list[Piece]
    graphed: bool = False
    search: Search | None = None
    """Set once these rows have been in a forward that failed."""


class Retries:
    def __init__(self, is_allowed: bool) -> None:
        self.is_allowed = is_allowed
        self.pending: deque[Launch] = deque()

    def next_launch(self) -> Launch | None:
        while self.pending:
            launch = self.pending.popleft()
            launch.pieces = [piece for piece in launch.pieces if not piece.job.closed]
            if launch.pieces:
                return launch
        return None

    def split(self, failed: Launch, error: BaseException, was_shared: bool = False) -> list[tuple[Job, BaseException]]:
        """Queues the retries, which use no graph. Where there are none, it returns the jobs that fail.

        `was_shared` says that the forward also held rows of other jobs, which have since ended.
        """
        pieces, search = failed.pieces, failed.search or Search()
        rows = sum(len(piece.rows) for piece in pieces)
        if self.is_allowed and is_out_of_memory(error) and rows > 1:
            groups = _halves(pieces, rows // 2)
        elif self.is_allowed and len(pieces) > 1:
            groups = search.split(pieces)
        elif failed.graphed or (was_shared and self.is_allowed):  # the padding, or a row that ended, may be the cause
            groups = [pieces]
        elif was_shared or len(pieces) > 1:
            return [(piece.job, shared_fault(error)) for piece in pieces]
        else:
            return [(piece.job, error) for piece in pieces]
        self.pending.extendleft(Launch(group, search=search) for group in reversed(groups))
        return []


def is_out_of_memory(error: BaseException) -> bool:
    """Also looks at the errors that led to this one, as a library or a failed clean-up may have wrapped it."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        if isinstance(link, MemoryError | torch.OutOfMemoryError):
            return True
        if isinstance(link, RuntimeError) and _NO_MEMORY.search(str(link)):
            return True
        seen.add(id(link))
        link = link.__cause__ or link.__context__
    return False


def _halves(pieces: list[Piece], first_rows: int) -> list[list[Piece]]:
    first, second = [], []
    for piece in pieces:
        taken, left = piece.rows[:first_rows], piece.rows[first_rows:]
        if taken:
            first.append(Piece(piece.job, taken))
        if left:
            second.append(Piece(piece.job, left))
        first_rows -= len(taken)
    return [first, second]
