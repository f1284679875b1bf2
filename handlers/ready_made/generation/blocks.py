"""Counts the users of each block of the KV cache, and finds a prefix's blocks by the digests of its tokens."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

FILLER_BLOCK = 0


def scope_digest(*scope: str) -> bytes:
    """The start of a chain of digests. Chains with different scopes share no block."""
    return hashlib.sha256(ascii(scope).encode()).digest()


def block_digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """A block's keys and values depend on every token before it, so its digest does too."""
    return hashlib.sha256(previous + array("q", tokens).tobytes()).digest()


class Blocks:
    """The blocks are numbered from 1. A block that no row uses is idle if it holds a prefix, and else it is free."""

    def __init__(self, count: int, working_set: int) -> None:
        """On a CPU a block takes memory from its first use. So past the `working_set`, prefixes are evicted first."""
        self.count = count
        self._working_set = working_set
        self.ever_used = 0
        self._users: Counter[int] = Counter()
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        """The least recently used comes first."""
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._evicted: OrderedDict[bytes, None] = OrderedDict()

    def available(self, beside: Iterable[int] = ()) -> int:
        """How many blocks could be taken, if those in `beside` were shared first."""
        return self.count - len(self._users) - sum(block in self._idle for block in beside)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is cached."""
        found = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            found.append(self._by_digest[digest])
        return found

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] += 1

    def note_misses(self, digests: Iterable[bytes]) -> None:
        """A block that is wanted again after its eviction shows that more memory would be of use."""
        for digest in digests:
            if digest in self._evicted:
                del self._evicted[digest]
                self._working_set = max(self._working_set, self.ever_used) + 1

    def take(self) -> int:
        """One block must be available."""
        if self._free:
            block = self._free.pop()
        elif self.ever_used < self.count and (self.ever_used < self._working_set or not self._idle):
            block = self.ever_used = self.ever_used + 1
        else:
            block, _ = self._idle.popitem(last=False)
            if block in self._digests:
                self._evicted[self._digests[block]] = None
            if len(self._evicted) > self.count:
                self._evicted.popitem(last=False)
            self.forget([block])
        self._users[block] = 1
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """Offers a full block for reuse, unless another holds the same prefix."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._digests[block] = block, digest

    def forget(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block in self._digests:
                del self._by_digest[self._digests.pop(block)]

    def release(self, blocks: Sequence[int]) -> None:
        """A row's last block is evicted first, as it is of no use without those before it."""
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._digests:
                self._idle[block] = None
            else:
                self._free.append(block)
