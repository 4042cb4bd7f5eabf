import functools
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from amqpg.broker.model import matching
from amqpg.broker.model.matching import Headers, Topic

# Compiled code leaves no trace, so steps are counted in its source.
source = SimpleNamespace(**runpy.run_path(str(Path(matching.__file__).with_name("matching.py"))))


class Binding:
    def __init__(self, pattern, arguments=None):
        self.spec = SimpleNamespace(routing_key=pattern, arguments=arguments)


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


def steps_to_match(matcher, key, headers):
    """How many lines of Python it takes to find the one binding that matches."""
    seen = []

    def trace(frame, event, argument):
        seen.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        assert len(matcher.match(key, headers)) == 1
    finally:
        sys.settrace(before)
    return len(seen)


def filled(matcher, bindings):
    for binding in bindings:
        matcher.add(binding)
    return matcher


def test_bindings_that_do_not_match_cost_nothing():
    def steps(strangers):
        patterns = ["a.*.#", *(f"#.{n}.*" for n in range(strangers))]
        return steps_to_match(filled(source.Topic(), map(Binding, patterns)), "a.b.c", {})

    assert steps(2000) == steps(1) > 0


def test_a_pattern_costs_its_length_plus_the_keys():
    topic = filled(source.Topic(), [Binding("#.a." * 50 + "#")])
    assert steps_to_match(topic, "a." * 120 + "a", {}) < 10 * (101 + 121)


tables = st.dictionaries(st.sampled_from("abc"), st.sampled_from([None, 1, 2, "1"]))
arguments = st.builds(
    lambda t, mode: t | {"x-match": mode}, tables, st.sampled_from(["all", "any"])
)


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(st.lists(arguments, max_size=6), st.lists(arguments, max_size=3), tables)
def test_the_header_index_agrees_with_the_definition(kept, removed, headers):
    def takes(table):
        met = [k in headers and v in (None, headers[k]) for k, v in table.items() if k != "x-match"]
        return all(met) if table["x-match"] == "all" else any(met)

    staying, leaving = ([Binding("", table) for table in group] for group in (kept, removed))
    index = filled(Headers(), leaving + staying)
    for binding in leaving:
        index.remove(binding)
    assert set(index.match("", headers)) == {b for b in staying if takes(b.spec.arguments)}


@pytest.mark.parametrize("shared", [{"x-match": "any"}, {"area": "north"}, {"zone": None}], ids=str)
def test_header_bindings_that_do_not_match_cost_nothing(shared):
    def steps(count):
        index = filled(
            source.Headers(), (Binding("", {"customer": n} | shared) for n in range(count))
        )
        return steps_to_match(index, "", {"area": "north", "customer": 0, "zone": 1})

    assert steps(2000) == steps(1) > 0


def test_a_binding_on_nan_can_be_removed():
    binding = Binding("", {"value": float("nan")})
    index = filled(Headers(), [binding])
    index.remove(binding)
    assert index.match("", binding.spec.arguments) == []
