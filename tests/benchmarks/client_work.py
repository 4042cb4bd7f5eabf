"""What every client is asked to do, so that all do the same."""

import time

import gevent

BODY = bytes(100)
PREFETCH = 1000
GREENLETS = 200
QUEUE, WARM_UP_QUEUE = "timed", "warm-up"
WARM_UP = 1000


def headers(number):
    return {"tenant": "acme", "number": number}


def message_id(number):
    return f"message-{number}"


def cpu_seconds(action, count):
    """Time `action(queue, count)` in all threads. It warms up on another queue, so that nothing
    which it has read ahead escapes the clock.
    """
    action(WARM_UP_QUEUE, WARM_UP)
    started = time.process_time()
    action(QUEUE, count)
    return time.process_time() - started


def side_by_side(publish, queue, count):
    def publish_each(first):
        for number in range(first, count, GREENLETS):
            publish(queue, number)

    greenlets = [gevent.spawn(publish_each, first) for first in range(GREENLETS)]
    gevent.joinall(greenlets, raise_error=True)
