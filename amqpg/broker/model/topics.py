"""A topic exchange's patterns, as a trie of their words.

A key that names an entity never repeats, so no cache of routes helps it: the search itself has to
be cheap. It visits a branch once at most, and no pattern makes it backtrack.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from amqpg.broker.model.pausing import STEPS_PER_PAUSE, Pause, no_pause

if TYPE_CHECKING:
    from amqpg.broker.model.exchange import Binding


class _Branch:
    """The patterns that begin with the same words."""

    __slots__ = ("after_hash", "after_star", "after_word", "bindings")

    def __init__(self) -> None:
        #: Those that end here.
        self.bindings: dict[Binding, None] = {}
        self.after_word: dict[str, _Branch] = {}
        self.after_star: _Branch | None = None
        self.after_hash: _Branch | None = None

    def child(self, word: str) -> _Branch | None:
        if word == "*":
            return self.after_star
        return self.after_hash if word == "#" else self.after_word.get(word)

    def set_child(self, word: str, child: _Branch | None) -> None:
        if word == "*":
            self.after_star = child
        elif word == "#":
            self.after_hash = child
        elif child is None:
            del self.after_word[word]
        else:
            self.after_word[word] = child

    def is_leaf(self) -> bool:
        return not self.after_word and self.after_star is None and self.after_hash is None


class Topic:
    def __init__(self) -> None:
        self._root = _Branch()
        #: How often each word stands in a pattern.
        self._vocabulary: dict[str, int] = {}

    def add(self, binding: Binding) -> None:
        branch = self._root
        for word in _words(binding.spec.routing_key):
            child = branch.child(word)
            if child is None:
                child = _Branch()
                branch.set_child(word, child)
            branch = child
            self._vocabulary[word] = self._vocabulary.get(word, 0) + 1
        branch.bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        branch, parents = self._root, []
        for word in _words(binding.spec.routing_key):
            parents.append((branch, word))
            child = branch.child(word)
            assert child is not None
            branch = child
            self._vocabulary[word] -= 1
            if not self._vocabulary[word]:
                del self._vocabulary[word]
        del branch.bindings[binding]
        while parents and not branch.bindings and branch.is_leaf():
            branch, word = parents.pop()
            branch.set_child(word, None)

    def match(
        self,
        key: str,
        headers: dict[str, Any],
        more_keys: Sequence[str] = (),
        pause: Pause = no_pause,
    ) -> Iterable[Binding]:
        found = _Search.run(self, key, pause)
        if more_keys:
            distinct = dict.fromkeys(found)
            for other in more_keys:
                pause()
                distinct.update(dict.fromkeys(_Search.run(self, other, pause)))
            found = list(distinct)
        bindings: list[Binding] = []
        for branch in found:
            if len(found) == 1:
                return branch.bindings
            bindings += branch.bindings
        return bindings


class _Search:
    """For the branches whose patterns match one key. The trie may change while it pauses."""

    __slots__ = ("_found", "_pause", "_positions", "_steps", "_vocabulary", "_words")

    _found: list[_Branch]
    _pause: Pause
    _steps: int
    _vocabulary: dict[str, int]
    _words: list[str]
    #: Where in the key each word stands, as the bits of a number. Few searches need it.
    _positions: dict[str, int] | None

    @staticmethod
    def run(topic: Topic, key: str, pause: Pause) -> list[_Branch]:
        search = _Search.__new__(_Search)
        search._found, search._pause, search._steps = [], pause, 0
        search._vocabulary, search._words, search._positions = topic._vocabulary, _words(key), None
        search._descend(topic._root, 0)
        return search._found

    def _descend(self, branch: _Branch | None, at: int) -> None:
        """Until a pattern has a `#`, it has taken one word of the key for each of its own."""
        words = self._words
        while branch is not None:
            self._count_step()
            rest = branch.after_hash
            if rest is not None and rest.is_leaf():
                self._found.append(rest)
            elif rest is not None:
                self._spread(rest, at)
            if at == len(words):
                if branch.bindings:
                    self._found.append(branch)
                return
            child = branch.after_word.get(words[at]) if branch.after_word else None
            at += 1
            if child is None:
                child = branch.after_star
            elif branch.after_star is not None:
                self._descend(branch.after_star, at)
            branch = child

    def _spread(self, branch: _Branch, first: int) -> None:
        """After a `#`, carry along all the positions at which a pattern can end, as bits."""
        positions, length = self._word_positions(), len(self._words)
        end = 1 << length
        stack = [(branch, 2 * end - (1 << first))]
        while stack:
            self._count_step()
            branch, reached = stack.pop()
            if branch.bindings and reached & end:
                self._found.append(branch)
            if branch.after_hash is not None:  # every position from the first that was reached
                stack.append((branch.after_hash, 2 * end - (reached & -reached)))
            if branch.after_star is not None and (matched := reached & (end - 1)):
                stack.append((branch.after_star, matched << 1))
            children = branch.after_word
            fewer = children if len(children) < len(positions) else positions
            for word in fewer:
                if word in children and (matched := reached & positions.get(word, 0)):
                    stack.append((children[word], matched << 1))

    def _word_positions(self) -> dict[str, int]:
        if self._positions is None:
            self._positions = {}
            for at, word in enumerate(self._words):
                if word in self._vocabulary:
                    self._positions[word] = self._positions.get(word, 0) | 1 << at
        return self._positions

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps == STEPS_PER_PAUSE:
            self._steps = 0
            self._pause()


def _words(key: str) -> list[str]:
    return key.split(".") if key else []
