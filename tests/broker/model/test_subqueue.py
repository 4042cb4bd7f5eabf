from hypothesis import given, seed, settings
from hypothesis import strategies as st

from amqpg.broker.model.message import NO_TTL, Message
from amqpg.broker.model.subqueue import Subqueue

COUNT = 40


@seed(1)
@settings(max_examples=100, deadline=None, database=None)
@given(st.permutations(range(COUNT)), st.sets(st.integers(0, COUNT)))
def test_what_is_put_back_in_any_order_leaves_by_position(order, takes_after):
    subqueue, ready = Subqueue(), set()
    for _ in range(COUNT):
        subqueue.append(Message(b"\0\0", b"", b"", False, 0, NO_TTL, 0))
    entries = [subqueue.take(True) for _ in range(COUNT)]

    def take():
        assert subqueue.front() is subqueue.take(True) is entries[min(ready)]
        ready.remove(min(ready))

    for position in order:
        subqueue.put_back(entries[position])
        ready.add(position)
        if position in takes_after:
            take()
    assert [entry.position for entry in subqueue.browse()] == sorted(ready)
    while ready:
        take()
    assert subqueue.front() is None
