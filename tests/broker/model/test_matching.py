import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from amqpg.broker.model import matching, topics
from amqpg.broker.model.matching import Headers

# Compiled code leaves no trace, so steps are counted in its source.
source = SimpleNamespace(
    Headers=runpy.run_path(str(Path(matching.__file__).with_name("matching.py")))["Headers"],
    Topic=runpy.run_path(str(Path(topics.__file__).with_name("topics.py")))["Topic"],
)


class Binding:
    def __init__(self, pattern, arguments=None):
        self.spec = SimpleNamespace(routing_key=pattern, arguments=arguments)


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
        patterns = [
            "a.*.#",
            *(f"{start}.{n}.*" for n in range(strangers) for start in ("#", "a", "*")),
        ]
        return steps_to_match(filled(source.Topic(), map(Binding, patterns)), "a.b.c", {})

    assert steps(2000) == steps(10) > 0


def test_a_pattern_costs_its_length_plus_the_keys():
    topic = filled(source.Topic(), [Binding("#.a." * 50 + "#")])
    assert steps_to_match(topic, "a." * 120 + "a", {}) < 12 * (101 + 121)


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
