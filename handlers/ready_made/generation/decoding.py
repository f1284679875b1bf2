"""Generation over the pooled cache: each step gives every row one token, and reads a piece of the new prompts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from v2serve.batching.fast_paths import require_same
from v2serve.batching.graphs import Recorder
from v2serve.batching.transfer import Event, Transfer
from v2serve.envelopes.datatypes import Array

from .generations import NO_STEP, Generation, OutputBuilder, Step
from .kv_cache import PooledModel, all_at_once, by_row
from .sampling import choose

_MIN_WIDTH = 128


@dataclass(slots=True, eq=False)
class _Row:
    generation: Generation
    start: int
    read: int = 0
    """How many of its tokens have been given to the model."""
    place: int = 0
    """The index of its newest token among those of the last step."""

    @property
    def unread(self) -> int:
        return len(self.generation.prompt) - self.read

    @property
    def needs_a_token(self) -> bool:
        return 0 <= -self.unread < self.generation.budget - 1 and not self.generation.is_over


def checked_pool(model: Any) -> PooledModel:
    """Raises unless two texts, read in pieces beside each other, get the logits that each gets alone."""
    pool, device = PooledModel(model), model.device
    first, second = [5, 6, 7, 8, 9, 10], [11, 12, 13]
    plain = [model(input_ids=torch.tensor([ids], device=device), use_cache=False).logits[0] for ids in (first, second)]

    def run(spans: list[tuple[int, int, int]], tokens: list[int], at_once: bool) -> torch.Tensor:
        places = [(before + offset, start) for start, before, count in spans for offset in range(count)]
        positions, starts = torch.tensor(places, device=device).T
        attend = all_at_once(positions, starts, 8) if at_once else by_row(spans)
        kept = torch.arange(1, len(tokens), device=device)
        return pool.forward(torch.tensor(tokens, device=device), positions, starts, attend, 0 if at_once else kept)

    tolerance = max(1e-3, 16 * torch.finfo(model.dtype).eps)
    require_same(run([(1, 0, 3)], first[:3], False), plain[0][1:3], tolerance)
    both = run([(20, 0, 2), (1, 3, 2)], second[:2] + first[3:5], False)
    require_same(both, torch.cat([plain[1][1:2], plain[0][3:5]]), tolerance)
    last = torch.stack([plain[0][-1], plain[1][-1]])
    require_same(run([(1, 5, 1), (20, 2, 1)], [first[-1], second[-1]], True), last, tolerance)
    return pool


class Decoder:
    """On a GPU each step is launched before the last one's tokens are read, as they are passed on in the device."""

    def __init__(
        self, pool: PooledModel, transfer: Transfer, builder: OutputBuilder, piece: int, with_graphs: bool
    ) -> None:
        """`piece` limits the prompt tokens in one step."""
        self._pool = pool
        self._transfer = type(transfer)(transfer.device)  # the runtime's buffers are in use for its batches
        self._builder = builder
        self._piece = piece
        self._waiting: dict[int, Generation] = {}
        self._rows: dict[int, _Row] = {}
        self._newest = torch.zeros(1, dtype=torch.int64, device=transfer.device)
        self._launched: tuple[list[Generation], list[Array], Event | None] | None = None
        self._graphs: dict[tuple[int, int], tuple[torch.Tensor, Callable[[], None], torch.Tensor]] = {}
        self._recorder = Recorder(self._transfer, with_graphs and transfer.is_gpu)

    def add(self, generation: Generation) -> None:
        self._waiting[generation.id] = generation

    def leave(self, rows: list[int]) -> None:
        for row_id in rows:
            self._waiting.pop(row_id, None)
            if row := self._rows.pop(row_id, None):
                row.generation.is_over = True
                self._pool.give_back(row.start)

    def step(self) -> Step:
        self._admit()
        before, self._launched = self._launched, None
        launched = self._launch()
        if self._transfer.is_gpu:
            launched, self._launched = before, launched
        if launched is None:
            return NO_STEP
        generations, chosen, event = launched
        if event:
            event.synchronize()
        return self._builder.build(generations, [array.copy() for array in chosen]) if generations else NO_STEP

    def _admit(self) -> None:
        """Rows get their cache in order of arrival, so that a large one cannot starve."""
        for generation in list(self._waiting.values()):
            start = self._pool.take(len(generation.prompt) + generation.budget - 1)
            if start is None:
                break
            self._rows[generation.id] = _Row(self._waiting.pop(generation.id), start)

    def _pieces(self) -> dict[_Row, int]:
        """Short prompts go first, but half of a step is for the oldest."""
        unread = [row for row in self._rows.values() if row.unread > 0]
        pieces = {row: min(row.unread, -(-self._piece // 2)) for row in unread[:1]}
        left = self._piece - sum(pieces.values())
        for row in sorted(unread, key=lambda row: row.unread):
            if count := min(left, row.unread - pieces.get(row, 0)):
                pieces[row], left = pieces.get(row, 0) + count, left - count
        return pieces

    def _launch(self) -> tuple[list[Generation], list[Array], Event | None] | None:
        going, pieces = [row for row in self._rows.values() if row.needs_a_token], self._pieces()
        if not (going or pieces):
            return None
        answering = going + [row for row, count in pieces.items() if count == row.unread]
        if self._transfer.is_gpu:
            parts = [self._decode(going)] if going else []
            if pieces:
                parts.append(self._read([], pieces))
            logits = torch.cat(parts)
        else:  # in one pass, as reading the weights is most of a step
            logits = self._read(going, pieces)
        for row in going:
            row.read += 1
        for row, count in pieces.items():
            row.read += count
        for place, row in enumerate(answering):
            row.place = place
        chosen = choose(logits, [row.generation.sampler for row in answering]) if answering else []
        if chosen:
            self._newest = chosen[0]
        return [row.generation for row in answering], *self._transfer.fetch(chosen)

    def _read(self, going: list[_Row], pieces: dict[_Row, int]) -> torch.Tensor:
        """The logits of the rows that go on, and then of those whose prompt ends."""
        columns = [(row.place, row.read, row.start) for row in going]
        kept = list(range(len(going)))
        for row, count in pieces.items():
            columns += [(row.generation.prompt[at], at, row.start) for at in range(row.read, row.read + count)]
            if count == row.unread:
                kept.append(len(columns) - 1)
        tokens, positions, starts = self._send("pieces", np.array(columns).T)
        tokens = torch.cat([self._newest[tokens[: len(going)]], tokens[len(going) :]])
        spans = [(row.start, row.read, count) for row, count in (dict.fromkeys(going, 1) | pieces).items()]
        logits = self._pool.forward(tokens, positions, starts, by_row(spans), self._send("kept", np.array(kept or [0])))
        return logits[: len(kept)]

    def _decode(self, going: list[_Row]) -> torch.Tensor:
        rows = 1 << (len(going) - 1).bit_length() if len(going) <= 16 else -(-len(going) // 16) * 16
        width = max(_MIN_WIDTH, 1 << max(row.read for row in going).bit_length())
        columns = [(row.place, row.read, row.start) for row in going] + [(0, 0, 0)] * (rows - len(going))
        sent = self._send("going", np.array(columns).T)
        inputs = torch.cat([self._newest[sent[0]][None], sent[1:]])

        def run(packed: torch.Tensor) -> torch.Tensor:
            tokens, positions, starts = packed
            return self._pool.forward(tokens, positions, starts, all_at_once(positions, starts, width), 0)

        graphs = self._graphs
        if self._recorder.usable and (rows, width) in graphs:
            static, replay, logits = graphs[rows, width]
            static.copy_(inputs)
            replay()
            return logits[: len(going)]
        eager = run(inputs)[: len(going)]
        if self._recorder.is_due((rows, width)):

            def record() -> None:
                """Records on filler, so that a value read on the host while recording shows as a difference."""
                static = torch.zeros_like(inputs)
                graphs[rows, width] = (static, *self._transfer.record(lambda: run(static)))
                require_same(self._decode(going), eager, max(2e-3, 4 * torch.finfo(eager.dtype).eps))

            if not self._recorder.passes((rows, width), record):
                graphs.pop((rows, width), None)
            if not self._recorder.usable:
                graphs.clear()
        return eager

    def _send(self, slot: str, values: Array) -> torch.Tensor:
        buffer = self._transfer.buffer(slot, values.shape, np.dtype(np.int64))
        buffer[...] = values
        return self._transfer.send(buffer)
