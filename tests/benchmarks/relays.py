"""Relays from PostgreSQL to RabbitMQ: ours beside its peers, and ours behind a growing backlog.

This process holds the stopwatch, and judges by what the queue and the table contain.
"""

import contextlib
import json
import time
import uuid
from functools import partial

import sqlalchemy as sa
from pika.spec import Basic

from tests.benchmarks import programs
from tests.benchmarks.driver import open_channel, verify
from tests.benchmarks.relay_work import EXCHANGE, TENANT, Events
from tests.benchmarks.results import Comparison, Growth
from tests.benchmarks.rig import US
from tests.support.databases import fresh_database
from tests.support.waiting import eventually

KEYS = 200
OURS = "relay_ours.relay"
FASTSTREAM = "relay_peers.with_faststream"  # which has no keys, and so no order to check
CEILING = "no database, no encoding"
RELAYS = {
    US: OURS,
    "txoutbox, tuned": "relay_peers.with_txoutbox",
    "txoutbox, defaults": "relay_peers.with_default_txoutbox",
    "faststream-outbox, tuned": FASTSTREAM,
}


def compare(rig):
    events = Events("orders", rig.sized(15_000), KEYS)
    _rate(rig, OURS, events._replace(count=events.count // 4))  # warms both servers
    contestants = {name: partial(_rate, rig, relay, events) for name, relay in RELAYS.items()}
    rates = rig.alternate(contestants | {CEILING: partial(_ceiling, rig, events)}, 5)
    ceiling = {US: rates[US], CEILING: rates.pop(CEILING)}
    yield Comparison(f"Relay: PostgreSQL to RabbitMQ, {KEYS} keys", rates, "events/s", None)
    yield Comparison("Relay: the same, beside all that RabbitMQ takes", ceiling, "events/s", None)


def _ceiling(rig, events):
    """The relay's messages, encoded beforehand, with one unconfirmed for each key at all times."""
    with open_channel(rig.rabbitmq.port, confirm=True) as channel:
        declare(channel, [events])
        frames = [_encode(channel, events, number) for number in range(events.count)]
        confirmed = sent = 0
        started = time.perf_counter()
        while confirmed < events.count:
            channel.peer.write(b"".join(frames[sent : confirmed + events.keys]))
            sent = confirmed + events.keys
            confirmed = max(confirmed, channel.receive(Basic.Ack).delivery_tag)
        seconds = time.perf_counter() - started
        _verify_arrivals(channel, events, events.count, in_order=True)
        channel.delete(events.type)
    return events.count / seconds


def encoded(channel, events):
    """The frames in which a relay would publish these events."""
    return b"".join(_encode(channel, events, number) for number in range(events.count))


def _encode(channel, events, number):
    return channel.encode(
        EXCHANGE,
        events.type,
        json.dumps(events.payload(number), separators=(",", ":")),
        mandatory=True,
        content_type="application/json",
        headers={"tenant-id": TENANT, "event-key": events.key(number)},
        message_id=str(uuid.uuid4()),
        timestamp=int(time.time()),
        type=events.type,
    )


def _rate(rig, relay, events):
    with _relaying(rig, relay, [events]) as (channel, is_empty):
        started = time.perf_counter()
        _await_depth(channel, events.type, events.count)
        eventually(is_empty)
        seconds = time.perf_counter() - started
        verify("events in the queue", channel.depth(events.type), events.count)
        _verify_arrivals(channel, events, events.count, in_order=relay != FASTSTREAM)
    return events.count / seconds


def behind_backlog(work, backlog_of, sample, rig):
    """Time the first `sample` events of the backlog's last type."""
    sizes = rig.sized(100_000), rig.sized(1_000_000)
    sample = rig.sized(sample)
    contestants = {size: partial(_cost, rig, backlog_of(size, sample), sample) for size in sizes}
    yield Growth(f"Outbox backlog: {work}", "event", rig.alternate(contestants, 1))


def _cost(rig, backlog, sample):
    with _relaying(rig, OURS, backlog) as (channel, _):
        started = time.perf_counter()
        arrived = _await_depth(channel, backlog[-1].type, sample)
        seconds = time.perf_counter() - started
        _verify_arrivals(channel, backlog[-1], sample, in_order=True)
    return seconds / arrived


@contextlib.contextmanager
def _relaying(rig, relay, backlog):
    """From the moment that the relay starts, yield a channel and a test for an empty table."""
    with fresh_database(rig.postgresql) as url, open_channel(rig.rabbitmq.port) as channel:
        declare(channel, backlog)
        engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with (
            engine.connect() as database,
            programs.start(relay, url, rig.rabbitmq.url, *backlog, patched=relay == OURS) as child,
        ):
            any_row = sa.text(f"SELECT 1 FROM {child.next_report()} LIMIT 1")
            yield channel, lambda: database.scalar(any_row) is None
        for events in backlog:
            channel.delete(events.type)


def declare(channel, backlog):
    channel.declare_exchange(EXCHANGE, "topic", durable=True)
    for events in backlog:
        channel.delete(events.type)
        channel.bind(channel.declare(events.type, durable=True), EXCHANGE, events.type)


def _await_depth(channel, queue, least):
    def reached():
        depth = channel.depth(queue)
        return depth >= least and depth

    return eventually(reached, programs.PATIENCE)


def _verify_arrivals(channel, events, count, in_order):
    """No event came twice or changed, and each key's events came in order with none skipped."""
    channel.qos(count)
    tag = channel.consume(events.type)
    seen = set()
    for message in channel.take(count):
        payload = json.loads(message.body)
        number = payload["number"]
        verify("an event's payload", payload, events.payload(number))
        verify("an event's delivery mode", message.properties.delivery_mode, 2)
        if in_order and number >= events.keys:
            verify(f"event {number} came after its forerunner", number - events.keys in seen, True)
        seen.add(number)
    channel.cancel(tag)
    verify("distinct events", len(seen), count)


def _many_keys(size, sample):
    return [Events("orders", size, KEYS)]


def _one_key(size, sample):
    return [Events("stock", size, 1)]


def _hot_key_first(size, sample):
    return [Events("stock", size, 1), Events("orders", sample, KEYS)]


ROWS = {
    "relay": compare,
    "growth-outbox-keys": partial(behind_backlog, f"{KEYS} keys", _many_keys, 30_000),
    "growth-outbox-hot": partial(behind_backlog, "one hot key", _one_key, 3000),
    "growth-outbox-behind": partial(
        behind_backlog, f"{KEYS} keys behind a hot one", _hot_key_first, 10_000
    ),
}
