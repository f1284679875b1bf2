"""torch's paged flash attention for the stand-in device, with the conditions that its CUDA source sets."""

from contextlib import contextmanager
from itertools import pairwise

import torch


@contextmanager
def paged_attention_on_the_cpu(pages_in_order=False):
    """`pages_in_order` makes a faulty kernel, which reads a row's pages in the order of their numbers."""

    def kernel(query, key, value, query_starts, key_starts, max_q, max_k, dropout, is_causal, debug, **options):
        table, lengths = options["block_table"], options["seqused_k"]
        assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
        assert key.shape == value.shape and key.shape[1] % 256 == 0 and key.shape[3] % 8 == 0
        assert all(t.dtype == torch.int32 and t.is_contiguous() for t in (query_starts, key_starts, table, lengths))
        assert len(table) == len(lengths) == len(query_starts) - 1 == len(key_starts) - 1
        result, left = torch.zeros_like(query), options["window_size_left"]
        for row, (start, end) in enumerate(pairwise(query_starts.tolist())):
            length = int(lengths[row])
            if not 0 < end - start <= length:  # the stand-in first runs each operation on junk
                continue
            assert end - start <= max_q and length <= max_k and options["window_size_right"] == 0
            pages = table[row, : -(-length // key.shape[1])]
            pages = pages.sort().values if pages_in_order else pages
            seen = [pool[pages].flatten(0, 1)[:length].transpose(0, 1).float() for pool in (key, value)]
            behind = torch.arange(length - end + start, length)[:, None] - torch.arange(length)
            result[start:end] = torch.nn.functional.scaled_dot_product_attention(
                query[start:end].transpose(0, 1).float(),
                *seen,
                (behind >= 0) & (behind <= (length if left < 0 else left)),
                scale=options.get("scale"),
                enable_gqa=True,
            ).transpose(0, 1)
        return result, torch.zeros(query.shape[1], len(query)), torch.zeros(2), torch.zeros(()), torch.zeros(0)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", kernel, "CPU")
        yield
