"""The soak's clients. Each has a connection of its own, and works until the broker is killed."""

import contextlib
import time

import gevent
from pika.spec import Basic, Tx

from tests.support.peer import ChannelClosed, HungUp, Peer

#: A publisher rests while a queue and its dead letters hold more than either of these.
_BACKLOG_BYTES = 150_000_000
_BACKLOG_MESSAGES = 20_000
_BURST_BYTES = 20_000_000


class Client:
    def __init__(self, group, account, random):
        self.group, self.account, self.random = group, account, random
        #: Counts confirms or deliveries.
        self.progress = 0
        #: Whether it is waiting for the broker, and not resting.
        self.is_waiting = False
        #: Set for the last life, in which all that is left is consumed.
        self.is_finishing = False

    def run(self, url):
        with contextlib.suppress(HungUp, ConnectionError):
            while True:
                with Peer(url) as peer:
                    peer.socket.settimeout(None)
                    self.is_waiting = True
                    if not self.work(peer.open()):
                        break
        self.is_waiting = False

    def rest(self, seconds):
        self.is_waiting = False
        gevent.sleep(seconds)
        self.is_waiting = True


class Publisher(Client):
    def __init__(self, group, account, random, transactional):
        super().__init__(group, account, random)
        self._transactional = transactional

    def __str__(self):
        return f"the publisher of {self.group.exchange}"

    def has_work(self, channel):
        return True

    def work(self, peer):
        channel = peer.channel(confirm=not self._transactional)
        if self._transactional:
            channel.call(Tx.Select())
        tag, random, width = 0, self.random, len(self.group.queues)
        most = min(_BACKLOG_MESSAGES // width, 2 * _BACKLOG_BYTES // max(self.group.sizes))
        while not self.is_finishing:
            queue = random.choice(self.group.queues)
            if self.progress and channel.depth(queue.name) + channel.depth(queue.dead) > most:
                self.rest(0.2)
                continue
            size = random.choice(self.group.sizes)
            count = random.randint(1, min(_BURST_BYTES // size, 1000 // width))
            numbers = [self._publish(channel, size) for _ in range(count)]
            if self._transactional:
                try:
                    channel.call(Tx.Commit())
                except ChannelClosed as closed:
                    assert "partial tx" in closed.text or "uncommitted" in closed.text, closed
                    self.progress += 1
                    return True
            else:
                numbers = self._await_confirms(channel, tag, numbers)
                tag += count
            for number in numbers:
                self.account.note_confirm(number)
            self.progress += count
            self.rest(random.random() * 0.2)
        return False

    def _publish(self, channel, size):
        persistent = self.random.random() < 0.7
        number, body = self.account.new_message(size, persistent)
        properties = {"delivery_mode": 1 + persistent, "priority": self.random.randrange(256)}
        if self.random.random() < 0.05:
            properties["expiration"] = "100"
        frames = channel.encode(self.group.exchange, "job", body, headers={"job": 1}, **properties)
        channel.peer.write(frames)
        return number

    def _await_confirms(self, channel, before, numbers):
        """Yield the numbers that are acked."""
        answered = 0
        while answered < len(numbers):
            answer = channel.receive(Basic.Ack, Basic.Nack)
            upto = answer.delivery_tag - before
            assert answer.multiple or upto == answered + 1, "confirms came out of order"
            if isinstance(answer, Basic.Ack):
                yield from numbers[answered:upto]
            else:
                assert any(queue.kind == "reject" for queue in self.group.queues), "a nack"
            answered = upto


class Consumer(Client):
    """It takes from some queues and their dead letters. Now and then it stops reading, or dies."""

    STYLES = ("prefetch 1", "prefetch 100", "no prefetch", "worker", "get")

    def __init__(self, group, account, random, queues, style):
        super().__init__(group, account, random)
        self._style = style
        self._sources = {name: queue for queue in queues for name in (queue.name, queue.dead)}

    def __str__(self):
        return f"the consumer of {next(iter(self._sources))} ({self._style})"

    def has_work(self, channel):
        return any(channel.depth(name) for name in list(self._sources)[:6])

    def work(self, peer):
        channel, random = peer.channel(), self.random
        next_rest = time.monotonic() + random.random() * 10
        for name, message in self._deliveries(channel):
            self.progress += 1
            queue = self._sources[name]
            is_dead_letter = name == queue.dead
            number = self.account.note_delivery(queue, message, is_dead_letter)
            fate = 1 if is_dead_letter or self.is_finishing else random.random()
            if fate < 0.06:
                channel.reject(message.tag, requeue=fate < 0.04)
            else:
                if self._style == "worker":  # an alarm now blocks its acks
                    channel.publish("", "results", "done")
                self.account.note_ack(queue, number)
                channel.ack(message.tag)
            if time.monotonic() > next_rest and not self.is_finishing:
                self.rest(random.random() * 4)
                next_rest = time.monotonic() + random.random() * 10
                if random.random() < 0.3:
                    channel.sync()  # so that the broker has read every ack in the account
                    return True
            elif self.is_finishing and self._style in ("prefetch 1", "get"):
                self._style = "prefetch 100"  # or the end would take longer than all the rest
                channel.sync()
                return True
            gevent.sleep(0)
        return False

    def _deliveries(self, channel):
        while self._style == "get":
            found = False
            for name in self._sources:
                if message := channel.get(name):
                    found = True
                    yield name, message
            gevent.sleep(0 if found else 0.05)
        channel.qos({"prefetch 1": 1, "prefetch 100": 100}.get(self._style, 0))
        for name in self._sources:
            channel.send(Basic.Consume(queue=name, consumer_tag=name, nowait=True))
        while True:
            message = channel.receive()
            yield message.method.consumer_tag, message


def clients_of(group, account, random, styles):
    def dice():
        return type(random)(random.random())

    shares = min(4, len(group.queues))
    return [
        Publisher(group, account, dice(), transactional=False),
        Publisher(group, account, dice(), transactional=True),
        *(
            Consumer(group, account, dice(), group.queues[at::shares], next(styles))
            for at in range(shares)
        ),
    ]
