"""Random operations, played in step on our broker and on RabbitMQ, look the same from outside.

RabbitMQ's queues run side by side, so the script avoids what that leaves to chance. Each queue has
one channel for gets, one for its only consumer, and a dead queue of its own. No prefetch is
shared, since there the room that a requeue frees races with the requeued message.

Set AMQPG_TEST_SEEDS to play more scripts.
"""

import os
import random
from collections import defaultdict

import pytest
from pika.spec import Basic, Exchange

from amqpg.broker import Broker
from tests.support.peer import ChannelClosed, Message, Peer
from tests.support.rabbitmq import version
from tests.support.waiting import eventually

pytestmark = [pytest.mark.interop, pytest.mark.parametrize("kind", ["rabbitmq"])]

SEEDS = int(os.environ.get("AMQPG_TEST_SEEDS", "12"))
STEPS = 150
WORDS = ["a", "b", ""]


class Side:
    """One broker, and what its client holds."""

    def __init__(self, peer):
        self.channels = defaultdict(lambda: peer.channel(confirm=True))
        self.held = defaultdict(set)

    def perform(self, owner, method, *arguments, **options):
        channel = self.channels[owner]
        try:
            result = getattr(channel, method)(*arguments, **options)
            if result is None:
                channel.sync()
        except ChannelClosed as closed:
            del self.channels[owner]
            self.held[owner].clear()
            return closed.code, closed.text, closed.cause
        if method == "get" and result and not options["no_ack"]:
            self.held[owner].add(result.tag)
        elif method in ("ack", "nack", "reject"):
            [tag] = arguments
            self.held[owner] -= set(range(1 if options.get("multiple") else tag, tag + 1))
        elif isinstance(result, Basic.RecoverOk):
            self.held[owner].clear()
        return describe(result)

    def take_arrivals(self):
        for owner, channel in self.channels.items():
            arrivals = [item for item in channel.inbox if isinstance(item, Message)]
            self.held[owner] |= {item.tag for item in arrivals if owner}
            channel.inbox.clear()

    def state(self, queues):
        """The depth of each queue, and all that has arrived unasked."""
        depths = {queue: self.perform(None, "depth", queue) for queue in queues}
        inboxes = {owner: list(map(describe, c.inbox)) for owner, c in self.channels.items()}
        return depths, inboxes


def describe(item):
    if isinstance(item, list):
        return list(map(describe, item))
    if not isinstance(item, Message):
        return repr(item)
    # Clocks differ, and RabbitMQ has x-last-death-* only from 3.13.
    headers = {key: value for key, value in item.headers.items() if "x-last-death" not in key}
    method = vars(item.method).copy()
    if "x-death" in headers:
        headers["x-death"] = [death | {"time": None} for death in headers["x-death"]]
        # Here the versions differ from each other, as test_dead_lettering.py shows.
        if version() >= (4, 0):
            headers.pop("CC", None)
        if version() >= (4, 3):
            method.pop("redelivered", None)
    return item.method.NAME, method, vars(item.properties) | {"headers": headers}, item.body


