"""Whether a message can go through its own exchange again, and reach no queue but its own.

Then its copy keeps the exchange too, to which Celery, for one, sends a task's retry.
"""

from __future__ import annotations

from collections import defaultdict

from amqpg.cli.migration.plan import Entry

#: An exchange with more topic patterns than this is not worth matching for each message.
_MOST_PATTERNS = 500

_Destination = tuple[str, str]  # its kind and name


class Routes:
    """`exchanges` and `bindings` are those of one virtual host, as the API lists them."""

    def __init__(self, exchanges: list[Entry], bindings: list[Entry]) -> None:
        types = {each["name"]: each["type"] for each in exchanges if not each["internal"]}
        self._exact = defaultdict[tuple[str, str], set[_Destination]](set)
        self._patterns = defaultdict[str, list[tuple[list[str], _Destination]]](list)
        for binding in bindings:
            source, key = binding["source"], binding["routing_key"]
            destination = binding["destination_type"], binding["destination"]
            kind, words = types.get(source), _words(key)
            if kind == "fanout":
                self._patterns[source].append((["#"], destination))
            elif kind == "topic" and ("*" in words or "#" in words):
                self._patterns[source].append((words, destination))
            elif kind in ("direct", "topic"):
                self._exact[source, key].add(destination)

    def lead_only_to(self, queue: str, exchange: str, key: str) -> bool:
        patterns, words = self._patterns.get(exchange, ()), _words(key)
        if len(patterns) > _MOST_PATTERNS:
            return False
        found = {destination for pattern, destination in patterns if _matches(pattern, words)}
        return found | self._exact.get((exchange, key), set()) == {("queue", queue)}


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


def _matches(pattern: list[str], words: list[str]) -> bool:
    reached = {0}  # how many words the pattern so far can stand for
    for part in pattern:
        if part == "#":
            reached = set(range(min(reached), len(words) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(words) and part in ("*", words[at])}
        if not reached:
            return False
    return len(words) in reached
