"""The trie finds what the definition of a topic pattern says."""

import functools
import itertools
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from amqpg.broker.model.topics import Topic
from tests.codec.strategies import seeded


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


def bound(patterns):
    topic, bindings = Topic(), [Binding(pattern) for pattern in patterns]
    for binding in bindings:
        topic.add(binding)
    return topic, bindings


def check(topic, bindings, key, *more_keys):
    expected = [
        binding
        for binding in bindings
        if any(matches(split(binding.spec.routing_key), split(k)) for k in (key, *more_keys))
    ]
    assert sorted(topic.match(key, {}, more_keys), key=id) == sorted(expected, key=id), key


def spelled(words, most):
    counts = range(most + 1)
    return [".".join(each) for n in counts for each in itertools.product(words, repeat=n)]


keys = st.lists(st.sampled_from(["a", "b", "", "*", "#", "é\udcff"]), max_size=5).map(".".join)


@settings(seeded, max_examples=200)
@given(st.lists(keys, max_size=8), st.lists(keys, max_size=4), st.lists(keys, min_size=1))
def test_bindings_that_come_and_go(kept, removed, keys):
    topic, bindings = bound(removed + kept)
    for binding in bindings[: len(removed)]:
        topic.remove(binding)
    check(topic, bindings[len(removed) :], *keys[:3])


def test_every_short_key_against_every_short_pattern():
    topic, bindings = bound(spelled(["a", "b", "*", "#"], 4))
    for key in spelled(["a", "b", "#"], 4):
        check(topic, bindings, key)


def test_keys_of_more_words_than_a_machine_word_has_bits():
    for count in (30, 31, 32, 33, 62, 63, 64, 65, 120):
        stars = "*." * count
        ends = ["z", "#.z", "*.z", "#", "a.z", "#.a.z"]
        topic, bindings = bound(
            start + end for start in ("#.", stars, "#." + stars) for end in ends
        )
        for length in (count - 1, count, count + 1):
            check(topic, bindings, "a." * length + "z")


def test_the_longest_word_and_a_longer_one():
    topic, bindings = bound(["w" * 255, "*", "#"])
    for length in (254, 255, 256):
        check(topic, bindings, "", "w" * length)


def test_a_long_search_pauses_and_outlives_its_bindings():
    for start in ("", "#."):
        topic, bindings = bound(start + pattern for pattern in spelled(["a", "*"], 10)[1:])

        def unbind_all(topic=topic, bindings=bindings):
            while bindings:
                topic.remove(bindings.pop())

        assert len(topic.match("a." * 9 + "a", {}, (), unbind_all)) <= 256  # of 1,024 and more
        assert bindings == []
