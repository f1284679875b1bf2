"""The check at load that a model gives the same bits alone and in a batch, on this processor."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

logger = logging.getLogger("v2serve")


def is_equal_to_the_bit(run: Callable[[Sequence[int]], Sequence[Tensor] | Tensor], samples: int) -> bool:
    """`run` takes the numbers of some samples, runs them as one batch, and returns a result for each.

    Each sample runs alone, and then in batches on several counts of threads, as a worker's share of the cores changes.
    """
    usual, everything = torch.get_num_threads(), list(range(samples))
    # Three threads divide most sizes unevenly.
    batches = [(1, everything[::-1]), (3, everything), (3, [0])]
    if usual not in (1, 3):
        batches += [(usual, everything[1:]), (usual, [0])]

    @torch.inference_mode()
    def compare() -> bool:
        try:
            torch.set_num_threads(1)
            alone = [run([sample])[0].clone() for sample in everything]
            for threads, batch in batches:
                torch.set_num_threads(threads)
                if not all(torch.equal(result, alone[n]) for n, result in zip(batch, run(batch), strict=True)):
                    return False
            return True
        finally:
            torch.set_num_threads(usual)

    # OpenMP's threads end with the thread that started them. Left alive, they would hang a forked worker.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(compare).result()
        except Exception as error:
            logger.warning("could not check for equality to the bit: %s: %s", type(error).__name__, error)
            return False
