"""Nothing is cut without a word: the reply names the rows that were, and a request may forbid it."""

from collections.abc import Callable, Sequence
from typing import Any

from v2serve.envelopes import InvalidRequest, Param, Request

TRUNCATE = Param(True, per_row=True)
# The note is kept among the request's params, which reach `finish` even across feeders.
_NOTE = "truncated rows"


def note_cuts(request: Request, rows: Sequence[int], problem: Callable[[int], str]) -> None:
    if rows and not request.params.get("truncate", True):
        raise InvalidRequest(f"{problem(rows[0])}, and 'truncate' is false")
    if rows:
        request.params[_NOTE] = sorted({*rows, *request.params.get(_NOTE, ())})


def noted_cuts(request: Request) -> dict[str, Any]:
    """Returns the reply's parameters that name the rows which were cut."""
    rows = request.params.get(_NOTE)
    return {"truncated": True, "truncated_rows": ",".join(map(str, rows))} if rows else {}
