import functools
import sys
from types import SimpleNamespace

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from amqpg.broker.model.matching import Topic


class Binding:
    def __init__(self, pattern):
        self.spec = SimpleNamespace(routing_key=pattern)


@functools.cache
def matches(pattern, words):
    """The definition, word by word."""
    if not pattern:
        return not words
    if pattern[0] == "#":
        return any(matches(pattern[1:], words[skip:]) for skip in range(len(words) + 1))
    return bool(words) and pattern[0] in ("*", words[0]) and matches(pattern[1:], words[1:])


def split(key):
    return tuple(key.split(".")) if key else ()


keys = st.lists(st.sampled_from(["a", "b", "", "*", "#"]), max_size=5).map(".".join)


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(keys, max_size=8), st.lists(keys, max_size=4), keys)
def test_the_trie_agrees_with_the_definition(kept, removed, key):
    topic = Topic()
    staying, leaving = ([Binding(pattern) for pattern in group] for group in (kept, removed))
    for binding in leaving + staying:
        topic.add(binding)
    for binding in leaving:
        topic.remove(binding)
    expected = {b for b in staying if matches(split(b.spec.routing_key), split(key))}
    assert set(topic.match(key, {})) == expected


def test_bindings_that_do_not_match_cost_nothing():
    def steps(strangers):
        topic, seen = Topic(), []
        for pattern in ["a.*.#", *(f"#.{n}.*" for n in range(strangers))]:
            topic.add(Binding(pattern))

        def trace(frame, event, argument):
            seen.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            assert len(topic.match("a.b.c", {})) == 1
        finally:
            sys.settrace(before)
        return len(seen)

    assert steps(2000) == steps(1) > 0
