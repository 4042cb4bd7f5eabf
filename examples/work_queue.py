"""A work queue, handled three ways: in parallel, in order, and in order for each account."""

from gevent import monkey

monkey.patch_all()

import random
import time

from gevent.queue import Queue
from scratch_broker import scratch_broker

import amqpg

QUEUE = "examples.jobs"
JOBS = [{"account": account, "step": step} for step in (1, 2, 3, 4) for account in "abc"]


def work_through_jobs(channel, **options):
    finished, running = Queue(), set()

    def work(delivery):
        # Returning acks the job, and raising parks it in examples.jobs.dead. After a crash or
        # a lost connection it comes again, so make the work safe to repeat.
        job = delivery.json()
        running.add(delivery)
        time.sleep(random.uniform(0.02, 0.05))
        finished.put((f"{job['account']}{job['step']}", len(running)))
        running.remove(delivery)

    for job in JOBS:
        channel.publish_nowait("", QUEUE, json=job)
    channel.wait_for_confirms()  # Raises if any of them failed.

    # A real worker would call consumer.wait(), which returns once it is cancelled.
    with channel.consume(QUEUE, work, **options):
        names, at_once = zip(*(finished.get(timeout=30) for _ in JOBS), strict=True)
    return f"{' '.join(names)} ({max(at_once)} at once)"


def account_of(delivery):
    return delivery.json()["account"]


def main(url):
    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        channel.declare_queue(QUEUE)
        print("Parallel:", work_through_jobs(channel, concurrency=6))
        print("Ordered:", work_through_jobs(channel, concurrency=1))
        print("Ordered by account:", work_through_jobs(channel, concurrency=6, key=account_of))


if __name__ == "__main__":
    with scratch_broker(queues=[QUEUE]) as url:
        main(url)
