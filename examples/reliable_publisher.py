"""A publisher that loses nothing through a broker restart.

The embedded broker is restarted half way. With AMQP_URL, restart your own while this runs; an
argument, such as 3000, sends more messages and so gives you more time.
"""

from gevent import monkey

monkey.patch_all()

import os
import sys
import tempfile
import time

import gevent
from scratch_broker import scratch_broker

import amqpg
from amqpg.broker import Broker

QUEUE = "examples.readings"


def publish_until_confirmed(channel, reading):
    # A publish waits out an outage by itself, for up to 30 seconds. The loop is for longer ones,
    # and for the message that was on its way when the connection broke.
    while True:
        try:
            channel.publish("", QUEUE, json={"celsius": 21}, message_id=reading)
            return
        except (amqpg.NotSent, amqpg.Unconfirmed) as error:
            # After Unconfirmed the broker may have it already. The id tells consumers so.
            print(f"Sending {reading} again, after {type(error).__name__}")
            time.sleep(0.1)


def main(url, count, half_way=lambda: None):
    with amqpg.Connection(url, on_reconnect=lambda: print("Reconnected")) as connection:
        channel = connection.channel()
        channel.declare_queue(QUEUE)  # Durable, as messages are persistent, unless you say not.

        for number in range(count):
            if number == count // 2:
                half_way()
            publish_until_confirmed(channel, f"reading-{number}")
            time.sleep(0.01)

        arrived = []
        while delivery := channel.get(QUEUE):
            arrived.append(delivery.message_id)
            delivery.ack()
        different = len(set(arrived))
        print(f"{different} of {count} arrived, with {len(arrived) - different} duplicates")


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 40
    if os.environ.get("AMQP_URL"):
        with scratch_broker(queues=[QUEUE]) as url:
            main(url, count)
    else:
        with tempfile.TemporaryDirectory() as directory, Broker(directory, port=0) as broker:
            main(broker.url, count, half_way=lambda: gevent.spawn(broker.restart))
