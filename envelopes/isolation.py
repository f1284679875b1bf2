"""Finds the requests that make a shared call fail, so that the others still get their answers."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# What user code may raise without ending the worker. A stray sys.exit() is among them.
HANDLER_FAULTS = (Exception, SystemExit)
MAX_BISECTIONS = 8
# This list grows in the child at each fork. Calling getpid at each hook would cost a system call.
_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


def in_this_process(hook: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a user's code. A child that it has forked ends on leaving it, or would go on to answer requests too."""
    forks = len(_forks)
    try:
        result = hook(*arguments)
    except BaseException as error:
        if len(_forks) != forks:
            _end_child(error)
        raise
    if len(_forks) != forks:
        _end_child(SystemExit())
    return result


def _end_child(error: BaseException) -> NoReturn:
    status = error.code if isinstance(error, SystemExit) else 1
    with suppress(Exception):
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        sys.stdout.flush()
    os._exit(status & 255 if isinstance(status, int) else int(status is not None))


class Search:
    """Bisects a batch to find why it failed. After MAX_BISECTIONS, what fails again is run one item at a time.

    That caps the retries at len(items) + 2 * MAX_BISECTIONS without failing an innocent item.
    """

    def __init__(self) -> None:
        self._bisections = 0

    def split(self, failed: list[Item]) -> list[list[Item]]:
        if self._bisections == MAX_BISECTIONS:
            return [[item] for item in failed]
        self._bisections += 1
        return [failed[: len(failed) // 2], failed[len(failed) // 2 :]]


def run_isolating(
    items: list[Item],
    attempt: Callable[[list[Item]], None],
    fail: Callable[[Item, BaseException], None],
    *,
    retry: bool = True,
) -> None:
    """Attempts the items together, and the parts of a failed attempt again. Only a lone item is failed."""
    pending, search = [items], Search()
    while pending:
        group = pending.pop()
        try:
            attempt(group)
        except HANDLER_FAULTS as error:
            if len(group) > 1 and retry:
                pending += reversed(search.split(group))
            else:
                for item in group:
                    fail(item, error if len(group) == 1 else shared_fault(error))


def drop_tracebacks(error: BaseException) -> None:
    """A kept error and its frames hold each other, and with them a batch's tensors, until a garbage collection."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen.add(id(error))
            error.with_traceback(None)  # not by assignment, which a frozen dataclass refuses
            pending += [linked for linked in (error.__cause__, error.__context__) if linked is not None]


def shared_fault(error: BaseException) -> Exception:
    """The error may quote one request, so the others must not be shown it."""
    fault = RuntimeError("a batch failed, and this handler does not allow retries (`retry` in its class or its YAML)")
    fault.__cause__ = error
    return fault
