"""RPC by a reply queue, for when `call` will not do: here, one request has several replies."""

from gevent import monkey

monkey.patch_all()

import uuid

import gevent
from gevent.queue import Queue
from scratch_broker import scratch_broker

import amqpg

QUEUE = "examples.factors"


def factorise(request):
    """Reply with each prime factor as it is found."""
    rest, factor = request.json(), 2
    while rest > 1:
        if rest % factor:
            factor += 1
        else:
            rest //= factor
            request.reply(json=factor)  # It goes to reply_to, with the request's correlation_id.
    request.reply(json=None)


class Client:
    def __init__(self, channel):
        self.channel = channel
        self.waiting = {}
        self.replies = channel.declare_queue()  # Named by the broker, and gone when we are.
        channel.consume(self.replies, self.receive, concurrency=1)

    def receive(self, reply):
        if reply.correlation_id in self.waiting:  # Otherwise its caller has given up.
            self.waiting[reply.correlation_id].put(reply.json())

    def factors(self, number, timeout=10):
        call_id = uuid.uuid4().hex
        self.waiting[call_id] = answers = Queue()
        try:
            with gevent.Timeout(timeout, TimeoutError(f"{number} got no answer in {timeout} s")):
                self.channel.publish(
                    "",
                    QUEUE,
                    json=number,
                    reply_to=self.replies.name,  # Read it each time: a reconnect changes it.
                    correlation_id=call_id,
                    expiration=timeout,
                )
                return list(iter(answers.get, None))
        finally:
            del self.waiting[call_id]


def main(url):
    with amqpg.Connection(url) as server, amqpg.Connection(url) as connection:
        serving = server.channel()
        serving.declare_queue(QUEUE)
        serving.consume(QUEUE, factorise)

        client = Client(connection.channel())
        calls = {number: gevent.spawn(client.factors, number) for number in (360, 1001, 97)}
        for number, call in calls.items():
            print(number, "=", " * ".join(map(str, call.get())))


if __name__ == "__main__":
    with scratch_broker(queues=[QUEUE]) as url:
        main(url)
