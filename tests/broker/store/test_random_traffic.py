"""The store agrees with a plain model, through paging, compaction and restarts."""

from array import array
from bisect import bisect_left
from itertools import product

import gevent
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from amqpg.broker.store import check, index
from amqpg.broker.store.ranges import Ranges, first_from, merged
from tests.broker.store.driver import Driver
from tests.broker.store.workload import Workload, recovered_state


@pytest.mark.parametrize("seed", range(6))
def test_subqueues_keep_their_order_and_restarts_their_content(
    small, disk, path, monkeypatch, seed
):
    monkeypatch.setattr(index, "BLOCK_SIZE", 8)
    expected, delivered = ({}, set(), set()), set()
    compactions = paged = 0
    for life in range(4):
        with Driver(path) as driver:
            assert recovered_state(driver) == expected
            for name, backlog in driver.queues.items():
                for entry in (
                    e for subqueue in backlog.subqueues.values() for e in subqueue.browse()
                ):
                    assert entry.redelivered == ((name, entry.message.body) in delivered)
            workload = Workload(driver, 10 * seed + life)
            for _ in range(150):
                workload.turn()
                driver.sync() if workload.random.random() < 0.5 else gevent.sleep(0)
            expected = workload.history[-1]
            delivered |= workload.delivered
            compactions += driver.store.stats()["compactions"]
            paged += driver.store.stats()["paged_messages"]
        assert check(path).damage == []
    assert compactions and paged


@seed(1)
@settings(max_examples=300, deadline=None)
@given(st.lists(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 6)), max_size=5)))
def test_ranges_behave_as_a_set(batches):
    ranges, members = Ranges(), set()
    for batch in batches:
        pairs = [(start, start + length) for start, length in batch]
        for start, stop in pairs:
            if start < stop:
                assert ranges.covers(start, stop) == members.issuperset(range(start, stop))
                assert ranges.avoids(start, stop) == members.isdisjoint(range(start, stop))
        ranges.add([bound for pair in pairs for bound in pair])
        members.update(position for pair in pairs for position in range(*pair))
    assert {position for position in range(38) if position in ranges} == members
    assert list(ranges.bounds()) == sorted(set(ranges.bounds()))


def test_the_search_of_an_array_is_bisect_left():
    for size in range(20):
        numbers = array("Q", range(0, 2 * size, 2))
        for least, low in product(range(2 * size + 2), range(size + 1)):
            assert first_from(numbers, least, low) == bisect_left(numbers, least, low)


@seed(1)
@settings(max_examples=300, deadline=None)
@given(
    st.sets(st.integers(0, 40), min_size=1),
    st.lists(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12)), max_size=5)),
)
def test_the_index_gives_up_exactly_what_is_removed(positions, batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "BLOCK_SIZE", 4)
        slots, alive = index.Index(), sorted(positions)
        slots.extend(alive, [100 + at for at in alive], [200 + at for at in alive])
    for batch in batches:
        gone = [at for at in alive if any(0 <= at - start < length for start, length in batch)]
        alive = [at for at in alive if at not in gone]
        ranges = merged([bound for start, length in batch for bound in (start, start + length)])
        removed, left = [], list(ranges)
        while left and (some := slots.remove(left)) is not None:
            removed += zip(some.addresses, some.lengths, strict=True)
        assert removed == [(100 + at, 200 + at) for at in gone]
        assert [at for block in slots.blocks for at in block.positions] == alive
        for some in (alive, alive[1::3]):
            assert list(slots.look_up(some, 1 << 20).addresses) == [100 + at for at in some]
