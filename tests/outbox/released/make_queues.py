"""Made queues.json. Run it with amqpg 0.1.0 installed:  python make_queues.py > queues.json"""

import base64
import json
import logging

import sqlalchemy as sa

import amqpg
from amqpg.broker import Broker
from amqpg_outbox import AmqpSink, Inbox, Outbox, PermanentFailure, Relay, Subscriber

declarations = {}
declare_queue = amqpg.Channel.declare_queue


def note_declaration(channel, name, **options):
    declarations[name] = options["arguments"]
    return declare_queue(channel, name, **options)


def fail(session, event):
    raise (PermanentFailure if event.id == "parked" else RuntimeError)("no stock")


def take_all(channel, queue):
    return [
        {
            "exchange": each.exchange,
            "routing_key": each.routing_key,
            "header": base64.b64encode(each._header).decode(),
            "body": each.text,
        }
        for each in iter(lambda: channel.get(queue), None)
    ]


logging.disable()
amqpg.Channel.declare_queue = note_declaration
engine, metadata = sa.create_engine("sqlite://"), sa.MetaData()
outbox, inbox = Outbox(metadata), Inbox(metadata)
metadata.create_all(engine)
sample = {}
for quorum in (False, True):
    with Broker.in_memory(port=0) as broker, amqpg.Connection(broker.url) as connection:
        subscriber = Subscriber(
            *(inbox, engine, connection, fail),
            queue="QUEUE",
            exchange="events",
            bindings=["#"],
            retry_delays=[0.5],
            quorum=quorum,
        )
        subscriber.declare()
        for ids in (["parked", "retrying"], ["new"]):
            subscriber.drain()
            with engine.begin() as transaction:
                for id in ids:
                    outbox.add(transaction, "order.paid", id, key="k", tenant="acme", event_id=id)
            Relay(outbox, engine, AmqpSink(connection, "events")).run_once()
        channel = connection.channel()
        sample["quorum" if quorum else "classic"] = {
            name: {"arguments": arguments, "messages": take_all(channel, name)}
            for name, arguments in declarations.items()
        }
print(json.dumps(sample, indent=1))
