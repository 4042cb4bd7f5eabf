"""The application under test, a sink that keeps a list, and a view of the broker."""

import contextlib
import json

import sqlalchemy as sa

import amqpg
from amqpg_outbox import AmqpSink, Inbox, Outbox, Relay, Sink, Subscriber


class Shop:
    def __init__(self, engine, **outbox_options):
        self.engine = engine
        self.metadata = sa.MetaData()
        self.outbox = Outbox(self.metadata, **outbox_options)
        self.inbox = Inbox(self.metadata)
        self.effects_table = sa.Table(
            "effects",
            self.metadata,
            sa.Column("id", sa.Integer, primary_key=True),
            sa.Column("value", sa.String(100)),
        )

    def add(self, *payloads, type="order.created", **fields):
        """Commit one event for each payload, and return their ids."""
        with self.engine.begin() as connection:
            return [self.outbox.add(connection, type, payload, **fields) for payload in payloads]

    def add_keyed(self, keys, each):
        """Commit `each` events for every key, interleaved. A payload is [key, number]."""
        with self.engine.begin() as connection:
            for number in range(each):
                for key in keys:
                    self.outbox.add(connection, "order.changed", [key, number], key=key)

    def pending(self):
        with self.engine.connect() as connection:
            return self.outbox.pending(connection)

    def status(self):
        with self.engine.connect() as connection:
            return self.outbox.status(connection)

    def inbox_status(self):
        with self.engine.connect() as connection:
            [status] = self.inbox.status(connection)
            return status

    def count(self, table):
        with self.engine.connect() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(table))

    def record(self, session, event):
        """A handler whose effect is one row."""
        session.execute(self.effects_table.insert().values(value=str(event.payload)))

    def effects(self):
        table = self.effects_table
        with self.engine.connect() as connection:
            return list(connection.scalars(sa.select(table.c.value).order_by(table.c.id)))

    def relay(self, sink, **options):
        return Relay(self.outbox, self.engine, sink, **{"poll_interval": 0.05, **options})

    def subscriber(self, bus, handler=None, **options):
        options = {"queue": bus.queue, "exchange": bus.exchange, "bindings": ["#"], **options}
        options.setdefault("retry_delays", [])
        bus.leftovers.add(options["queue"])
        for suffix in (
            "dead",
            "released",
            *(f"retry.{round(d * 1000)}" for d in options["retry_delays"]),
        ):
            bus.leftovers.add(f"{options['queue']}.{suffix}")
        inbox, engine = options.pop("inbox", self.inbox), options.pop("engine", self.engine)
        connection = options.pop("connection", bus.connection)
        return Subscriber(inbox, engine, connection, handler or self.record, **options)


class ListSink(Sink):
    """`judge(payload)` gives each event's verdict, and may wait."""

    def __init__(self, confirmed=None):
        self.confirmed = [] if confirmed is None else confirmed
        self.waves = []
        self.judge = lambda payload: None

    def publish(self, envelopes):
        payloads = [json.loads(envelope.body) for envelope in envelopes]
        self.waves.append(list(envelopes))
        verdicts = [self.judge(payload) for payload in payloads]
        # Nothing says in which order a broker takes the events of one call.
        for payload, verdict in reversed(list(zip(payloads, verdicts, strict=True))):
            if verdict is None:
                self.confirmed.append(payload)
        return verdicts


class Bus:
    """An exchange and a work queue that belong to one test."""

    def __init__(self, connection, exchange, queue):
        self.connection, self.exchange, self.queue = connection, exchange, queue
        self.channel = connection.channel()
        self.dead = f"{queue}.dead"
        self.leftovers = {queue}

    def sink(self, **options):
        return AmqpSink(self.connection, self.exchange, **options)

    def bind(self, pattern="#", **arguments):
        self.channel.declare_exchange(self.exchange, "topic")
        self.channel.declare_queue(self.queue, arguments=arguments)
        self.channel.bind_queue(self.queue, self.exchange, pattern)

    def send(self, payload, id=None, **properties):
        """Publish an event as a relay would."""
        id = str(payload) if id is None else id
        self.channel.publish(self.exchange, "order.sent", json=payload, message_id=id, **properties)

    def send_keyed(self, *payloads):
        """Each payload is its own id, and its first letter is its key."""
        for payload in payloads:
            self.send(payload, headers={"event-key": payload[0]})

    def depth(self, queue=None):
        return self.channel.declare_queue(queue or self.queue, passive=True).message_count

    def take(self, queue=None):
        """Remove and return all that is in the queue."""
        deliveries = list(iter(lambda: self.channel.get(queue or self.queue), None))
        for delivery in deliveries:
            delivery.ack()
        return deliveries

    def remove(self):
        with contextlib.suppress(amqpg.Closed):
            for queue in self.leftovers:
                self.channel.delete_queue(queue)
            self.channel.delete_exchange(self.exchange)


def first_arrivals(payloads):
    """For each key of [key, number] payloads, its numbers in the order they first came."""
    by_key = {}
    for key, number in payloads:
        by_key.setdefault(key, {})[number] = None
    return {key: list(numbers) for key, numbers in by_key.items()}
