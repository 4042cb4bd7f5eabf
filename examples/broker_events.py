"""Watch what happens inside an embedded broker.

Events come from the `Broker` object and not over AMQP, so this example ignores AMQP_URL. A slow
subscriber misses some: use them to watch, and use messages for what must not be lost.
"""

from gevent import monkey

monkey.patch_all()

import amqpg
from amqpg.broker import Broker, Kind

MESSAGE_KINDS = [
    Kind.MESSAGE_ENQUEUED,
    Kind.MESSAGE_DELIVERED,
    Kind.MESSAGE_ACKED,
    Kind.MESSAGE_DROPPED,
]


def show_message(event):
    reason = f" ({event.reason})" if event.reason else ""
    print(f"{event.kind}: {event.message_id!r} in {event.queue!r}{reason}")


def show_connection(event):
    print(f"{event.kind}: {event.user!r}")


def main():
    with Broker.in_memory(port=0) as broker:
        broker.subscribe(show_message, MESSAGE_KINDS)
        broker.subscribe(show_connection, [Kind.CONNECTION_AUTHENTICATED, Kind.CONNECTION_CLOSED])

        # The client has one socket to publish on and one for the rest, so the broker sees two.
        with amqpg.Connection(broker.url) as connection:
            channel = connection.channel()
            channel.declare_queue("latest", arguments={"x-max-length": 1})
            channel.publish("", "latest", "cloudy", message_id="monday")
            channel.publish("", "latest", "sunny", message_id="tuesday")
            channel.get("latest").ack()


if __name__ == "__main__":
    main()
