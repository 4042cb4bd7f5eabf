"""SIGKILL `amqpg serve` again and again under load, keeping a ledger of what it promised.

python -m tests.broker.store.kills ROUNDS [SEED]
"""

from gevent import monkey

monkey.patch_all()

import collections
import contextlib
import itertools
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import gevent
from pika.spec import Basic, Tx

from amqpg.broker.store import check
from tests.support.peer import ChannelClosed, HungUp, Peer
from tests.support.waiting import eventually

# The limit makes segments small, so that kills land in checkpoints and compactions.
SERVE = [sys.executable, "-m", "amqpg", "serve", "--port=0", "--json", "--max-store-bytes=16MiB"]
TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


@contextlib.contextmanager
def serving(path, command=SERVE):
    with subprocess.Popen([*command, "--data-dir", path], stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.kill()


def body_of(number):
    return b"%9d" % number * (1 + number * 7919 % 13) ** 3


def number_of(message):
    number = int(message.body[:9])
    assert message.body == body_of(number)
    return number


class Ledger:
    """Queue `work` is consumed, and partly rejected into `dead`. `idle` and `pairs` only fill.

    `brisk` has a consumer that needs no acks, so its messages are confirmed without a write.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.confirmed = collections.defaultdict(set)
        self.delivered, self.acked = set(), set()
        self.transactions = {}

    def publish(self, peer):
        channel = peer.channel(confirm=True)
        sent = [None]  # by tag
        while True:
            answered = len(sent) - 1
            brisk_share = self.random.choice([0, 0, 0.5, 1])
            for _ in range(self.random.randint(1, 40)):
                queue, number = "work", next(self.numbers)
                if number % 13 == 0 and self.random.random() < 0.1:  # these have short bodies
                    queue = "idle"
                elif self.random.random() < brisk_share:
                    queue = "brisk"
                sent.append((queue, number))
                peer.write(channel.encode("", queue, body_of(number)))
            while answered < len(sent) - 1:
                answer = channel.receive(Basic.Ack, Basic.Nack)
                if isinstance(answer, Basic.Ack):
                    for queue, number in sent[answered + 1 : answer.delivery_tag + 1]:
                        self.confirmed[queue].add(number)
                answered = answer.delivery_tag

    def consume(self, peer):
        channel = peer.channel()
        channel.qos(100)
        channel.consume("work")
        last, held = -1, 0
        while True:
            message = channel.receive()
            number = number_of(message)
            assert number > last, "out of order"
            assert message.method.redelivered or number not in self.delivered
            last = number
            self.delivered.add(number)
            fate = self.random.random()
            if fate < 0.01 and held < 50:
                held += 1
            elif fate < 0.1 and number % 13 == 0:
                channel.reject(message.tag, requeue=False)
            else:
                self.acked.add(number)
                channel.ack(message.tag)

    def consume_briskly(self, peer):
        channel = peer.channel()
        channel.consume("brisk", no_ack=True)
        while True:
            number_of(channel.receive())

    def transact(self, peer):
        channel = peer.channel()
        channel.call(Tx.Select())
        with contextlib.suppress(ChannelClosed):  # the store is full
            for _ in range(100):  # nothing consumes these, so a slow machine must not make more
                name = str(len(self.transactions))
                self.transactions[name] = False
                channel.fill("pairs", [name, name])
                channel.call(Tx.Commit())
                self.transactions[name] = True
                gevent.sleep(0.01)
        peer.read_method()  # until the kill

    def audit(self, channel):
        found = {
            queue: [number_of(message) for message in channel.drain(queue)]
            for queue in ("work", "dead", "idle")
        }
        everywhere = [number for numbers in found.values() for number in numbers]
        assert len(everywhere) == len(set(everywhere)), "a message is in two places"
        assert all(found[queue] == sorted(found[queue]) for queue in ("work", "idle"))
        assert self.confirmed["idle"] - set(found["idle"]) == set()
        assert self.confirmed["work"] - self.acked - set(found["work"] + found["dead"]) == set()
        pairs = collections.Counter(channel.bodies("pairs"))
        assert set(pairs.values()) <= {2}, "half of a transaction"
        assert {name for name, done in self.transactions.items() if done} <= pairs.keys()
        return {
            "confirmed": len(self.confirmed["work"]) + len(self.confirmed["idle"]),
            "dead_lettered": len(found["dead"]),
            "transactions": sum(self.transactions.values()),
        }


def until_killed(url, work):
    with contextlib.suppress(HungUp, ConnectionError), Peer(url) as peer:
        peer.socket.settimeout(None)
        work(peer.open())


def kill_repeatedly(path, rounds, seed):
    ledger = Ledger(seed)
    # Drawn now, since the clients later draw as often as the machine's speed lets them.
    for count in [ledger.random.randint(1, 3000) for _ in range(rounds)]:
        with serving(path) as url:
            with Peer(url) as peer:
                channel = peer.open().channel()
                for queue in ("work", "dead", "idle", "pairs", "brisk"):
                    channel.declare(queue, TO_DEAD if queue == "work" else None, durable=True)
            goal = len(ledger.confirmed["work"]) + count
            roles = (ledger.publish, ledger.consume, ledger.consume_briskly, ledger.transact)
            clients = [gevent.spawn(until_killed, url, role) for role in roles]
            eventually(
                lambda goal=goal, clients=clients: (
                    (len(ledger.confirmed["work"]) >= goal and any(ledger.transactions.values()))
                    or not all(clients)
                ),
                timeout=100,
            )
        gevent.joinall(clients, raise_error=True)
        assert len(ledger.confirmed["work"]) >= goal, "the broker ended before it was killed"
        assert check(path).damage == []
    with serving(path) as url, Peer(url) as peer:
        totals = ledger.audit(peer.open().channel())
    return totals | {"kills": rounds, "torn_commits": len(list(path.glob("*.cut")))}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="amqpg-kills-") as directory:
        seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
        print(
            "nothing confirmed is missing:",
            kill_repeatedly(Path(directory), int(sys.argv[1]), seed),
        )
