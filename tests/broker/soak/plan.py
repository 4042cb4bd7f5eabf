"""The topology. Every limit dead-letters or refuses, so no confirmed message may ever vanish."""

import itertools
from dataclasses import dataclass

from pika.spec import Queue

from tests.support.peer import method_frame

QUORUM = {"x-queue-type": "quorum"}
KINDS = {
    "plain": {},
    "transient": {},
    "quorum": QUORUM,
    "delivery-limit": QUORUM | {"x-delivery-limit": 1},
    "priority": {"x-max-priority": 255},
    "ttl": {"x-message-ttl": 300},
    "max-length": {"x-max-length": 50},
    "max-bytes": {"x-max-length-bytes": 2_000_000},
    "reject": {"x-max-length": 500, "x-overflow": "reject-publish"},
    "single-active": {"x-single-active-consumer": True},
}
#: The exchange's type, how many queues it feeds, and the body sizes to choose from.
SHAPES = [
    ("direct", 1, [100_000, 1_000_000]),
    ("direct", 1, [10, 1000]),
    ("topic", 2, [10, 1000, 100_000]),
    ("headers", 3, [10, 20_000]),
    ("fanout", 4, [1000, 300_000]),
    ("fanout", 150, [10, 1000]),
]


@dataclass(frozen=True)
class PlannedQueue:
    name: str
    kind: str

    @property
    def dead(self):
        return f"{self.name}.dead"

    @property
    def is_quorum(self):
        return "x-queue-type" in KINDS[self.kind]

    def keeps(self, persistent):
        """Whether such a message must survive a kill."""
        return self.is_quorum or (persistent and self.kind != "transient")


@dataclass(frozen=True)
class Group:
    """An exchange, and the queues that each take all its messages."""

    exchange: str
    type: str
    queues: list
    sizes: list

    def declare(self, channel):
        channel.declare_exchange(self.exchange, self.type, durable=True)
        key = "job.#" if self.type == "topic" else "job"
        table = {"job": 1} if self.type == "headers" else None
        for queue in self.queues:
            to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue.dead}
            flags = {"durable": queue.kind != "transient", "nowait": True}
            methods = (
                Queue.Declare(0, queue.dead, arguments=QUORUM if queue.is_quorum else {}, **flags),
                Queue.Declare(0, queue.name, arguments=KINDS[queue.kind] | to_dead, **flags),
                Queue.Bind(0, queue.name, self.exchange, key, True, table),
            )
            channel.peer.write(b"".join(method_frame(channel.number, m) for m in methods))
        channel.sync()


def plan(random):
    kinds = itertools.cycle(random.sample(list(KINDS), len(KINDS)))
    groups = []
    for number, (type_, count, sizes) in enumerate(SHAPES):
        # A publish that any queue refuses is owed to none, so a wide group would be owed little.
        fitting = (kind for kind in kinds if kind != "reject" or count < 10)
        queues = [
            PlannedQueue(f"{number}.{at}.{kind}", kind)
            for at, kind in enumerate(itertools.islice(fitting, count))
        ]
        groups.append(Group(f"group.{number}", type_, queues, sizes))
    return groups
