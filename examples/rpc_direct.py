"""RPC by direct reply-to: `call` sends a request and waits for its reply, with no reply queue."""

from gevent import monkey

monkey.patch_all()

import gevent
from scratch_broker import scratch_broker

import amqpg

QUEUE = "examples.prices"
CENTS = {"tea": 250, "coffee": 320}


def quote(request):
    # An exception would not reach the caller, who would only time out. So reply with the error.
    item = request.text
    request.reply(json={"cents": CENTS[item]} if item in CENTS else {"error": "not on the menu"})


def main(url):
    with amqpg.Connection(url) as server, amqpg.Connection(url) as client:
        serving, calling = server.channel(), client.channel()
        serving.declare_queue(QUEUE)

        def ask(item, timeout=10):
            return item, calling.call("", QUEUE, item, timeout=timeout).json()

        with serving.consume(QUEUE, quote):
            # Greenlets share the channel, and each gets the reply to its own request.
            calls = [gevent.spawn(ask, item) for item in ("tea", "coffee", "soup")]
            for call in calls:
                print(*call.get())

        try:
            ask("tea", timeout=0.5)  # The request expires too, so no later server acts on it.
        except (amqpg.Timeout, amqpg.PublishError, amqpg.ConnectionLost) as error:
            print(f"With no server: {error}")


if __name__ == "__main__":
    with scratch_broker(queues=[QUEUE]) as url:
        main(url)
