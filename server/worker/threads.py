"""How many threads a worker computes with, and how they are stopped for a fork."""

import os
from contextlib import suppress

import torch
from threadpoolctl import ThreadpoolController, threadpool_limits

_OMP_PAUSE_HARD = 2
_is_chosen_by_handler = False


def size_blas_threads() -> None:
    """numpy read its variable in the fork server, which gave it one thread so that it could fork."""
    count = os.environ.get("OPENBLAS_NUM_THREADS", "")
    if count.isdecimal() and int(count) > 1:
        threadpool_limits(int(count), user_api="blas")


def keep_threads() -> None:
    """The handler has set a number of threads, which the front must not change."""
    global _is_chosen_by_handler
    _is_chosen_by_handler = True


def use_threads(count: int) -> None:
    if not _is_chosen_by_handler:
        torch.set_num_threads(count)


def start_torch_pool(count: int | None = None) -> None:
    """torch has a second pool, which it sizes once in each process. That one is safe to leave behind at a fork."""
    torch.set_num_threads(count or torch.get_num_threads())


def stop_openmp() -> None:
    """OpenMP would wait for ever for threads that a fork has left behind. They start again at their next use."""
    for library in ThreadpoolController().select(user_api="openmp").lib_controllers:
        with suppress(AttributeError):
            library.dynlib.omp_pause_resource_all(_OMP_PAUSE_HARD)
