"""Large bodies in the memory that the front shares with its workers."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest

from v2serve.common import shared_memory
from v2serve.common.shared_memory import MIN_BYTES, SLOT_BYTES, SLOTS, Reader, Slots, slot_of
from v2serve.server.transport.bodies import Body


@pytest.fixture
def slots(monkeypatch):
    made = Slots()
    monkeypatch.setattr(shared_memory, "slots", lambda: made)
    yield made
    made.close()


def filled(content):
    body = Body(len(content))
    for part in (content[:1000], content[1000:]):
        body.add(part)
    return body.pieces


@pytest.mark.parametrize(
    ("size", "shared"), [(MIN_BYTES - 1, False), (MIN_BYTES, True), (SLOT_BYTES, True), (SLOT_BYTES + 1, False)]
)
def test_a_body_is_whole_wherever_it_is_kept(slots, size, shared):
    content = np.random.default_rng(0).bytes(size)
    pieces = filled(content)
    assert b"".join(pieces) == content
    assert (slot_of(pieces) is not None) == shared
    if shared:
        assert Reader(slots.descriptor).read(slot_of(pieces), size) == content


def test_with_every_slot_taken_a_body_stays_in_pieces(slots):
    held = [Body(MIN_BYTES) for _ in range(SLOTS)]
    assert len({slot_of(body.pieces) for body in held} - {None}) == SLOTS
    pieces = filled(b"x" * MIN_BYTES)
    assert (slot_of(pieces), b"".join(pieces)) == (None, b"x" * MIN_BYTES)
    del held
    assert slot_of(filled(b"x" * MIN_BYTES)) is not None


def test_a_slot_is_in_use_until_its_last_view_has_gone(slots):
    reader, pieces = Reader(slots.descriptor), filled(b"a" * MIN_BYTES)
    slot, in_front = slot_of(pieces), pieces.pop()[5:]
    in_worker = np.frombuffer(reader.read(slot, MIN_BYTES).toreadonly()[8:], np.uint8).reshape(2, -1)[1]
    filled(b"b" * MIN_BYTES)
    assert (in_front[0], in_worker[0], reader.done_with(), slots.free) == (ord("a"), ord("a"), [], SLOTS - 1)
    del in_front, in_worker
    assert (reader.done_with(), reader.done_with(), slots.free) == ([slot], [], SLOTS)


def test_the_pages_of_a_burst_go_back_to_the_system(slots):
    burst = [filled(bytes(4 << 20)) for _ in range(30)]
    assert os.fstat(slots.descriptor).st_blocks * 512 == 120 << 20
    del burst
    assert os.fstat(slots.descriptor).st_blocks * 512 == 32 << 20


@pytest.mark.parametrize(("limit", "size"), [(resource.RLIMIT_FSIZE, 1 << 30), (resource.RLIMIT_AS, 8 << 30)])
def test_a_limit_on_files_or_addresses_leaves_the_socket(limit, size):
    program = (
        "import resource; from v2serve.common import shared_memory;"
        f"resource.setrlimit({limit}, ({size}, {size})); print(shared_memory.take(1 << 20))"
    )
    assert subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, check=True).stdout == b"None\n"


def test_tiny_pieces_are_joined():
    body = Body()
    for _ in range(2048):
        body.add(b"ab")
    assert body.pieces == [b"ab" * 512] * 4
