"""Urgent messages overtake those that wait in the queue."""

from gevent import monkey

monkey.patch_all()

from gevent.queue import Queue
from scratch_broker import scratch_broker

import amqpg

QUEUE = "examples.tickets"
TICKETS = {"a typo": 0, "a slow page": 2, "the site is down": 5, "a wrong total": 2}


def main(url):
    handled = Queue()
    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        channel.declare_queue(QUEUE, arguments={"x-max-priority": 5})
        for ticket, priority in TICKETS.items():
            channel.publish("", QUEUE, ticket, priority=priority)

        # A message that has been prefetched can no longer be overtaken, so fetch one at a time.
        channel.consume(QUEUE, handled.put, prefetch=1)
        for _ in TICKETS:
            delivery = handled.get(timeout=30)
            print(delivery.priority, delivery.text)


if __name__ == "__main__":
    with scratch_broker(queues=[QUEUE]) as url:
        main(url)
