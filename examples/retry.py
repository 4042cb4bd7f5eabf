"""Retries with growing pauses, and then a dead queue, from queue arguments alone.

    try.1 --rejected--> wait.1 --expired--> try.2 --> wait.2 --> try.3 --rejected--> dead

The handler counts nothing and republishes nothing, and a waiting message holds up no other.
"""

from gevent import monkey

monkey.patch_all()

from scratch_broker import scratch_broker

import amqpg

TRIES = ["examples.mail.try.1", "examples.mail.try.2", "examples.mail.try.3"]
WAITS = ["examples.mail.wait.1", "examples.mail.wait.2"]
DEAD = "examples.mail.dead"


def then(queue):
    """The arguments that pass a rejected or expired message on to `queue`."""
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


def declare(channel):
    # From the end backwards, because a dead letter for a missing queue is dropped.
    channel.declare_queue(DEAD)
    channel.declare_queue(TRIES[2], arguments=then(DEAD))
    channel.declare_queue(WAITS[1], arguments=then(TRIES[2]) | {"x-message-ttl": 400})  # In ms.
    channel.declare_queue(TRIES[1], arguments=then(WAITS[1]))
    channel.declare_queue(WAITS[0], arguments=then(TRIES[1]) | {"x-message-ttl": 100})
    channel.declare_queue(TRIES[0], arguments=then(WAITS[0]))


def send(delivery):
    mail, attempt = delivery.text, TRIES.index(delivery.queue) + 1
    if mail == "hopeless" or (mail == "flaky" and attempt == 1):
        print(f"{mail}: try {attempt} failed")
        delivery.reject()  # Raising does the same, and logs the traceback.
    else:
        print(f"{mail}: try {attempt} worked")


def main(url):
    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        declare(channel)
        for queue in TRIES:
            channel.consume(queue, send, on_error=amqpg.OnError.REJECT)

        for mail in ("easy", "flaky", "hopeless"):
            channel.publish("", TRIES[0], mail)

        for dead in channel.deliveries(DEAD, idle_timeout=30):
            tries = sum(death["reason"] == "rejected" for death in dead.headers["x-death"])
            print(f"{dead.text}: dead after {tries} tries")
            dead.ack()
            break


if __name__ == "__main__":
    with scratch_broker(queues=[*TRIES, *WAITS, DEAD]) as url:
        main(url)
