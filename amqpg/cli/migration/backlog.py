"""Moving one virtual host's messages, and checking the counts afterwards."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import amqpg
from amqpg.cli.api import API, path
from amqpg.cli.connecting import take
from amqpg.cli.migration.delayed import MARGIN, move_delayed
from amqpg.cli.migration.plan import Entry, Plan, by_name
from amqpg.cli.migration.routes import Routes
from amqpg.cli.migration.waits import Waits
from amqpg.cli.move import show_exceptions
from amqpg.cli.mover import Mover
from amqpg.cli.terminal import Failure, counted

#: Messages expire from one queue into another meanwhile, so a single pass may miss some. Those that
#: still come after so many passes have a publisher.
_MOST_PASSES = 5
#: RabbitMQ samples its counts every 5 seconds.
_SECONDS_FOR_COUNTS = 12
#: For a subscription. The prefetch has room for the mover's window, and for what it holds back.
_PREFETCH = 300
_IDLE_SECONDS = 5


@dataclass(frozen=True)
class Side:
    api: API
    channel: amqpg.Channel


@dataclass
class _Tally:
    #: How many messages the destination's queue had before.
    before: int
    moved: int = 0
    may_expire: bool = False
    #: It has messages that the destination will not take, so further passes leave it alone.
    is_stuck: bool = False


class Backlog:
    def __init__(self, plan: Plan, vhost: str, source: Side, destination: Side, bar: Any) -> None:
        self._plan, self._vhost, self._bar = plan, vhost, bar
        self._source, self._destination = source, destination
        self._tallies: dict[str, _Tally] = {}
        listed = (destination.api.get(path(kind, vhost)) for kind in ("exchanges", "bindings"))
        self._routes = Routes(*listed)
        self.moved = 0
        #: What keeps the migration from being complete.
        self.problems: list[str] = []

    def move(self) -> None:
        queues = self._plan.names("queues", self._vhost)
        self._tallies = {name: _Tally(_depth(self._destination, name)) for name in queues}
        delaying = [
            name
            for (vhost, name), exchange in self._plan.exchanges.items()
            if vhost == self._vhost and exchange.get("messages_delayed")
            if self._plan.source_is_amqpg  # RabbitMQ's plugin has no way to hand them over
        ]
        for _ in range(_MOST_PASSES):
            before = self.moved
            for name in queues:
                self._move_queue(name, self._tallies[name])
            while delaying:
                self._move_delayed(delaying.pop())
            if self.moved == before and not any(map(self._has_more, queues)):
                break
        self._check_source()
        self._check_destination()

    def _has_more(self, name: str) -> bool:
        return not self._tallies[name].is_stuck and _depth(self._source, name) > 0

    def _count(self) -> None:
        self.moved += 1
        self._bar.update()

    def _move_queue(self, name: str, tally: _Tally) -> None:
        waiting = 0 if tally.is_stuck else _depth(self._source, name)
        if not waiting:
            return
        if self._would_push_out(name, waiting):
            tally.is_stuck = True
            self._report(name, "the destination's length limit would drop some of its messages")
            return
        mover = self._run_mover(name, waiting)
        show_exceptions(mover)
        tally.moved += mover.moved
        tally.may_expire |= mover.saw_expiration
        if mover.failure and not isinstance(mover.failure, amqpg.Nacked):
            reason = str(mover.failure) or "interrupted"
            text = f"queue {name!r} in vhost {self._vhost!r}: {reason}; run it again to go on"
            raise Failure.of(mover.failure, text)
        if mover.refused:
            tally.is_stuck = True
            self._report(name, f"the destination refused {counted(len(mover.refused), 'message')}")

    def _run_mover(self, name: str, count: int) -> Mover:
        queue = self._plan.queues.get((self._vhost, name), {})
        is_own_route = partial(self._routes.lead_only_to, name)
        new_mover = partial(Mover, name, self._destination.channel, name, is_own_route)
        with closing(self._deliveries(name, queue)) as deliveries:
            if self._plan.source_is_amqpg and _settings(queue, "dead-letter-exchange"):
                target = path("queues", self._vhost, name)
                waits = Waits(self._source.api, target, _settings(queue, "message-ttl"))
                mover = new_mover(waits.left)
                mover.run(islice(waits.follow(deliveries), count), self._count)
            else:
                mover = new_mover()
                mover.run(islice(deliveries, count), self._count)
        return mover

    def _deliveries(self, name: str, queue: Entry) -> Generator[amqpg.Delivery, None, None]:
        channel = self._source.channel
        is_quorum = not self._plan.source_is_amqpg and queue.get("type") == "quorum"
        if is_quorum and any(_settings(queue, "single-active-consumer")):  # RabbitMQ refuses a get
            return channel.deliveries(name, idle_timeout=_IDLE_SECONDS, prefetch=_PREFETCH)
        return take(channel, name, idle_timeout=0)

    def _would_push_out(self, name: str, waiting: int) -> bool:
        queue = self._destination.api.get(path("queues", self._vhost, name))
        if set(_settings(queue, "overflow")) - {"drop-head"}:
            return False
        count = waiting + _depth(self._destination, name)
        size = sum(
            row.get("message_bytes_ready", 0)
            for row in (queue, self._source.api.get(path("queues", self._vhost, name)))
        )
        return any(count > most for most in _settings(queue, "max-length")) or any(
            size > most for most in _settings(queue, "max-length-bytes")
        )

    def _move_delayed(self, name: str) -> None:
        target = path("exchanges", self._vhost, name)
        # RabbitMQ's plugin routes a message with a longer delay at once.
        longest = 2**32 - 1 if self._plan.rabbitmq_version else math.inf
        there = self._destination.channel
        move_delayed(self._source.api, target, there, name, longest, self._count)
        # Those that were nearly due are left to reach their queues, and go with the next pass.
        _await(lambda: not self._source.api.get(target)["messages_delayed"], MARGIN + 1)

    def _check_source(self) -> None:
        def rows() -> list[Entry]:
            everything = self._source.api.get(path("queues", self._vhost))
            return [row for row in everything if not row.get("exclusive")]

        patience = 0 if self._plan.source_is_amqpg else _SECONDS_FOR_COUNTS
        _await(lambda: not any(row.get("messages_unacknowledged") for row in rows()), patience)
        for row in rows():
            name, tally = row["name"], self._tallies.get(row["name"])
            left = _depth(self._source, name) if tally else row.get("messages_ready", 0)
            left += row.get("messages_unacknowledged", 0)
            if left and not (tally and tally.is_stuck):
                hint = "stop its publishers and consumers" if tally else "move them with amqpg move"
                self._report(name, f"the source still has {counted(left, 'message')}; {hint}")
        for row in self._source.api.get(path("exchanges", self._vhost)):
            if left := row.get("messages_delayed"):
                self.problems.append(
                    f"exchange {row['name']!r} in vhost {self._vhost!r} still has"
                    f" {counted(left, 'delayed message')}; run it again once they are due"
                )

    def _check_destination(self) -> None:
        rows = by_name(self._destination.api.get(path("queues", self._vhost)))
        for name, tally in self._tallies.items():
            row, expected = rows.get((self._vhost, name), {}), tally.before + tally.moved
            if not tally.moved or tally.may_expire or _settings(row, "message-ttl"):
                continue
            found = self._destination.channel.declare_queue(name, passive=True)
            if found.message_count < expected and not found.consumer_count:
                counts = f"{counted(found.message_count, 'message')}, not {expected}"
                self._report(name, f"the destination has {counts}")

    def _report(self, queue: str, problem: str) -> None:
        self.problems.append(f"queue {queue!r} in vhost {self._vhost!r}: {problem}")


def _depth(side: Side, queue: str) -> int:
    try:
        return side.channel.declare_queue(queue, passive=True).message_count
    except amqpg.NotFound:  # it was auto-delete, or has expired
        return 0


def _settings(queue: Entry, name: str) -> list[Any]:
    """What the queue's arguments and its policy give for one setting."""
    arguments, policy = queue.get("arguments"), queue.get("effective_policy_definition")
    values = (arguments or {}).get(f"x-{name}"), (policy or {}).get(name)
    return [value for value in values if value is not None]


def _await(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)
