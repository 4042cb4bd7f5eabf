"""The figures that tell why messages are missing or late."""

import time

import pika
import pytest

import amqpg
from tests.broker.test_status import get, samples
from tests.support.waiting import eventually


def scrape(broker):
    return samples(get(broker, "/metrics"))


def test_each_mishap_is_counted_and_the_vhosts_count_outlasts_the_queue(start):
    broker = start(status_port=0)
    to = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "morgue"}
    queues = {
        "morgue": {},
        "brief": {"x-message-ttl": 0, **to},
        "astray": {"x-message-ttl": 0, "x-dead-letter-exchange": "amq.direct"},
        "short": {"x-max-length": 1},
        "full": {"x-max-length": 0, "x-overflow": "reject-publish"},
    }
    with amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        for name, arguments in queues.items():
            channel.declare_queue(name, arguments=arguments)
        for name in ["brief"] * 2 + ["astray"] + ["short"] * 4:
            channel.publish("", name)
        for name in "full", "nowhere":
            with pytest.raises(amqpg.PublishError):
                channel.publish("", name)
        channel.get("short").nack(requeue=True)
        eventually(lambda: channel.get("short")).ack()
        totals = {
            "expired": 3,
            "dead_lettered": 2,
            "dropped": 4,
            "refused": 1,
            "redelivered": 1,
            "unroutable": 1,
        }
        names = {f"amqpg_queue_messages_{kind}_total": kind for kind in totals}
        counted = {(names[k[0]], k[1]): n for k, n in scrape(broker).items() if n and k[0] in names}
        assert counted == {
            ("expired", "brief"): 2,
            ("dead_lettered", "brief"): 2,
            ("expired", "astray"): 1,
            ("dropped", "astray"): 1,
            ("dropped", "short"): 3,
            ("redelivered", "short"): 1,
            ("refused", "full"): 1,
        }
        for name in queues:
            channel.delete_queue(name)
    metrics = scrape(broker)
    assert {kind: metrics[f"amqpg_messages_{kind}_total", "/"] for kind in totals} == totals


def test_the_oldest_may_be_on_the_disk_behind_a_higher_priority(start, tmp_path):
    broker = start(tmp_path, status_port=0)
    with amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        channel.declare_queue("idle")
        channel.declare_queue("jobs", arguments={"x-max-priority": 5})
        before = time.time()
        channel.publish("", "jobs")
        after = time.time()
        eventually(lambda: time.time() > after + 0.1)
        channel.publish("", "jobs", priority=5)
    broker.restart()
    name, least = "amqpg_queue_oldest_message_age_seconds", time.time() - after
    age = eventually(lambda: scrape(broker).get((name, "jobs", "/")))
    assert least - 0.01 <= age <= time.time() - before + 0.01
    assert scrape(broker)[name, "idle", "/"] == 0


def test_a_full_store_shows_with_what_it_refuses(start, tmp_path):
    broker = start(tmp_path, status_port=0, max_store_bytes=1 << 20)
    assert scrape(broker)["amqpg_store_refusing",] == 0
    with amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        channel.declare_queue("jobs")
        with pytest.raises(amqpg.PublishError):
            for _ in range(100):
                channel.publish("", "jobs", bytes(200_000))
    metrics = scrape(broker)
    assert metrics["amqpg_store_refusing",] == 1
    assert metrics["amqpg_queue_messages_refused_total", "jobs", "/"] == 1
    assert metrics["amqpg_messages_refused_total", "/"] == 1


def test_a_connection_owns_what_it_has_got(start):
    broker = start()
    with amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        channel.declare_queue("jobs")
        for _ in range(3):
            channel.publish("", "jobs")
        held = [channel.get("jobs"), channel.get("jobs")]
        [row] = [row for row in broker.stats()["connections"] if row["unacked"]]
        assert (row["unacked"], row["unacked_by_queue"]) == (len(held), {"jobs": 2})


def test_a_connection_still_owns_what_its_cancelled_consumer_holds(start):
    broker = start()
    with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        channel, held = connection.channel(), []
        channel.queue_declare("jobs")
        channel.basic_publish("", "jobs", b"")
        tag = channel.basic_consume("jobs", lambda *delivery: held.append(delivery))
        eventually(lambda: connection.process_data_events() or held)
        channel.basic_cancel(tag)
        stats = broker.stats()
    assert (stats["consumers"], stats["connections"][0]["unacked_by_queue"]) == ([], {"jobs": 1})
