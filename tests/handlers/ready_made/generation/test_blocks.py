"""The counting of the cache's blocks, and the scheduler over it. No model runs."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from v2serve.handlers.ready_made.generation.blocks import Blocks, scope_digest
from v2serve.handlers.ready_made.generation.scheduler import Scheduler


def cache_prefix(blocks, name, count):
    taken = [blocks.take() for _ in range(count)]
    for index, block in enumerate(taken):
        blocks.publish(block, f"{name}{index}".encode())
    blocks.release(taken)


def found(blocks, name):
    return blocks.find(f"{name}{index}".encode() for index in range(9))


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    blocks = Blocks(6, 6)
    for name in "ab":
        cache_prefix(blocks, name, 3)
    blocks.share(found(blocks, "a"))
    blocks.release(found(blocks, "a"))
    cache_prefix(blocks, "c", 2)
    assert [len(found(blocks, name)) for name in "abc"] == [3, 1, 2]


def test_old_prefixes_are_evicted_before_more_memory_is_touched():
    blocks = Blocks(1000, 10)
    for name in range(100):
        cache_prefix(blocks, f"{name} ", 4)
    assert blocks.ever_used == 10 and [len(found(blocks, f"{name} ")) for name in (0, 98, 99)] == [0, 4, 4]


def test_the_cache_grows_for_prefixes_that_are_wanted_again_after_their_eviction():
    scheduler, cached = Scheduler(Blocks(1000, 10), 2, 99, True), []
    for number in range(18):
        prompt = [number % 6] * 9
        generation = SimpleNamespace(id=number, prompt=prompt, budget=1, cache_scope=(), is_over=False)
        scheduler.add(generation)
        scheduler.next_step()
        scheduler.rows[number].computed = len(prompt)
        scheduler.publish(scheduler.rows[number])
        scheduler.remove(number)
        cached.append(generation.cached_tokens)
    assert cached[:7] == [0] * 7 and cached[12:] == [8] * 6 and scheduler.blocks.ever_used <= 30


def test_scopes_that_join_to_the_same_text_differ():
    assert (
        len({scope_digest("a", "b"), scope_digest("ab", ""), scope_digest("", "ab"), scope_digest("a", "\ud800")}) == 4
    )


@pytest.mark.parametrize("seed", range(20))
def test_each_row_finds_just_its_own_history_in_its_cells_and_ends(seed):
    """Each cell is given the scope and the tokens that its keys would depend on."""
    pick, size, cells, done = random.Random(seed), 2, {}, 0
    scheduler = Scheduler(Blocks(pick.randint(20, 40), pick.choice([0, 3, 40])), size, pick.randint(1, 9), seed > 2)
    unsent = list(range(30))
    for _ in range(5000):
        if unsent and pick.random() < 0.3:
            prompt = [0] * pick.randint(1, 20) + pick.choices([0, 1], k=pick.randint(0, 4))
            fields = {"budget": pick.randint(1, 16), "cache_scope": ("", pick.choice("ab")), "is_over": False}
            scheduler.add(SimpleNamespace(id=unsent.pop(), prompt=prompt, **fields))
        going, pieces = scheduler.next_step()
        assert going or pieces or not scheduler.rows
        for row, count in (dict.fromkeys(going, 1) | pieces).items():
            for at in range(row.computed + count):
                cell, history = (row.blocks[at // size], at % size), (row.generation.cache_scope, row.tokens[: at + 1])
                if at >= row.computed:
                    cells[cell] = history
                assert cells[cell] == history
            row.computed += count
            scheduler.publish(row)
            if not row.unread:
                row.tokens.append(pick.choice([0, 0, 1]))
                row.length += 1
        for row in list(scheduler.rows.values()):
            if not row.needs_a_token or pick.random() < 0.005:
                scheduler.remove(row.generation.id)
                done += 1
        used = Counter(block for row in scheduler.rows.values() for block in row.blocks)
        assert scheduler.blocks.available() == scheduler.blocks.count - len(used)
        if done == 30:
            break
    assert done == 30
