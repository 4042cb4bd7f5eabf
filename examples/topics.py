"""Publish and subscribe by topic, and two ways to learn that nobody took a message."""

from gevent import monkey

monkey.patch_all()

from gevent.queue import Queue
from scratch_broker import scratch_broker

import amqpg

EXCHANGE = "examples.news"


def main(url):
    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        channel.declare_exchange(EXCHANGE, "topic")

        # Each subscriber has a queue of its own. Give it a name to keep news while you are away.
        subscribers = {}
        for pattern in ("sport.*", "sport.#", "*.oslo"):  # * is one word, # any number of them.
            subscribers[pattern] = channel.declare_queue()
            channel.bind_queue(subscribers[pattern], EXCHANGE, pattern)

        for topic in ("sport.oslo", "sport.tennis.final", "weather.oslo", "weather.lima"):
            try:
                channel.publish(EXCHANGE, topic, "Read all about it")
            except amqpg.Unroutable:  # Pass mandatory=False if that is no concern of yours.
                print(f"Nobody takes {topic}")

        for pattern, queue in subscribers.items():
            while delivery := channel.get(queue):
                print(f"{pattern} got {delivery.routing_key}")
                delivery.ack()

        # Without confirms, publish does not wait to hear, so returns come to a callback.
        returns = Queue()
        hasty = connection.channel(confirm=False, on_return=returns.put)
        hasty.publish(EXCHANGE, "gossip", "Have you heard?")
        returned = returns.get(timeout=30)
        print(f"Returned with {returned.reply_text}: {returned.routing_key} {returned.text!r}")


if __name__ == "__main__":
    with scratch_broker(exchanges=[EXCHANGE]) as url:
        main(url)
