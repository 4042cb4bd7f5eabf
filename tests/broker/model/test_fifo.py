from collections import deque

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from amqpg.broker.model.fifo import Fifo
from amqpg.broker.model.message import Entry


@seed(1)
@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("aafl"), st.integers(1, 12))))
def test_it_behaves_as_a_deque(runs):
    fifo, model = Fifo(), deque()
    for action in "".join(action * times for action, times in runs):
        if action == "a" or not model:
            model.append(Entry(None, None, 0))
            fifo.append(model[-1])
        elif action == "f":
            assert fifo.first() is fifo.pop_first() is model.popleft()
        else:
            assert fifo.last() is fifo.pop_last() is model.pop()
        assert fifo.count == len(model)
        assert (fifo.listed(), fifo.listed(2)) == (list(model), list(model)[:2])