class Script:
    """Makes steps: whose channel to use, the name of one of its methods, and the arguments."""

    def __init__(self, seed, prefix):
        self.random = random.Random(seed)
        self.queues = [f"{prefix}-q{number}" for number in range(3)]
        self.dead_queues = [f"{queue}.dead" for queue in self.queues]
        self.exchanges = [f"{prefix}-x{number}" for number in range(4)]
        self.bindings = []
        self.priorities = {queue: self.pick(None, 3) for queue in self.queues}
        self.arguments = {queue: self.some_arguments(queue) for queue in self.queues}
        self.types = dict(
            zip(self.exchanges, ["direct", "topic", "fanout", "headers"], strict=True)
        )
        self.alternates = {name: self.pick("", "", "", *self.exchanges) for name in self.exchanges}

    def pick(self, *choices):
        return self.random.choice(choices)

    def sometimes(self, chance):
        return self.random.random() < chance

    def some_arguments(self, queue):
        arguments = {
            "x-max-priority": self.priorities[queue],
            "x-max-length": self.pick(None, None, 2, 5),
            "x-max-length-bytes": self.pick(None, None, 12),
            "x-overflow": self.pick(None, "reject-publish", "reject-publish-dlx"),
            "x-dead-letter-routing-key": self.pick(None, f"{queue}.dead", f"{queue}.dead"),
        }
        if arguments["x-dead-letter-routing-key"]:
            arguments["x-dead-letter-exchange"] = ""
        return {key: value for key, value in arguments.items() if value is not None}

    def some_key(self, *wildcards):
        return ".".join(self.random.choices([*WORDS, *wildcards], k=self.pick(1, 1, 2, 3)))

    def some_headers(self):
        return {key: self.pick(1, "v") for key in self.random.sample(["h", "i", "x-j"], k=2)}

    def some_binding(self):
        exchange = self.pick(*self.exchanges)
        if self.types[exchange] != "headers":
            return exchange, self.some_key("*", "#"), None
        mode = self.pick("all", "any", "all-with-x", "any-with-x")
        return exchange, "", self.some_headers() | {"x-match": mode}

    def steps(self, held):
        """`held` is the unsettled delivery tags of each channel, kept up to date."""
        for queue in self.dead_queues:
            yield step(None, "declare", queue, durable=True)
        for queue in self.queues:
            yield step(None, "declare", queue, self.arguments[queue], durable=True)
        for exchange in self.exchanges:
            yield self.declare_exchange(exchange)
        for number in range(STEPS):
            queue = self.pick(*self.queues)
            owner = self.pick(f"{queue} getter", f"{queue} consumer")
            chance = self.random.random()
            if chance < 0.35:
                yield self.publish(queue, number)
            elif chance < 0.55 and held[owner]:
                yield self.settle(queue, owner, sorted(held[owner]))
            elif chance < 0.75:
                yield self.receive(queue, number)
            else:
                yield self.change_topology(queue)
        for queue in self.queues + self.dead_queues:
            yield step(None, "drain", queue)

    def publish(self, queue, number):
        exchange = self.pick("", "", *self.exchanges)
        headers = self.some_headers()
        if self.sometimes(0.2):
            headers[self.pick("CC", "BCC")] = [self.pick(self.some_key(), *self.queues)]
        return step(
            None,
            "publish",
            exchange,
            self.some_key() if exchange else queue,
            str(number) * self.pick(1, 2),
            mandatory=self.sometimes(0.5),
            headers=headers,
            delivery_mode=self.pick(1, 2),
            priority=self.pick(None, 1, 2, 9),
            expiration=self.pick(None, None, "3600000"),
        )

    def receive(self, queue, number):
        getter, consumer = f"{queue} getter", f"{queue} consumer"
        return self.pick(
            *[step(getter, "get", queue, no_ack=self.sometimes(0.2))] * 6,
            *[step(consumer, "qos", self.pick(1, 2, 3))] * 2,
            step(consumer, "consume", queue, consumer_tag=f"c{number}", exclusive=True),
            step(consumer, "call", Basic.Recover(requeue=True)),
        )

    def settle(self, queue, owner, tags):
        tag = 999 if self.sometimes(0.03) else self.pick(*tags)
        multiple, requeue = self.sometimes(0.3), self.sometimes(0.5)
        # RabbitMQ requeues gets one by one, and dead-letters a batch by priority instead of by tag.
        in_order = "consumer" in owner if requeue else not self.priorities[queue]
        return self.pick(
            step(owner, "ack", tag, multiple=multiple),
            step(owner, "nack", tag, multiple=multiple and in_order, requeue=requeue),
            step(owner, "reject", tag, requeue=requeue),
        )

    def change_topology(self, queue):
        exchange, binding = self.pick(*self.exchanges), self.some_binding()
        if self.sometimes(0.5):
            self.bindings.append((queue, *binding))
            return step(None, "bind", queue, *binding)
        arguments = self.some_arguments(queue) if self.sometimes(0.2) else self.arguments[queue]
        return self.pick(
            *[step(None, "declare", queue, arguments, durable=True)] * 3,
            *[self.declare_exchange(exchange)] * 3,
            step(None, "unbind", *self.pick((queue, *binding), *self.bindings)),
            step(None, "bind_exchange", exchange, *binding),
            step(None, "purge", queue),
            step(
                None, "delete", queue, if_empty=self.sometimes(0.5), if_unused=self.sometimes(0.5)
            ),
            step(None, "call", Exchange.Delete(0, exchange, if_unused=self.sometimes(0.5))),
        )

    def declare_exchange(self, exchange):
        alternate = self.alternates[exchange]
        arguments = {"alternate-exchange": alternate} if alternate else None
        return step(None, "declare_exchange", exchange, self.types[exchange], arguments)


def step(*arguments, **options):
    return arguments, options


@pytest.mark.parametrize("seed", range(SEEDS))
def test_both_brokers_show_the_same(url, name, tmp_path, seed):
    script = Script(seed, name())
    queues = script.queues + script.dead_queues
    broker = Broker(tmp_path, port=0) if seed % 2 else Broker.in_memory(port=0)
    with broker, Peer(broker.url) as our_peer, Peer(url) as their_peer:
        ours, theirs = Side(our_peer.open()), Side(their_peer.open())

        def same_state():
            assert ours.state(queues) == theirs.state(queues)
            return True

        for arguments, options in script.steps(ours.held):
            print(arguments, options)
            assert ours.perform(*arguments, **options) == theirs.perform(*arguments, **options)
            eventually(same_state)
            ours.take_arrivals()
            theirs.take_arrivals()
