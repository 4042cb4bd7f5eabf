"""A legacy script: threads and blocking calls, with no gevent and no monkey-patching.

Threads share one channel. Handlers run in threads too, and amqpg does its I/O in another, so
heartbeats go on however long anyone blocks.
"""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from scratch_broker import scratch_broker

import amqpg

QUEUE = "examples.reports"
MONTHS = range(1, 13)


def main(url):
    finished = queue.Queue()

    def write_report(delivery):
        time.sleep(0.1)  # This could be any blocking library.
        finished.put((delivery.json()["month"], threading.get_native_id()))

    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        channel.declare_queue(QUEUE)

        with ThreadPoolExecutor(3) as pool:
            orders = [pool.submit(channel.publish, "", QUEUE, json={"month": m}) for m in MONTHS]
        for order in orders:
            order.result()  # Raises if that publish failed.

        channel.consume(QUEUE, write_report, concurrency=4)
        months, threads = zip(*(finished.get(timeout=30) for _ in MONTHS), strict=True)

    print("Reports for months", *sorted(months))
    print(f"Written by {len(set(threads))} threads")


if __name__ == "__main__":
    with scratch_broker(queues=[QUEUE]) as url:
        main(url)
