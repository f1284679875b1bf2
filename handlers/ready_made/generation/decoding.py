"""Generation over the pooled cache: each step gives every row one token, and reads a piece of the new prompts."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from v2serve.batching.fast_paths import require_same
from v2serve.batching.graphs import Recorder
from v2serve.batching.transfer import Event, Transfer
from v2serve.envelopes.datatypes import Array

from .attention import FILLER, Span
from .generations import NO_STEP, Generation, OutputBuilder, Step
from .kv_cache import PooledModel
from .sampling import choose
from .scheduler import Row, Scheduler


class Decoder:
    """On a GPU each forward is launched before the last one's tokens are read, as they are passed on in the device."""

    def __init__(
        self, pool: PooledModel, scheduler: Scheduler, transfer: Transfer, builder: OutputBuilder, with_graphs: bool
    ) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._transfer = type(transfer)(transfer.device)  # the runtime's buffers are in use for its batches
        self._builder = builder
        self._newest = torch.zeros(1, dtype=torch.int64, device=transfer.device)
        self._chosen: tuple[list[Row], list[Array], Event | None] = [], [], None
        self._graphs: dict[Hashable, tuple[Tensor, Callable[[], None], Tensor]] = {}
        self._recorder = Recorder(self._transfer, with_graphs and transfer.is_gpu)

    def add(self, generation: Generation) -> None:
        self._scheduler.add(generation)

    def leave(self, rows: list[int]) -> None:
        for row_id in rows:
            self._scheduler.remove(row_id)

    def step(self) -> Step:
        going, pieces = self._scheduler.next_step()
        answering = going + [row for row, count in pieces.items() if count == row.unread]
        logits = self._forward(going, pieces)
        for row, count in (dict.fromkeys(going, 1) | pieces).items():
            row.computed += count
            self._scheduler.publish(row)
        if not self._transfer.is_gpu:
            self._choose(answering, logits)
            return self._collect()
        step = self._collect()  # a grammar needs a row's last token before the next is chosen
        self._choose(answering, logits)
        return step

    def _choose(self, rows: list[Row], logits: list[Tensor]) -> None:
        if not logits:
            return
        chosen = []
        if rows:
            joined = torch.cat(logits) if self._transfer.is_gpu else logits[0]
            chosen = choose(joined, [row.generation.sampler for row in rows])
            self._newest = chosen[0]
        for place, row in enumerate(rows):
            row.place = place
            row.length += 1
        self._chosen = rows, *self._transfer.fetch(chosen)

    def _collect(self) -> Step:
        (rows, chosen, event), self._chosen = self._chosen, ([], [], None)
        if event:
            event.synchronize()
        if not rows:
            return NO_STEP
        for row, token, highest in zip(rows, chosen[0].tolist(), chosen[1].tolist(), strict=True):
            row.tokens.append(token)
            if not math.isfinite(highest):  # a token's NaN may have spread to the blocks before it
                self._scheduler.blocks.forget(row.blocks)
        return self._builder.build([row.generation for row in rows], [array.copy() for array in chosen])

    def _forward(self, going: list[Row], pieces: dict[Row, int]) -> list[Tensor]:
        """The logits of the rows that go on, and then of those whose prompt ends."""
        logits = []
        if not self._transfer.is_gpu:  # in one pass, as reading the weights is most of a step
            pieces = dict.fromkeys(going, 1) | pieces
        elif going:
            logits.append(self._decode(going))
        if pieces:
            logits.append(self._read(pieces))
        return logits

    def _read(self, pieces: dict[Row, int]) -> Tensor:
        tokens: list[int] = []
        kept = []
        for row, count in pieces.items():
            tokens += row.tokens[row.computed : row.computed + count]
            if count == row.unread:
                kept.append(len(tokens) - 1)
        spans, attention = (
            [Span(row.blocks, row.computed, count) for row, count in pieces.items()],
            self._pool.for_prompts,
        )
        arrays = [np.array(tokens), np.array(kept or [0]), *self._pool.layout(spans, attention)]
        ids, places, *layout = _split(self._send("pieces", arrays), arrays)
        return self._pool.forward(ids, spans, attention, layout, places)[: len(kept)]

    def _decode(self, going: list[Row]) -> Tensor:
        count = 1 << (len(going) - 1).bit_length() if len(going) <= 16 else -(-len(going) // 16) * 16
        filler, attention = count - len(going), self._pool.for_steps
        spans = [Span(row.blocks, row.computed, 1) for row in going] + [FILLER] * filler
        # A token that has not reached the host yet is named by its place, as a negative number.
        tokens = [row.tokens[row.computed] if row.computed < len(row.tokens) else -1 - row.place for row in going]
        arrays = [np.array(tokens + [0] * filler), *self._pool.layout(spans, attention)]
        sent = self._send("going", arrays)
        named = sent[:count]
        inputs = torch.cat([torch.where(named < 0, self._newest[(-1 - named).clamp(min=0)], named), sent[count:]])

        def run(packed: Tensor) -> Tensor:
            ids, *layout = _split(packed, arrays)
            return self._pool.forward(ids, spans, attention, layout, 0)

        return self._replayed(run, inputs, tuple(array.shape for array in arrays))[: len(going)]

    def _replayed(self, run: Callable[[Tensor], Tensor], inputs: Tensor, shapes: Hashable) -> Tensor:
        graphs = self._graphs
        if self._recorder.usable and shapes in graphs:
            static, replay, logits = graphs[shapes]
            static.copy_(inputs)
            replay()
            return logits
        eager = run(inputs)
        if self._recorder.is_due(shapes):

            def record() -> None:
                """Records on zeros, so that a value read on the host while recording shows as a difference."""
                static = torch.zeros_like(inputs)
                graphs[shapes] = (static, *self._transfer.record(lambda: run(static)))
                require_same(self._replayed(run, inputs, shapes), eager, max(2e-3, 4 * torch.finfo(eager.dtype).eps))

            if not self._recorder.passes(shapes, record):
                graphs.pop(shapes, None)
            if not self._recorder.usable:
                graphs.clear()
        return eager

    def _send(self, slot: str, arrays: Sequence[Array]) -> Tensor:
        buffer = self._transfer.buffer(slot, [sum(array.size for array in arrays)], np.dtype(np.int64))
        np.concatenate(arrays, axis=None, out=buffer)
        return self._transfer.send(buffer)


def _split(packed: Tensor, arrays: Sequence[Array]) -> list[Tensor]:
    parts = packed.split_with_sizes([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
