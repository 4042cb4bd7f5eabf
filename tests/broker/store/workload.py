"""Seeded random traffic, beside a plain model of what must then be on the disk."""

import itertools
import random

from amqpg.broker.model.storage import BindingSpec, ExchangeSpec
from tests.broker.store.driver import message, peek, purge

QUEUES = ["a", "b", "transient"]


def recovered_state(driver):
    topology = driver.store.topology()
    queues = {}
    for name, backlog in driver.queues.items():
        queues[name] = {}
        for priority, subqueue in backlog.subqueues.items():
            bodies = [entry.message.body for entry in subqueue.browse()]
            assert (subqueue.count, subqueue.size) == (len(bodies), sum(map(len, bodies)))
            if bodies:
                queues[name][priority] = bodies
    return queues, {e.name for e in topology.exchanges}, {b.source for b in topology.bindings}


class Workload:
    """`history[n]` is the durable state after n turns. A turn is atomic, as it never yields."""

    def __init__(self, driver, seed):
        self.driver = driver
        self.random = random.Random(seed)
        self._numbers = itertools.count(seed * 1_000_000)
        queues, exchanges, _ = recovered_state(driver)
        self.exchanges = set(exchanges)
        #: By queue and priority: each live body, taken or not, and whether it is persistent.
        self.alive = {
            name: {priority: dict.fromkeys(bodies, True) for priority, bodies in subqueues.items()}
            for name, subqueues in queues.items()
        }
        self.taken = {}
        self.delivered = set()
        self.history = [self.state()]

    def state(self):
        queues = {
            name: {
                priority: bodies
                for priority, subqueue in subqueues.items()
                if (bodies := [body for body, persistent in subqueue.items() if persistent])
            }
            for name, subqueues in self.alive.items()
            if name != "transient"
        }
        return queues, set(self.exchanges), set(self.exchanges)

    def turn(self):
        actions = [self.publish, self.take, self.ack, self.requeue, self.move, self.leave_one]
        actions += [self.purge, self.delete, self.toggle_exchange]
        weights = [30, 40, 30, 4, 5, 6, 0.7, 0.3, 1]
        for action in self.random.choices(actions, weights, k=self.random.randint(1, 12)):
            action()
        self.history.append(self.state())

    def _subqueue(self, name, priority):
        subqueue = self.driver.subqueue(name, priority, durable=name != "transient")
        return subqueue, self.alive.setdefault(name, {}).setdefault(priority, {})

    def _any_subqueue(self):
        name, priority = self.random.choice(QUEUES), self.random.choice([0, 0, 0, 3])
        return name, *self._subqueue(name, priority)

    def _append(self, names, persistent, priority):
        body = b"%d." % next(self._numbers) + bytes(self.random.choice([0, 30, 300]))
        new = message(body, persistent, priority)
        for name in names:
            subqueue, alive = self._subqueue(name, priority)
            assert subqueue.append(new) == (persistent and name != "transient")
            alive[body] = persistent
        return body

    def publish(self):
        names = self.random.sample(QUEUES, self.random.choice([1, 1, 1, 3]))
        self._append(names, self.random.random() < 0.7, self.random.choice([0, 0, 0, 3]))

    def leave_one(self):
        """Messages in an idle queue keep segments from dying, which brings on compaction."""
        self._append(["idle"], True, 0)

    def take(self):
        name, subqueue, alive = self._any_subqueue()
        ready = [body for body in alive if (name, body) not in self.taken]
        assert (subqueue.count, subqueue.size) == (len(ready), sum(map(len, ready)))
        entry = peek(subqueue)
        if entry is not None:
            assert subqueue.take(True) is entry
            assert entry.message.body == ready[0]
            self.taken[name, ready[0]] = entry, alive, ready[0]
            self.delivered.add((name, ready[0]))

    def _pick(self):
        return self.random.choice(list(self.taken))

    def end(self, key, how):
        entry, alive, body = self.taken.pop(key)
        getattr(entry.subqueue, how)(entry)
        del alive[body]

    def ack(self):
        if self.taken:
            self.end(self._pick(), "ack")

    def requeue(self):
        if self.taken:
            entry, *_ = self.taken.pop(self._pick())
            entry.subqueue.put_back(entry)

    def move(self):
        if self.taken:
            self.end(self._pick(), "forget")
        self.publish()

    def purge(self):
        name, subqueue, alive = self._any_subqueue()
        purge(subqueue)
        for body in [body for body in alive if (name, body) not in self.taken]:
            del alive[body]

    def delete(self):
        name = self._any_subqueue()[0]
        self.driver.delete(name)
        del self.alive[name]
        self.taken = {key: held for key, held in self.taken.items() if key[0] != name}

    def toggle_exchange(self):
        name, store = self.random.choice("xy"), self.driver.store
        exchange, binding = (
            ExchangeSpec("/", name, "topic"),
            BindingSpec("/", name, "amq.topic", True),
        )
        if name in self.exchanges:
            store.remove_binding(binding)
            store.remove_exchange(exchange)
        else:
            store.add_exchange(exchange)
            store.add_binding(binding)
        self.exchanges ^= {name}
