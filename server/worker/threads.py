"""How many threads a worker computes with."""

import os

from threadpoolctl import threadpool_limits


def size_blas_threads() -> None:
    """numpy read its variable in the fork server, which gave it one thread so that it could fork."""
    count = os.environ.get("OPENBLAS_NUM_THREADS", "")
    if count.isdecimal() and int(count) > 1:
        threadpool_limits(int(count), user_api="blas")
