"""Clients that act in the middle of each other's work, across stops and crashes."""

import contextlib
import itertools
import logging
import random

import gevent
import pytest
from pika.spec import Basic, Tx

from amqpg.broker import Broker
from amqpg.broker.model import priorities
from tests.broker.store.bursts import TO_DEAD, flush, subscribe
from tests.broker.store.driver import files, write_files
from tests.support.peer import ChannelClosed, Peer

pytestmark = pytest.mark.usefixtures("disk", "small", "thin_slices")

#: Each message must come out of each of these, or out of its dead-letter queue.
KEPT = {
    "plain": {},
    "priority": {"x-max-priority": 3},
    "quorum": {"x-queue-type": "quorum", "x-delivery-limit": 1},
    "capped": {"x-max-length": 10, "x-max-priority": 3},
    "expiring": {"x-message-ttl": 20},
}
#: These are purged and deleted at any time.
SCRATCH = {"scratch": {"x-max-priority": 3, "x-max-length": 30, **TO_DEAD}, "scratch.plain": {}}


class Clients:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.numbers = itertools.count()
        self.owed = {name: set() for name in KEPT}
        self.acked = {name: set() for name in KEPT}

    def publish(self, peer):
        chance, in_transaction = self.chance, self.chance.random() < 0.5
        channel = peer.channel(confirm=not in_transaction)
        if in_transaction:
            channel.call(Tx.Select())
        modes = {next(self.numbers): chance.choice([1, 2]) for _ in range(chance.choice([2, 20]))}
        for number, mode in modes.items():
            body = str(number).ljust(chance.choice([1, 600]))
            options = {"delivery_mode": mode, "priority": chance.randrange(4)}
            assert channel.publish("amq.fanout", "", body, **options) is not False
        if in_transaction:
            channel.call(Tx.Commit())
        for owed in self.owed.values():
            owed.update(n for n, mode in modes.items() if mode == 2)

    def consume(self, peer):
        chance, channel = self.chance, peer.channel()
        name = chance.choice([*KEPT, *SCRATCH])
        in_transaction = chance.random() < 0.3
        if in_transaction:
            channel.call(Tx.Select())
        with contextlib.suppress(ChannelClosed) if name in SCRATCH else contextlib.nullcontext():
            held = [got for _ in range(chance.choice([1, 30])) if (got := channel.get(name))]
            channel.qos(chance.choice([0, 3]))
            tag = channel.consume(name)
            gevent.sleep(0.005)
            if chance.random() < 0.5:
                channel.cancel(tag)
            held += [item for item in channel.inbox if hasattr(item, "body")]
            acked = []
            for got in chance.sample(held, chance.randint(0, len(held))):
                if chance.random() < 0.8:
                    channel.ack(got.tag)
                    acked.append(int(got.text))
                else:
                    channel.reject(got.tag, requeue=chance.random() < 0.5)
            if chance.random() < 0.5:
                channel.nack(0, multiple=True, requeue=chance.random() < 0.5)
            if not in_transaction or chance.random() < 0.7:
                channel.call(Tx.Commit() if in_transaction else Basic.Qos())
                self.acked.get(name, set()).update(acked)

    def meddle(self, peer):
        channel, name = peer.channel(), self.chance.choice(list(SCRATCH))
        gevent.sleep(0.02)
        if self.chance.random() < 0.5:
            channel.purge(name)
        else:
            channel.delete(name)
            subscribe(channel, [name], SCRATCH[name])

    def repeat(self, act, url, times):
        for _ in range(times):
            with Peer(url) as peer:
                act(peer.open())


@pytest.mark.parametrize("seed", range(2))
def test_nothing_confirmed_is_lost_and_nothing_acked_returns(
    path, seed, monkeypatch, caplog, capfd, eventually
):
    monkeypatch.setattr(priorities, "_TIDY_MILLISECONDS", 1)
    clients = Clients(seed)
    with Broker(path, port=0) as broker:
        with Peer(broker.url) as peer:
            channel = peer.open().channel()
            channel.declare("dead", durable=True)
            for name, arguments in KEPT.items():
                to_dead = {**TO_DEAD, "x-dead-letter-routing-key": f"dead.{name}"}
                channel.declare(f"dead.{name}", durable=True)
                subscribe(channel, [name], arguments | to_dead)
            for name, arguments in SCRATCH.items():
                subscribe(channel, [name], arguments)
        for _ in range(3):
            acts = [clients.publish, clients.meddle, *[clients.consume] * 3]
            running = [gevent.spawn(clients.repeat, act, broker.url, 4) for act in acts]
            gevent.joinall(running, raise_error=True)
            with Peer(broker.url) as peer:
                flush(peer.open().channel())
            crashed = eventually(lambda: steady_files(path))
            broker.stop()
            if clients.chance.random() < 0.5:
                write_files(path, crashed)
            broker.start()
        with Peer(broker.url) as peer:
            channel = peer.open().channel()
            for name, owed in clients.owed.items():
                found, acked = [], clients.acked[name]

                def has_all(name=name, owed=owed, found=found, acked=acked):
                    found += map(int, channel.bodies(name) + channel.bodies(f"dead.{name}"))
                    assert not owed - acked - set(found), name
                    return True

                eventually(has_all, 10)
                assert len(found) == len(set(found) - acked), name
            for name in (*SCRATCH, "dead"):
                channel.delete(name)
            budget = broker._node.services.budget
            eventually(lambda: not (budget.ready or budget.taken or budget.uncommitted))
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert "Traceback" not in capfd.readouterr().err


def steady_files(path):
    """The directory as a kill would leave it, or None if it changed while it was being read."""
    with contextlib.suppress(FileNotFoundError):
        return image if (image := files(path)) == files(path) else None
