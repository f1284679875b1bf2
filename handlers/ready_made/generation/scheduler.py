"""Decides which rows hold blocks of the cache, and which of their tokens each step reads. No tensors."""

from dataclasses import dataclass, field

from .blocks import Blocks, block_digest, scope_digest
from .generations import Generation

# A row waits for another to compute their common prefix only if that saves at least this many blocks.
_MIN_AWAITED_BLOCKS = 4


@dataclass(slots=True, eq=False)
class Row:
    generation: Generation
    tokens: list[int]
    """The prompt and the answer so far."""
    length: int
    """How many tokens it has. On a GPU the newest may not have reached `tokens` yet."""
    blocks: list[int] = field(default_factory=list)
    """Is empty while the row waits."""
    digests: list[bytes] = field(default_factory=list)
    """One for each full block of `tokens`, if prefixes are reused."""
    computed: int = 0
    """How many of its tokens have their keys and values in its blocks."""
    published: int = 0
    has_started: bool = False
    place: int = 0
    """The index of its newest token among those that the last step chose."""

    @property
    def unread(self) -> int:
        return self.length - self.computed

    @property
    def needs_a_token(self) -> bool:
        generation = self.generation
        return self.length < len(generation.prompt) + generation.budget and not generation.is_over


class Scheduler:
    """The oldest row always goes on. When blocks run out, the newest gives up its own, and is computed again later."""

    def __init__(self, blocks: Blocks, block_size: int, piece: int, reuses_prefixes: bool) -> None:
        """`piece` limits the prompt tokens in one step."""
        self.blocks = blocks
        self.rows: dict[int, Row] = {}
        """The oldest comes first."""
        self._size = block_size
        self._piece = piece
        self._reuses_prefixes = reuses_prefixes

    def add(self, generation: Generation) -> None:
        row = self.rows[generation.id] = Row(generation, list(generation.prompt), len(generation.prompt))
        self._extend_digests(row)

    def remove(self, row_id: int) -> None:
        row = self.rows.pop(row_id, None)
        if row:
            row.generation.is_over = True
            self._release(row)

    def next_step(self) -> tuple[list[Row], dict[Row, int]]:
        """The rows that read one token, and the others with how many each reads. All have the blocks for that."""
        rows = [row for row in self.rows.values() if row.needs_a_token]
        if not all(row.blocks for row in rows):
            self._admit(rows)
        for row in rows:
            if row.blocks and row.length > len(row.blocks) * self._size:
                self._grow(row)
        running = [row for row in rows if row.blocks]
        return [row for row in running if row.unread == 1], self._pieces([row for row in running if row.unread > 1])

    def publish(self, row: Row) -> None:
        """Offers the row's newly computed blocks for reuse."""
        self._extend_digests(row)
        while row.published < min(row.computed // self._size, len(row.digests)):
            self.blocks.publish(row.blocks[row.published], row.digests[row.published])
            row.published += 1

    def _extend_digests(self, row: Row) -> None:
        if not self._reuses_prefixes:
            return
        for start in range(len(row.digests) * self._size, len(row.tokens) - self._size + 1, self._size):
            previous = row.digests[-1] if row.digests else scope_digest(*row.generation.cache_scope)
            row.digests.append(block_digest(previous, row.tokens[start : start + self._size]))

    def _admit(self, rows: list[Row]) -> None:
        """Rows start in order of arrival, so that a large one cannot starve."""
        running = [row for row in rows if row.blocks]
        being_computed = {digest for row in running for digest in row.digests[row.published :]}
        for row in rows:
            if row.blocks:
                continue
            reusable = row.digests[: (row.length - 1) // self._size]  # the last token is read for its logits
            found = self.blocks.find(reusable)
            halfway = max((len(found) + len(reusable)) // 2, len(found) + _MIN_AWAITED_BLOCKS - 1)
            if halfway < len(reusable) and reusable[halfway] in being_computed:
                continue
            needed = -(-row.length // self._size) - len(found)
            # Each running row is left a block to grow into, or this one would soon be preempted.
            if needed + len(running) > self.blocks.available(beside=found):
                return
            self.blocks.share(found)
            self.blocks.note_misses(reusable[len(found) :])
            row.blocks = found + [self.blocks.take() for _ in range(needed)]
            row.published, row.computed = len(found), len(found) * self._size
            if not row.has_started:
                row.has_started, row.generation.cached_tokens = True, row.computed
            running.append(row)
            being_computed.update(row.digests[row.published :])

    def _grow(self, row: Row) -> None:
        for newest in reversed(self.rows.values()):
            if self.blocks.available():
                break
            self._release(newest)
            if newest is row:
                return
        row.blocks.append(self.blocks.take())

    def _release(self, row: Row) -> None:
        self.blocks.release(row.blocks)
        row.blocks, row.computed, row.published = [], 0, 0

    def _pieces(self, rows: list[Row]) -> dict[Row, int]:
        """Short prompts go first, but half of a step is for the oldest."""
        pieces = {row: min(row.unread, -(-self._piece // 2)) for row in rows[:1]}
        left = self._piece - sum(pieces.values())
        for row in sorted(rows, key=lambda row: row.unread):
            count = min(left, row.unread - pieces.get(row, 0))
            if count:
                pieces[row], left = pieces.get(row, 0) + count, left - count
        return pieces
