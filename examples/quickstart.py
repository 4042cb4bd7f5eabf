"""Start a broker inside this program, publish to it with confirms, and consume from it."""

from gevent import monkey

monkey.patch_all()

import os

from gevent.queue import Queue

import amqpg
from amqpg.broker import Broker


def main(url):
    greeted = Queue()

    def greet(delivery):  # Returning acks the message.
        greeted.put(f"Hello, {delivery.json()['name']}!")

    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        channel.declare_queue("examples.greetings")

        names = ["world", "gevent", "AMQP"]
        for name in names:
            # This returns once the broker has confirmed the message, and raises otherwise.
            channel.publish("", "examples.greetings", json={"name": name})
        print(f"The broker confirmed {len(names)} messages.")

        channel.consume("examples.greetings", greet)
        for _ in names:
            print(greeted.get(timeout=30))


if __name__ == "__main__":
    if url := os.environ.get("AMQP_URL"):
        main(url)
    else:
        with Broker.in_memory(port=0) as broker:
            main(broker.url)
